find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(preshape_stand_in MODULE autocast.cpp backend.cpp device.cpp)
preshape_compile_together(preshape_stand_in stand_in autocast.cpp backend.cpp device.cpp)
target_link_libraries(preshape_stand_in PRIVATE
  preshape::torch "${PRESHAPE_TORCH_LIB}/libtorch_python.so")
target_include_directories(preshape_stand_in PRIVATE "${PROJECT_SOURCE_DIR}")
target_compile_definitions(preshape_stand_in PRIVATE AT_PER_OPERATOR_HEADERS)
target_compile_options(preshape_stand_in PRIVATE -O0)
set_target_properties(preshape_stand_in PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
