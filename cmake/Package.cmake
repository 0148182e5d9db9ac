# Installs the libraries for C++ trainers, with what find_package(preshape) needs.
include(CMakePackageConfigHelpers)
set(package_folder lib/cmake/preshape)

foreach(name shape_infer protocol control pp cuda torchscript)
  if(TARGET preshape_${name})
    add_library(preshape::${name} ALIAS preshape_${name})
    set_target_properties(preshape_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS preshape_${name} EXPORT preshape ARCHIVE DESTINATION lib
            INCLUDES DESTINATION include include/preshape)
  endif()
endforeach()
set(interface
  cuda/nccl.h pp/archive_stage.h pp/group.h pp/pipeline.h pp/protocol/settings.h pp/schedule.h
  pp/script_stage.h pp/stage.h pp/tensors.h pp/transport.h shape_infer/graph/dtype.h
  shape_infer/plan/plan.h shape_infer/support/error.h shape_infer/support/files.h
  shape_infer/sym/condition.h shape_infer/sym/expr.h shape_infer/sym/range.h)
foreach(header ${interface})
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION include/preshape/${folder})
endforeach()
install(EXPORT preshape NAMESPACE preshape:: FILE preshapeTargets.cmake DESTINATION ${package_folder})

configure_file(cmake/preshapeConfig.cmake.in preshapeConfig.cmake @ONLY)
write_basic_package_version_file(preshapeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/preshapeConfig.cmake"
              "${PROJECT_BINARY_DIR}/preshapeConfigVersion.cmake"
              cmake/InstalledLibraries.cmake cmake/LibTorch.cmake cmake/LibTorchCuda.cmake
        DESTINATION ${package_folder})
