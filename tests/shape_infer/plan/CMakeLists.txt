set_source_files_properties(plan_test.cpp TARGET_DIRECTORY shape_infer_tests PROPERTIES
  COMPILE_DEFINITIONS FROZEN_PLAN="${CMAKE_CURRENT_SOURCE_DIR}/version_1.json")
