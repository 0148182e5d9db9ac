#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "shape_infer/cut/flow.h"
#include "shape_infer/cut/partition.h"

namespace preshape {

/// The model's own inputs, which stage 0 receives.
std::vector<ValueId> user_inputs(const Model& model);

/// All the names under which a checkpoint may hold a weight, the surest first.
std::vector<std::string> tied_names(const Flow& flow, ValueId weight);

/// Finds sizes in the shapes of some tensors.
class SizeSolver {
 public:
  explicit SizeSolver(const std::vector<Shape>& shapes);

  /// The symbols of `size` that the shapes do not determine.
  std::set<std::string> missing(const Expr& size) const;
  /// In the symbols of size_symbol(). Nothing may be missing.
  Expr rebuild(const Expr& size) const;

 private:
  std::set<std::string> open_symbols(const Expr& size) const;
  const Expr* dimension_of(const Expr& size) const;

  /// Each dimension that varies, with its size_symbol().
  std::vector<std::pair<Expr, Expr>> dims_;
  Substitution solved_;
};

/// Completes a stage from its `received` and `sent`; it runs the nodes placed in [begin, end). Its
/// sizes are left in the model's symbols. Throws Error if it needs a tensor that it is not sent.
void find_needs(const Flow& flow, uint32_t begin, uint32_t end, Segment& stage);

/// Rewrites the stage's sizes in the shapes that it receives. If those do not determine some
/// symbols, it returns them and changes nothing.
std::set<std::string> rebuild_sizes(const Flow& flow, Segment& stage);

}  // namespace preshape
