file(GLOB files CONFIGURE_DEPENDS *.cpp)
add_library(preshape_protocol STATIC ${files})
set_source_files_properties(${files} PROPERTIES UNITY_GROUP protocol)
target_link_libraries(preshape_protocol PUBLIC preshape_shape_infer)
