file(GLOB_RECURSE files CONFIGURE_DEPENDS *.cpp)
add_library(preshape_protocol STATIC ${files})
preshape_compile_together(preshape_protocol protocol ${files})
target_link_libraries(preshape_protocol PUBLIC preshape_shape_infer)
