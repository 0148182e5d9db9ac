#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shape_infer/graph/graph.h"
#include "shape_infer/plan/plan.h"

namespace preshape {

class Flow;

/// A parameter, buffer or constant that a stage holds.
struct StageWeight {
  /// An index into Graph::inputs and Model::roles.
  size_t input = 0;
  /// The role's name or, for a tied parameter, the one that this stage's module knows it by.
  std::string name;
};

/// An integer of an earlier stage, rebuilt from the shapes that this stage receives.
struct StageSize {
  ValueId value;
  /// Its symbols are those of size_symbol().
  Expr size;
};

/// What one stage runs. Set `received`, `weights` and `sizes`, run `nodes`, and return `sent`.
struct Segment {
  /// The boundary before it, in order; for stage 0, the model's inputs. They arrive dense, whatever
  /// strides they were traced with.
  std::vector<ValueId> received;
  /// Those of `received` that a node writes in place, so that the stage must clone them first.
  std::vector<ValueId> written;
  std::vector<StageWeight> weights;
  std::vector<StageSize> sizes;
  /// Indices into Graph::nodes, rising. They include earlier stages' nodes that are recomputed.
  std::vector<uint32_t> nodes;
  /// The first node that is not an earlier stage's.
  uint32_t begin = 0;
  /// The boundary after it, in order. Empty for the last stage, which returns Graph::outputs.
  std::vector<ValueId> sent;
};

/// The stages that `plan` makes of the flow's model. Throws Error if it is for another model.
std::vector<Segment> partition(const Flow& flow, const Plan& plan);

/// The symbol for one dimension of Segment::received[tensor]: "in0_1".
std::string size_symbol(size_t tensor, size_t dim);

/// Plan::model. It ignores weights, devices and source lines, and which parameters are frozen.
std::string model_digest(const Model& model);

}  // namespace preshape
