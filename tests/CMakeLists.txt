include(GoogleTest)

# One program for each folder, made of its *_test.cpp files.
function(preshape_suite name folder)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS "${folder}/*_test.cpp")
  add_executable(${name} ${files})
  preshape_compile_together(${name} tests ${files})
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  target_compile_definitions(${name} PRIVATE PRESHAPE_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
  # Assertions are slow to optimise and gain nothing from it.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
endfunction()

preshape_suite(shape_infer_tests shape_infer preshape_shape_infer)
preshape_suite(protocol_tests pp/protocol preshape_protocol)
preshape_suite(control_tests pp/control preshape_control)
preshape_suite(estimate_tests pp/estimate preshape_estimate)

# The same tests under ThreadSanitizer. Only the code that runs on several threads is compiled again.
file(GLOB files CONFIGURE_DEPENDS pp/control/*_test.cpp ../pp/control/*.cpp)
file(GLOB_RECURSE links ../pp/protocol/control_links.cpp ../pp/protocol/wire.cpp)
add_executable(control_thread_tests EXCLUDE_FROM_ALL ${files} ${links})
set_target_properties(control_thread_tests PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(control_thread_tests PRIVATE
  preshape_shape_infer preshape_asio GTest::gmock GTest::gtest_main)
# GCC warns that the sanitizer ignores Asio's fences, and takes the joined sources for headers.
target_compile_options(control_thread_tests PRIVATE
  -O0 -g1 -fsanitize=thread "$<$<CXX_COMPILER_ID:GNU>:-Wno-tsan;-Wno-subobject-linkage>")
target_link_options(control_thread_tests PRIVATE -fsanitize=thread)

if(TARGET preshape_pp)
  add_executable(pp_tests pp/pipeline_test.cpp)
  target_link_libraries(pp_tests PRIVATE preshape_cuda GTest::gmock GTest::gtest_main)
  target_compile_options(pp_tests PRIVATE -O0)
  # Loading LibTorch takes longer than most of these tests, so each kind runs as one program.
  add_test(NAME pipeline_on_gloo COMMAND pp_tests --gtest_filter=-Nccl/*)
  add_test(NAME pipeline_on_nccl COMMAND pp_tests --gtest_filter=Nccl/*)
  set_tests_properties(pipeline_on_gloo pipeline_on_nccl PROPERTIES TIMEOUT 900)
  set_tests_properties(pipeline_on_nccl PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "no GPU for NCCL")
endif()
if(TARGET preshape_pp AND SKBUILD)
  add_subdirectory(stand_in)
  add_library(stable_abi_check OBJECT plugin/stable_abi_check.cpp)
  target_link_libraries(stable_abi_check PRIVATE preshape_shape_infer preshape::torch)
endif()
add_subdirectory(fuzz)
