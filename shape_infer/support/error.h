#pragma once

#include <stdexcept>

namespace preshape {

/// Every failure that input can cause. The message names the cause and is fit to show as it is;
/// whoever prints it adds "preshape: ".
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace preshape
