#pragma once

#include <map>
#include <string>
#include <vector>

#include "pp/protocol/payload.h"

namespace preshape {

struct ValueRange {
  int64_t least = 0;
  int64_t greatest = 0;

  bool operator==(const ValueRange&) const = default;
};

/// What a later run needs in order to prime a stage on inputs of one layout.
struct InputProfile {
  /// For each tensor, the dimensions whose size has varied lately.
  Shapes varying;
  /// The received tensors of one microbatch: their shapes, and the values of those with integers.
  Shapes shapes;
  std::vector<ValueRange> ranges;

  /// Whether each tensor of integers in `received` may be filled with its least value.
  bool is_valid_for(const Signature& received) const;
  bool operator==(const InputProfile&) const = default;
};

/// The key is layout_of(inputs).
using InputProfiles = std::map<std::string, InputProfile>;

/// Equal for inputs whose tensors have the same names, dtypes and numbers of dimensions.
std::string layout_of(const StageInputs& inputs);
/// Whether invented values could be out of range for a stage that uses them as indices.
bool holds_integers(const BoundTensor& tensor);

}  // namespace preshape
