#include "shape_infer/support/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <memory>
#include <string>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::log {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("preshape", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("[%T.%e] [%l] preshape: %v");
    return made;
  }();
  return instance;
}

void write(spdlog::level::level_enum level, std::string_view message) {
  if (logger().should_log(level)) logger().log(level, spdlog::string_view_t(printable(message)));
}

}  // namespace

void set_level(std::string_view name) {
  const auto level = spdlog::level::from_str(std::string(name));
  if (level == spdlog::level::off && name != "off") {
    throw Error(
        cat("\"", printable(name),
            "\" is not a log level; use trace, debug, info, warning, error, critical or off"));
  }
  logger().set_level(level);
}

void debug(std::string_view message) { write(spdlog::level::debug, message); }
void info(std::string_view message) { write(spdlog::level::info, message); }
void warn(std::string_view message) { write(spdlog::level::warn, message); }

}  // namespace preshape::log
