#pragma once

#include "pp/group.h"
#include "pp/protocol/step.h"
#include "pp/stage.h"

namespace preshape::pp {

/// What this rank's stage receives and sends for one microbatch; empty at the pipeline's ends.
struct Boundaries {
  Signature received;
  Signature sent;
  /// The time in the stage's own forward.
  double seconds = 0;
};

/// The serial round, which runs when preshape is off or in shadow mode: each stage waits for the
/// signature of the one before, runs forward on zeros, and passes its own on. Buffers and random
/// state are kept.
Boundaries warmup_round(Group& group, const Stage& stage, const Tensors& inputs);

/// Runs the stage forward on invented inputs, and returns its outputs. With `backward`, it also
/// computes gradients, and accumulates none. Buffers, `inputs` and random state are kept.
Tensors prime_stage(const Stage& stage, const action::Prime& action, const Tensors& inputs,
                    bool backward, c10::Device device);

}  // namespace preshape::pp
