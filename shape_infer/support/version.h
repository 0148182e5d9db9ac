#pragma once

#include <string_view>

namespace preshape {

std::string_view version();

/// A digest of shape_infer's sources, so that no plan is cached across a change to a rule.
std::string_view engine_digest();

}  // namespace preshape
