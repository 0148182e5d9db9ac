#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shape_infer/cut/effects.h"
#include "shape_infer/plan/plan.h"
#include "shape_infer/rules/infer.h"

namespace preshape {

/// How a value reaches a later stage that uses it.
enum class Carry {
  kHold,       ///< A weight, which each stage holds for itself.
  kRebuild,    ///< An integer that follows from the shapes of the inputs.
  kRecompute,  ///< Made by repeatable operators from sizes and unchanging buffers alone.
  kSend,
  kStuck,  ///< Its type is unknown or depends on data, or it is not a tensor.
};

/// What a cut before each node of a model would have to carry. Position p is before node p.
class Flow {
 public:
  /// A value is alive at the positions from `born` to `last`.
  struct Life {
    uint32_t born = 0;
    uint32_t last = 0;
    bool used = false;
    Carry carry = Carry::kStuck;
    /// For a graph input, its index in Model::roles.
    uint32_t input = 0;
  };

  /// `model` must outlive this. Throws what infer() throws.
  Flow(const Model& model, const InferOptions& options);

  const Model& model() const { return model_; }
  const Inference& inference() const { return inference_; }
  const Effects& effects() const { return effects_; }
  const Life& life(ValueId value) const { return lives_[value.index]; }
  /// The node's own index, but a final write to a buffer goes with the node that computed it.
  uint32_t place(uint32_t node) const { return places_[node]; }
  /// The position after the last node that a cut may precede.
  uint32_t end() const { return end_; }

  /// The tensors that a cut must send, in the graph's order.
  std::vector<ValueId> crossing(uint32_t position) const;
  /// Whether `value` is a tensor whose shape follows from the shapes of the inputs, and if not,
  /// why.
  bool is_sendable(ValueId value) const;
  std::string why_stuck(ValueId value) const;
  /// A sendable value, as it is at `position`.
  TensorSpec spec(ValueId value, uint32_t position) const;
  /// A tensor's elements at the traced sizes; 0 if unknown.
  double elements(ValueId value) const;
  /// The bytes that a cut sends at the traced sizes; absent if there can be no cut.
  std::optional<double> width(uint32_t position) const { return widths_[position]; }
  /// Why there can be no cut at `position`.
  std::string obstacle(uint32_t position) const;

 private:
  struct Obstacle {
    uint32_t first;
    uint32_t last;
    std::function<std::string(const Flow&)> reason;
  };

  void find_lives();
  void choose_carries();
  void find_obstacles();
  void measure();
  std::optional<std::string> data_symbol(const Type& type) const;
  std::string describe(uint32_t node) const;
  std::string name(ValueId value) const;

  const Model& model_;
  Inference inference_;
  Effects effects_;
  std::vector<Life> lives_;
  std::vector<uint32_t> places_;
  uint32_t end_ = 0;
  std::vector<Obstacle> obstacles_;
  std::vector<std::optional<double>> widths_;
};

}  // namespace preshape
