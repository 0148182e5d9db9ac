#pragma once

#include "shape_infer/modules/outline.h"

namespace preshape {

/// An export spells each `:` of `x[:, :, None]` as a slice, whose backward fills and copies a
/// tensor. Turns into kRename those that only lead to another view, so that the result is still a
/// tensor of its own.
void skip_whole_slices(Outline& outline);

}  // namespace preshape
