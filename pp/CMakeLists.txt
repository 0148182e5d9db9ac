file(GLOB files CONFIGURE_DEPENDS *.cpp replay/*.cpp)
add_library(preshape_pp STATIC ${files})
preshape_compile_together(preshape_pp pp ${files})
target_link_libraries(preshape_pp PUBLIC preshape_control preshape_torchscript preshape::torch)
target_compile_definitions(preshape_pp PRIVATE AT_PER_OPERATOR_HEADERS)
# This code only hands tensors to LibTorch, whose headers are slow to optimise.
target_compile_options(preshape_pp PRIVATE $<$<CONFIG:Release>:-O1>)

set(shim "${CMAKE_CURRENT_BINARY_DIR}/gloo_shim")
foreach(header algorithm context common/error rendezvous/store transport/device)
  file(CONFIGURE OUTPUT "${shim}/gloo/${header}.h" CONTENT "#include \"pp/gloo_declarations.h\"\n")
endforeach()
set_source_files_properties(gloo.cpp PROPERTIES
  INCLUDE_DIRECTORIES "${shim}" COMPILE_DEFINITIONS USE_C10D_GLOO)
