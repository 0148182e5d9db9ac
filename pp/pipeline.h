#pragma once

#include <functional>
#include <memory>

#include "pp/group.h"
#include "pp/protocol/settings.h"
#include "pp/schedule.h"
#include "pp/stage.h"
#include "shape_infer/support/error.h"

namespace preshape {

struct Agreement {
  /// For each microbatch, or one item for all: the shapes of stage 0's inputs, in order.
  using Shapes = std::vector<std::vector<std::vector<int64_t>>>;
};

}  // namespace preshape

namespace preshape::pp {

/// A scalar, from the last stage's outputs for one microbatch.
using Loss = std::function<at::Tensor(const Tensors& outputs, const at::Tensor& target)>;

/// Runs this rank's stage in step with the others. Every rank makes the same calls, with the same
/// number of microbatches; their shapes may differ from one to the next and from step to step.
///
/// A step that fails throws Error on every rank within the group's time-out, with the first cause.
/// The step's gradients are then incomplete, and the group can run no other.
class Pipeline {
 public:
  /// For a `--preshape` flag, pass read_settings({{"PRESHAPE", "1"}}).
  Pipeline(Group& group, Stage stage, Schedule schedule,
           const Settings& settings = read_settings());
  ~Pipeline();

  /// Adds the gradient of the mean loss to each parameter's, tied ones included. Returns each
  /// microbatch's loss on the last rank, and nothing on the others.
  Tensors step(const std::vector<Microbatch>& batch, const Loss& loss);
  /// Runs forward only, in evaluation mode if the stage has modes, and touches no gradient. Returns
  /// each microbatch's outputs on the last rank.
  std::vector<Tensors> evaluate(const std::vector<Microbatch>& batch);

  /// Declares, on every rank, the shapes of stage 0's inputs in the next step, for each microbatch
  /// or once for all. The step then sends no notes, and other shapes are an error.
  void bind(Agreement::Shapes shapes);

  /// The size of the receive buffers: two of the largest messages so far in each direction.
  int64_t buffer_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace preshape::pp
