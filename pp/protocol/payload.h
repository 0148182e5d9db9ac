#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shape_infer/plan/json.h"

namespace preshape {

using Shapes = std::vector<std::vector<int64_t>>;

/// What crosses a boundary for one microbatch, without the tensors' contents.
struct Payload {
  /// `gradient` says whether one travels back in this step.
  Signature tensors;
  /// How the host nests the tensors and `values`. It is empty for a flat tuple of tensors, and
  /// starts with '#' if there are values.
  std::string nesting;
  /// The numbers and strings among the outputs, as the host writes them. They travel in the note,
  /// and are neither predicted nor cached.
  std::string values;

  bool has_values() const { return nesting.starts_with('#'); }
  bool operator==(const Payload&) const = default;
};

/// Whether the two agree in all but names, `requires_grad` and values.
bool same_types(const Payload& left, const Payload& right);
/// Whether the two differ at most in their sizes.
bool same_but_sizes(const Payload& left, const Payload& right);

/// What a stage is called with, for one microbatch.
struct StageInputs {
  /// Received tensors come first and have no name. An integer argument comes last, as a tensor
  /// whose one size is its value.
  Signature tensors;
  /// Describes the other arguments, and is compared as text.
  std::string context;
  /// How many of `tensors` are integers.
  int64_t integers = 0;

  /// The shapes of the tensors that are not integers.
  Shapes shapes() const;
  /// Equal for inputs that differ only in their sizes.
  std::string family() const;
  bool operator==(const StageInputs&) const = default;
};

/// Joins what the previous stage sent with the trainer's own arguments for this stage.
StageInputs all_inputs(const Payload& received, const StageInputs& given);

/// Throws Error if no buffer could hold it. A DTensor counts with its global shape.
int64_t byte_count(const BoundTensor& tensor);

/// "float32 [4, 2048]", and the placements of a DTensor.
std::string describe(const BoundTensor& tensor);

/// Returns nullopt if `stage` may send `actual` to receives that were posted for
/// `expected`, else a message that names the boundary, the tensor and both types. `source` says
/// whose expectation it is, such as "the plan says".
std::optional<std::string> check_outputs(int64_t stage, std::string_view source,
                                         const Payload& expected, const Payload& actual);

}  // namespace preshape
