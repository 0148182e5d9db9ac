include(GoogleTest)

# One program for each folder, made of its *_test.cpp files.
function(preshape_suite name folder)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS "${folder}/*_test.cpp")
  add_executable(${name} ${files})
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  # Assertions are slow to optimise and gain nothing from it.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
endfunction()

preshape_suite(shape_infer_tests shape_infer preshape_shape_infer)
preshape_suite(protocol_tests pp/protocol preshape_protocol)
