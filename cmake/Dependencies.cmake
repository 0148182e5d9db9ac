# Third-party libraries. They stay out of installed headers, fmt included: LibTorch ships its own.
# By default they are compiled in, so that the binaries need only the C and C++ runtimes.
option(PRESHAPE_INSTALLED_LIBRARIES "Use this system's packages, and fetch no library" OFF)
include(FetchSources)

foreach(name asio cli11 json)
  add_library(preshape_${name} INTERFACE)
endforeach()
target_compile_definitions(preshape_json INTERFACE JSON_USE_IMPLICIT_CONVERSIONS=0)

if(PRESHAPE_INSTALLED_LIBRARIES)
  include(InstalledLibraries)
  find_package(CLI11 CONFIG REQUIRED)
  find_package(nlohmann_json 3.11 CONFIG REQUIRED)
  find_path(PRESHAPE_ASIO_INCLUDE asio.hpp REQUIRED)
  target_include_directories(preshape_asio SYSTEM INTERFACE "${PRESHAPE_ASIO_INCLUDE}")
  target_link_libraries(preshape_cli11 INTERFACE CLI11::CLI11)
  target_link_libraries(preshape_json INTERFACE nlohmann_json::nlohmann_json)
  set(preshape_libraries ${preshape_installed_libraries})
else()
  preshape_fetch(asio GITHUB chriskohlhoff/asio TAG asio-1-22-1 DEBIAN libasio-dev SHA256
    30cb54a5de5e465d10ec0c2026d6b5917f5e89fffabdbabeb1475846fc9a2cf0
    402740c7017f745ebae61fa3579d769f9d2cb183b76eda2f425d1656af93d032)
  preshape_fetch(cli11 GITHUB CLIUtils/CLI11 TAG v2.1.2 DEBIAN cli11 SHA256
    26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb
    8143d20b688e98ccce8e24562d3b68e5f47c12e896c42c7ca8553dbde5bed55d)
  preshape_fetch(fmtlib GITHUB fmtlib/fmt TAG 9.1.0 DEBIAN fmtlib SHA256
    5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2
    84ce1c2d0be3a9863935137969dcec6970125caac032f82474640bfc81463583)
  preshape_fetch(json GITHUB nlohmann/json TAG v3.11.2 DEBIAN nlohmann-json3 SHA256
    d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)
  preshape_fetch(simdjson GITHUB simdjson/simdjson TAG v3.0.1 DEBIAN simdjson SHA256
    156b1bc5eb0561b2bd166b46d191fd3d95a3e709cc63761477d3b7aec2b6e9ed)
  preshape_fetch(spdlog GITHUB gabime/spdlog TAG v1.10.0 DEBIAN spdlog SHA256
    697f91700237dbae2326b90469be32b876b2b44888302afbc7aceb68bcfe8224
    620ca6842b5c21014470bd42eb4716024674214fb973b5ffa3aaea33310ad327)
  preshape_fetch(xxhash GITHUB Cyan4973/xxHash TAG v0.8.1 DEBIAN xxhash SHA256
    3bb6b7d6f30c591dd65aaaff1c8b7a5b94d81687998ca9400082c739a690436c)
  preshape_fetch(zlib GITHUB madler/zlib TAG v1.2.13 DEBIAN zlib SHA256
    1525952a0a567581792613a9723333d7f8cc20b87a81f920fb8bc7e3f2251428
    71feb7947e3c00ef125f83b79a4e529bde31171e5babe48b391f06758d1ab0a1)

  # The headers lie one folder deeper in the repository of Asio than in its package.
  target_include_directories(preshape_asio SYSTEM INTERFACE
    "${asio_SOURCE_DIR}/include" "${asio_SOURCE_DIR}/asio/include")
  target_include_directories(preshape_cli11 SYSTEM INTERFACE "${cli11_SOURCE_DIR}/include")
  target_include_directories(preshape_json SYSTEM INTERFACE "${json_SOURCE_DIR}/include")

  set(zlib_files adler32.c crc32.c inffast.c inflate.c inftrees.c zutil.c
                 contrib/minizip/ioapi.c contrib/minizip/unzip.c)
  list(TRANSFORM zlib_files PREPEND "${zlib_SOURCE_DIR}/")
  add_library(preshape_third_party OBJECT
    "${simdjson_SOURCE_DIR}/singleheader/simdjson.cpp" "${xxhash_SOURCE_DIR}/xxhash.c" ${zlib_files})
  target_include_directories(preshape_third_party SYSTEM PUBLIC
    "${fmtlib_SOURCE_DIR}/include"
    "${simdjson_SOURCE_DIR}/singleheader"
    "${spdlog_SOURCE_DIR}/include"
    "${xxhash_SOURCE_DIR}"
    "${zlib_SOURCE_DIR}"
    "${zlib_SOURCE_DIR}/contrib/minizip")
  target_compile_definitions(preshape_third_party PUBLIC
    FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL NOUNCRYPT Z_PREFIX XXH_NAMESPACE=preshape_)
  target_compile_options(preshape_third_party PRIVATE -w)
  set(preshape_libraries $<BUILD_INTERFACE:preshape_third_party>)
endif()

if(PRESHAPE_BUILD_TESTS)
  find_package(GTest 1.12.1 EXACT CONFIG QUIET)
  if(NOT TARGET GTest::gmock)
    set(INSTALL_GTEST OFF)
    preshape_fetch(googletest SUBDIRECTORY GITHUB google/googletest TAG release-1.12.1
      DEBIAN googletest SHA256 81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)
  endif()
endif()

if(PRESHAPE_BUILD_BENCHMARKS)
  find_package(benchmark 1.7.1 EXACT CONFIG QUIET)
  if(NOT benchmark_FOUND)
    set(BENCHMARK_ENABLE_TESTING OFF)
    set(BENCHMARK_ENABLE_INSTALL OFF)
    preshape_fetch(benchmark SUBDIRECTORY GITHUB google/benchmark TAG v1.7.1
      DEBIAN benchmark SHA256 6430e4092653380d9dc4ccb45a1e2dc9259d581f4866dc0759713126056bc1d7)
  endif()
endif()
