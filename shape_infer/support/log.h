#pragma once

#include <string_view>

/// Lines on standard error, through spdlog. This header hides spdlog, whose fmt clashes with
/// LibTorch's. No thread is started.
namespace preshape::log {

/// Takes a spdlog level name, and throws Error on any other. The default is "info".
void set_level(std::string_view name);

void debug(std::string_view message);
void info(std::string_view message);
void warn(std::string_view message);

}  // namespace preshape::log
