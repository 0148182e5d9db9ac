#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace preshape::estimate {

/// One microbatch's tensors on the boundary after stage `boundary`, in one direction.
struct Transfer {
  int64_t boundary = 0;
  bool backward = false;
  int64_t microbatch = 0;
  /// Whether this end sends or receives.
  bool sends = false;

  auto operator<=>(const Transfer&) const = default;
};

/// One thing that a schedule does on a rank.
struct Action {
  enum class Kind : uint8_t {
    kForward,
    kBackward,
    /// The two halves of a split backward. On the first stage, the second half does all the work.
    kBackwardInput,
    kBackwardWeight,
    /// Work on all of a stage's weights: FSDP's gathers and reductions, and scaling gradients.
    kWeights,
    /// Joining the last stage's outputs, for a step that returns them.
    kOutputs,
    /// Starts `transfers`, and does not wait.
    kPost,
    /// Waits for all the transfers of the action at the index `post`.
    kWait,
  };

  Kind kind = Kind::kForward;
  /// It is -1 for a post and a wait.
  int64_t stage = -1;
  int64_t microbatch = -1;
  std::vector<Transfer> transfers;
  int64_t post = -1;

  bool operator==(const Action&) const = default;
};

/// The share of an action that one part of a stage has. A stage with n blocks has the parts 0 to
/// n + 1: what runs before the blocks, each block, and what runs after them.
struct Segment {
  int64_t part = 0;
  /// An index into Stage::patterns.
  int64_t pattern = 0;
  /// One for each run.
  std::vector<double> seconds;
};

/// What one stage did in the step of one batch.
struct StageBatch {
  /// For each action of the stage's rank, whichever stage the action belongs to.
  std::vector<std::vector<Segment>> segments;
  int64_t gradient_bytes = 0;
};

struct Weights {
  int64_t bytes = 0;
  /// Of those that need a gradient.
  int64_t trained = 0;
};

struct Stage {
  /// An index into Measurements::ranks.
  size_t rank = 0;
  /// With the blocks'.
  Weights weights;
  std::vector<Weights> blocks;
  /// Each is a series of allocations in bytes, in which a release is negative.
  std::vector<std::vector<int64_t>> patterns;
  std::vector<StageBatch> batches;
};

struct Optimizer {
  int64_t state = 0;
  /// The most that its step allocates beyond the state.
  int64_t temporaries = 0;
  double seconds = 0;
};

struct Rank {
  std::vector<Action> actions;
  int64_t weight_bytes = 0;
  /// Whatever else the device held before the step, apart from the batch.
  int64_t other_bytes = 0;
  /// For each batch.
  std::vector<int64_t> input_bytes;
  Optimizer optimizer;
};

/// The bytes of one microbatch on one boundary, in the first batch.
struct TransferSize {
  int64_t forward = 0;
  int64_t backward = 0;
};

/// What a rehearsal has measured of one pipeline. Batch 0 is the trainer's first.
struct Measurements {
  std::vector<Rank> ranks;
  std::vector<Stage> stages;
  /// For each batch. It has none if the length is unknown, or differs between its microbatches.
  std::vector<std::optional<int64_t>> lengths;
  /// By boundary, and then by microbatch.
  std::vector<std::vector<TransferSize>> transfers;
};

}  // namespace preshape::estimate
