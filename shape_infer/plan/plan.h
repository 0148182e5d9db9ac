#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shape_infer/graph/dtype.h"
#include "shape_infer/sym/condition.h"
#include "shape_infer/sym/range.h"

namespace preshape {

inline constexpr std::string_view kPlanFormat = "preshape-plan";
inline constexpr int64_t kPlanVersion = 1;
/// The most dimensions that the readers accept in a tensor.
inline constexpr size_t kMaxRank = 64;

/// How a DTensor is spread over its mesh: one item in each list for each mesh dimension.
struct Sharding {
  /// Names may be empty.
  std::vector<std::string> mesh_names;
  std::vector<int64_t> mesh_shape;
  /// "replicate", "shard(1)" or "partial(sum)".
  std::vector<std::string> placements;

  bool operator==(const Sharding&) const = default;
};

/// A tensor that enters the pipeline or crosses a boundary. A DTensor has its global shape.
template <typename Size>
struct BasicTensor {
  std::string name;
  std::vector<Size> shape;
  DType dtype = DType::kFloat32;
  /// As the model has it.
  bool requires_grad = false;
  /// Whether a gradient travels back in a training step.
  bool gradient = false;
  std::optional<Sharding> sharding;

  bool operator==(const BasicTensor&) const = default;
};
using TensorSpec = BasicTensor<Expr>;
using BoundTensor = BasicTensor<int64_t>;
using Signature = std::vector<BoundTensor>;

struct PlanInput {
  TensorSpec tensor;
  /// The stage that the trainer hands it to.
  int64_t stage = 0;
};

struct PlanSymbol {
  std::string name;
  Range range;
  /// The size that was traced.
  std::optional<int64_t> hint;
};

struct PlanStage {
  /// The module that begins the stage; empty for stage 0 and for stages split by hand.
  std::string first_module;
  /// Elements in the stage's parameters.
  int64_t parameters = 0;
};

/// One parameter that several stages use. Their gradients must be summed after each step.
struct TiedParameter {
  std::vector<std::string> names;
  std::vector<int64_t> stages;
};

/// What crosses each boundary of a pipeline, and when that holds. docs/formats.md has the format.
struct Plan {
  /// A digest of the traced graph, without weights or paths; empty for stages split by hand.
  std::string model;
  std::vector<PlanSymbol> symbols;
  std::vector<Condition> conditions;
  std::vector<PlanInput> inputs;
  /// Boundary i holds the outputs of stage i, in order.
  std::vector<std::vector<TensorSpec>> boundaries;
  /// One more than there are boundaries.
  std::vector<PlanStage> stages;
  std::vector<TiedParameter> tied;

  /// Solves the symbols from one shape for each input, and checks every range and condition.
  /// Throws Error, naming the input or condition that fails.
  Bindings bind(const std::vector<std::vector<int64_t>>& shapes) const;
  /// The same, with no message and no exception.
  std::optional<Bindings> try_bind(const std::vector<std::vector<int64_t>>& shapes) const;
  /// Throws Error if a size is negative or overflows.
  Signature evaluate(size_t boundary, const Bindings& values) const;
};

/// Throws Error, naming the file and the field, and refuses a newer format version.
Plan load_plan(const std::filesystem::path& path);

}  // namespace preshape
