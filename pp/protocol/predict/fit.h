#pragma once

#include <deque>
#include <optional>

#include "pp/protocol/predict/case.h"

/// Guesses from what a stage was seen to do. All samples in one list are of one family of inputs.
namespace preshape {

struct Sample {
  StageInputs inputs;
  Payload outputs;
};
/// The newest comes last.
using Samples = std::deque<Sample>;

/// A case that explains every sample, in which each size is a constant, or is linear in an input's
/// size, in a product of two, or in one that is rounded to a multiple. Sizes of tensors that never
/// varied stay fixed. Nothing if there is no such formula.
std::optional<Case> fit(const Samples& samples);

/// The newest sample's outputs, with room to spare in each size that has varied.
Payload upper_bound(const Samples& samples);

/// Whether `inputs` hold more than any sample's did, so that upper_bound may well fall short.
bool exceeds(const StageInputs& inputs, const Samples& samples);

}  // namespace preshape
