#include <string>

#include "plugin/ops/operator.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/version.h"

namespace preshape::ops {
namespace {

std::string version() { return std::string(preshape::version()); }

void warn(const std::string& message) { log::warn(message); }

void info(const std::string& message) { log::info(message); }

void debug(const std::string& message) { log::debug(message); }

}  // namespace

PRESHAPE_OP(version, "() -> str")
PRESHAPE_OP(warn, "(str message) -> ()")
PRESHAPE_OP(info, "(str message) -> ()")
PRESHAPE_OP(debug, "(str message) -> ()")

}  // namespace preshape::ops
