file(GLOB_RECURSE files CONFIGURE_DEPENDS *.cpp)
list(FILTER files EXCLUDE REGEX "/shape_infer/torchscript/")
add_library(preshape_shape_infer STATIC ${files})
target_include_directories(preshape_shape_infer PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_compile_features(preshape_shape_infer PUBLIC cxx_std_20)
target_link_libraries(preshape_shape_infer
  PUBLIC $<BUILD_INTERFACE:preshape_json> PRIVATE ${preshape_libraries})

foreach(folder cache cut modules plan pt2 rules support sym)
  file(GLOB group ${folder}/*.cpp)
  preshape_compile_together(preshape_shape_infer ${folder} ${group})
endforeach()

file(GLOB_RECURSE engine *.cpp *.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${engine})
foreach(file ${engine})
  file(SHA1 "${file}" hash)
  string(SHA1 engine_digest "${engine_digest}${hash}")
endforeach()
set_source_files_properties(support/version.cpp PROPERTIES COMPILE_DEFINITIONS
  "PRESHAPE_VERSION=\"${PROJECT_VERSION}\";PRESHAPE_ENGINE_DIGEST=\"${engine_digest}\"")
