#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shape_infer/cut/flow.h"
#include "shape_infer/cut/partition.h"

namespace preshape {

/// Targets that take the place of an autocast or no_grad region, around the region's own nodes. The
/// first two have its settings as their arguments. The last passes a value out under a second name.
inline constexpr std::string_view kEnterAutocast = "region.autocast";
inline constexpr std::string_view kEnterGradMode = "region.grad_mode";
inline constexpr std::string_view kLeaveRegion = "region.leave";
inline constexpr std::string_view kRename = "region.rename";

/// One call of a module, with all that it needs from its caller and gives back.
struct ModuleCall {
  /// A node of Outline::nodes, or else a call of Outline::calls.
  struct Step {
    bool is_call = false;
    uint32_t index = 0;
  };

  /// An index into Model::scopes.
  uint32_t scope = 0;
  std::vector<Step> steps;
  /// Tensors that other modules computed, in the order of their first use.
  std::vector<ValueId> arguments;
  /// Numbers, and weights that the module does not hold.
  std::vector<ValueId> keywords;
  std::vector<ValueId> weights;
  /// In the size_symbol() of `arguments`.
  std::vector<StageSize> sizes;
  bool needs_device = false;
  std::vector<ValueId> results;
};

/// A stage as the calls of modules that it was traced from. Each call takes its sizes from its own
/// arguments, so calls of identical blocks come out identical.
struct Outline {
  /// The model's values, and then those of its regions.
  std::vector<Type> types;
  /// Regions are opened up, so that the modules in them are called too.
  std::vector<Node> nodes;
  /// The first is the stage itself, whose arguments are Segment::received. A caller comes before
  /// those that it calls.
  std::vector<ModuleCall> calls;
  /// What the stage returns.
  std::vector<Argument> outputs;
  /// The stage's name for each of its weights, by the value's index.
  std::map<uint32_t, std::string> weights;
  /// The kind of device that stands for the stage's own.
  std::string device;
};

Outline outline_of(const Flow& flow, const Segment& stage);

/// The rest of a dotted name below `module`; empty if it is not below it.
std::string_view below(std::string_view module, std::string_view name);

}  // namespace preshape
