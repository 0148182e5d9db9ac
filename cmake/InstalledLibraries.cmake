# The libraries that PRESHAPE_INSTALLED_LIBRARIES links with, in place of the pinned sources.
find_package(simdjson CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(preshape_installed REQUIRED IMPORTED_TARGET libxxhash minizip zlib)
set(preshape_installed_libraries simdjson::simdjson spdlog::spdlog PkgConfig::preshape_installed)
