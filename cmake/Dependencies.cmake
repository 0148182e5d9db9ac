# Third-party libraries. They stay out of installed headers, fmt included: LibTorch ships its own.
include(FetchSources)
set(sources "${PRESHAPE_SOURCES_DIR}")

preshape_fetch(asio chriskohlhoff/asio asio-1-22-1 libasio-dev)
preshape_fetch(cli11 CLIUtils/CLI11 v2.1.2)
preshape_fetch(fmtlib fmtlib/fmt 9.1.0)
preshape_fetch(simdjson simdjson/simdjson v3.0.1)
preshape_fetch(spdlog gabime/spdlog v1.10.0)
preshape_fetch(xxhash Cyan4973/xxHash v0.8.1)
preshape_fetch(zlib madler/zlib v1.2.13)

add_library(preshape_third_party OBJECT
  "${sources}/simdjson/singleheader/simdjson.cpp"
  "${sources}/xxhash/xxhash.c"
  "${sources}/zlib/adler32.c"
  "${sources}/zlib/crc32.c"
  "${sources}/zlib/inffast.c"
  "${sources}/zlib/inflate.c"
  "${sources}/zlib/inftrees.c"
  "${sources}/zlib/zutil.c"
  "${sources}/zlib/contrib/minizip/ioapi.c"
  "${sources}/zlib/contrib/minizip/unzip.c")
target_include_directories(preshape_third_party SYSTEM PUBLIC
  "${sources}/cli11/include"
  "${sources}/fmtlib/include"
  "${sources}/simdjson/singleheader"
  "${sources}/spdlog/include"
  "${sources}/xxhash"
  "${sources}/zlib"
  "${sources}/zlib/contrib/minizip")
target_compile_definitions(preshape_third_party PUBLIC
  FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL NOUNCRYPT Z_PREFIX XXH_NAMESPACE=preshape_)
target_compile_options(preshape_third_party PRIVATE -w)

if(PRESHAPE_BUILD_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock)
    preshape_fetch(googletest google/googletest release-1.12.1)
    set(INSTALL_GTEST OFF)
    add_subdirectory("${sources}/googletest" googletest EXCLUDE_FROM_ALL SYSTEM)
  endif()
endif()

if(PRESHAPE_BUILD_BENCHMARKS)
  find_package(benchmark CONFIG QUIET)
  if(NOT benchmark_FOUND)
    preshape_fetch(benchmark google/benchmark v1.7.1)
    set(BENCHMARK_ENABLE_TESTING OFF)
    set(BENCHMARK_ENABLE_INSTALL OFF)
    add_subdirectory("${sources}/benchmark" benchmark EXCLUDE_FROM_ALL SYSTEM)
  endif()
endif()
