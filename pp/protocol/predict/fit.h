#pragma once

#include <deque>
#include <optional>

#include "pp/protocol/predict/case.h"

/// Predicts a stage's outputs from its earlier ones. All samples in a list have one
/// StageInputs::family().
namespace preshape {

struct Sample {
  StageInputs inputs;
  Payload outputs;
};
/// The newest comes last.
using Samples = std::deque<Sample>;

/// A case that explains every sample, in which each size is a constant, or is linear in an input's
/// size, in a product of two, or in one that is rounded to a multiple. Sizes of tensors that never
/// varied stay fixed. Returns nullopt if there is no such formula.
std::optional<Case> fit(const Samples& samples);

/// The newest sample's outputs, with room to spare in each size that has varied.
Payload upper_bound(const Samples& samples);

/// Whether `inputs` are larger than any sample's, so that upper_bound() may be too small.
bool exceeds(const StageInputs& inputs, const Samples& samples);

}  // namespace preshape
