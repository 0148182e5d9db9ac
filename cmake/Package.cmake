# Installs the libraries for C++ trainers, with what find_package(preshape) needs.
include(CMakePackageConfigHelpers)
set(package_folder lib/cmake/preshape)

foreach(name shape_infer protocol control pp cuda torchscript)
  if(TARGET preshape_${name})
    add_library(preshape::${name} ALIAS preshape_${name})
    set_target_properties(preshape_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS preshape_${name} EXPORT preshape ARCHIVE DESTINATION lib
            INCLUDES DESTINATION include/preshape)
  endif()
endforeach()
install(DIRECTORY shape_infer pp cuda DESTINATION include/preshape FILES_MATCHING PATTERN "*.h")
install(EXPORT preshape NAMESPACE preshape:: FILE preshapeTargets.cmake DESTINATION ${package_folder})

configure_file(cmake/preshapeConfig.cmake.in preshapeConfig.cmake @ONLY)
write_basic_package_version_file(preshapeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/preshapeConfig.cmake"
              "${PROJECT_BINARY_DIR}/preshapeConfigVersion.cmake"
              cmake/LibTorch.cmake cmake/LibTorchCuda.cmake
        DESTINATION ${package_folder})
