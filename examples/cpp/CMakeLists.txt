# Copy this folder anywhere, and configure it with -DCMAKE_PREFIX_PATH=<preshape's install prefix>.
cmake_minimum_required(VERSION 3.25)
project(preshape_example LANGUAGES CXX)

if(NOT TARGET preshape::pp)
  find_package(preshape 0.1 REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE preshape::pp preshape::cuda)
target_compile_definitions(train PRIVATE AT_PER_OPERATOR_HEADERS)
