# An extension needs no PyTorch to be built. This empty library only lends it the name of the one
# that it will find already loaded, so one binary serves PyTorch 2.10 and later.
file(CONFIGURE OUTPUT empty.c CONTENT "")
add_library(preshape_torch_name SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.c")
set_target_properties(preshape_torch_name PROPERTIES OUTPUT_NAME torch_cpu)

function(preshape_extension name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE preshape_torch_name)
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-as-needed)
  set_target_properties(${name} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()

file(GLOB files CONFIGURE_DEPENDS ops/*.cpp)
preshape_extension(preshape_ops ${files})
preshape_compile_together(preshape_ops ops ${files})
target_link_libraries(preshape_ops PRIVATE preshape_control)
if(SKBUILD)
  install(TARGETS preshape_ops DESTINATION preshape COMPONENT wheel)
endif()
