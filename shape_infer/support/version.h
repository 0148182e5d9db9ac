#pragma once

#include <string_view>

namespace preshape {

std::string_view version();

}  // namespace preshape
