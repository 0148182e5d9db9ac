file(GLOB files CONFIGURE_DEPENDS *.cpp)
add_library(preshape_estimate STATIC ${files})
preshape_compile_together(preshape_estimate estimate ${files})
target_link_libraries(preshape_estimate PUBLIC preshape_shape_infer)
