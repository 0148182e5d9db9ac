include(LibTorch)
add_library(preshape_torchscript STATIC builder.cpp reader.cpp)
target_link_libraries(preshape_torchscript PUBLIC preshape_shape_infer preshape::torch)

# This code only walks LibTorch's graphs, whose headers are slow to optimise.
set_source_files_properties(reader.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O0>)
# GCC 12 takes the alternatives that a moved std::variant does not hold for uninitialised.
set_source_files_properties(builder.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

# The command again, with this reader. Loading LibTorch takes longer than planning a large model,
# so the plain command goes without it.
add_executable(preshape-torchscript command.cpp $<TARGET_OBJECTS:preshape>)
target_link_libraries(preshape-torchscript PRIVATE preshape_torchscript preshape_estimate
  preshape_protocol)
set_target_properties(preshape-torchscript PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS preshape-torchscript DESTINATION bin)
