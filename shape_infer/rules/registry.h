#pragma once

#include <string_view>
#include <unordered_map>

namespace preshape::rules {

class Call;

/// Checks a call's arguments and gives its results.
using Rule = void (*)(Call&);

/// When a floating-point result needs a gradient.
enum class Gradient {
  kFromAny,
  kFromFirst,
  /// The result shares the first argument's data and its requires_grad, under no_grad too.
  kView,
  kNever,
  /// The rule says so for each result.
  kByRule,
};

/// What autocast does to an operator's floating-point arguments, float64 aside.
enum class Cast { kNone, kLower, kFloat32, kWidest };

struct Operator {
  Rule rule = nullptr;
  Gradient gradient = Gradient::kFromAny;
  std::string_view family;
  Cast on_cpu = Cast::kNone;
  Cast on_cuda = Cast::kNone;
};

/// A node's target, taken apart: "aten.add_.Tensor" is "add", "Tensor" and in place.
struct Target {
  /// Null if there is no rule.
  const Operator* entry = nullptr;
  std::string_view name;
  std::string_view overload;
  bool in_place = false;
};

/// ATen's operators go by their bare name, which covers their overloads and their in-place variant.
/// The others go by their whole target.
class Registry {
 public:
  static const Registry& instance();

  /// `names` is a literal, with spaces between the names.
  void add(std::string_view names, Rule rule, Gradient gradient = Gradient::kFromAny);
  void autocast(std::string_view names, Cast Operator::* device, Cast cast);

  Target find(std::string_view target) const;
  const std::unordered_map<std::string_view, Operator>& operators() const { return operators_; }

 private:
  Registry();

  std::string_view family_;
  std::unordered_map<std::string_view, Operator> operators_;
};

// One for each file of rules.
void add_pointwise(Registry& registry);
void add_reductions(Registry& registry);
void add_views(Registry& registry);
void add_joins(Registry& registry);
void add_indexing(Registry& registry);
void add_factories(Registry& registry);
void add_products(Registry& registry);
void add_windows(Registry& registry);
void add_resampling(Registry& registry);
void add_layers(Registry& registry);
void add_losses(Registry& registry);
void add_scalars(Registry& registry);
void add_contractions(Registry& registry);
void add_attention(Registry& registry);
void add_selections(Registry& registry);
void add_gradients(Registry& registry);
void add_fourier(Registry& registry);
void add_autocast(Registry& registry);

}  // namespace preshape::rules
