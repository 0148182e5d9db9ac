file(GLOB_RECURSE files CONFIGURE_DEPENDS *.cpp)
list(FILTER files EXCLUDE REGEX "/shape_infer/torchscript/")
add_library(preshape_shape_infer STATIC ${files})
target_include_directories(preshape_shape_infer PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_compile_features(preshape_shape_infer PUBLIC cxx_std_20)
target_link_libraries(preshape_shape_infer PRIVATE $<BUILD_INTERFACE:preshape_third_party>)
set_source_files_properties(support/version.cpp PROPERTIES
  COMPILE_DEFINITIONS PRESHAPE_VERSION="${PROJECT_VERSION}")
