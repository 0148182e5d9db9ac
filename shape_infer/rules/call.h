#pragma once

#include <forward_list>
#include <optional>
#include <string_view>
#include <vector>

#include "shape_infer/graph/graph.h"
#include "shape_infer/rules/infer.h"
#include "shape_infer/rules/registry.h"
#include "shape_infer/support/error.h"

namespace preshape::rules {

/// PyTorch may well accept the call, but no rule can tell its result.
class Refusal : public Error {
 public:
  using Error::Error;
};

/// A required argument may go by its position. One with a default goes by its name.
struct Key {
  Key(int position) : position(position) {}
  Key(const char* name) : name(name) {}
  int position = -1;
  std::string_view name;
};

/// A tensor or a number, as type promotion sees it.
struct Operand {
  enum class Tier { kNumber, kZeroDim, kDimensioned };
  const Shape* shape;
  DType dtype;
  Tier tier;
};

/// What all the calls of one model share.
struct Context {
  Inference& inference;
  bool rules_only = false;
  /// The index of the outermost node under way.
  uint32_t node = 0;
  /// Whether the node is in a branch that may not run.
  bool in_branch = false;
};

/// One node, as its rule sees it. Accessors throw Refusal if an argument is of another kind, so an
/// overload that the rule did not foresee is refused. Dimensions come back wrapped and checked.
class Call {
 public:
  /// Results are appended to `results`.
  Call(Context& context, const Graph& graph, const std::vector<Type>& types, const Node& node,
       const Target& target, std::vector<Type>& results);

  std::string_view name() const { return target_.name; }
  std::string_view overload() const { return target_.overload; }
  bool in_place() const { return target_.in_place; }

  /// Whether the argument is present and not None.
  bool has(Key key) const;
  bool is_tensor(Key key) const;
  bool is_list(Key key) const;
  const TensorType& tensor(Key key);
  /// With `holes`, None is allowed, and gives null.
  std::vector<const TensorType*> tensors(Key key, bool holes = false);
  Operand operand(Key key);
  Expr size(Key key, std::optional<int64_t> fallback = {}) const;
  /// A lone integer counts as a list of one, and an absent list as empty.
  Shape sizes(Key key) const;
  int64_t integer(Key key, std::optional<int64_t> fallback = {});
  std::vector<int64_t> integers(Key key);
  size_t dim(Key key, size_t rank, std::optional<int64_t> fallback = {});
  /// A tensor of no dimensions takes 0 and -1, as in PyTorch.
  size_t wrap(int64_t dim, size_t rank) const;
  bool flag(Key key, bool fallback = false);
  Condition condition(Key key) const;
  /// Empty unless the argument is a real literal or an integer of known value.
  std::optional<double> number(Key key) const;
  std::vector<double> numbers(Key key) const;
  std::string_view text(Key key, std::string_view fallback = {}) const;
  DType dtype(Key key, DType fallback) const;
  /// The kind of a device argument.
  std::string_view device(Key key, std::string_view fallback) const;

  /// Whether `condition` is true. If the facts do not tell, it is assumed to be as it was traced.
  bool holds(const Condition& condition);
  bool is(const Expr& left, const Expr& right);
  bool less(const Expr& left, const Expr& right);
  /// Whether the facts prove it. Assumes nothing.
  bool known(const Condition& condition) const;
  /// The value at the traced sizes, if it does not depend on data. Assumes nothing.
  std::optional<int64_t> traced(const Expr& value) const { return facts_.hint(value); }
  bool depends_on_data(const Expr& value) const;
  Expr simplify(const Expr& value) const;

  /// `needs` completes "aten.linear needs ...".
  [[noreturn]] void reject(std::string_view needs) const;
  [[noreturn]] static void refuse(std::string_view reason);
  void check(bool fine, std::string_view needs) const {
    if (!fine) reject(needs);
  }
  /// Rejects the call if `condition` fails at the traced sizes, and otherwise assumes it.
  void require(const Condition& condition, std::string_view needs);
  /// Requires equality, and returns the plainer of the two.
  Expr equal(const Expr& left, const Expr& right, std::string_view needs);
  void at_most(const Expr& left, const Expr& right, std::string_view needs);
  /// Requires that the node has `count` results, which fixes a symbolic count.
  size_t pieces(const Expr& count);
  /// A symbol for dimension `dim` of the next result, or for that result if it is an integer.
  Expr from_data(size_t dim, Range range);

  void give(Shape shape, DType dtype);
  void give(const TensorType& like) { give(like.shape, like.dtype); }
  /// A result that never needs a gradient.
  void give_detached(Shape shape, DType dtype);
  void give_scalar(Type scalar);
  /// Gives the first argument itself.
  void give_alias();
  /// The operations spent on each element of the first result, if not one.
  void set_work(const Expr& factor) { work_ = factor; }
  void set_gradient(Gradient gradient) { gradient_ = gradient; }
  void set_device(std::string_view kind) { device_ = kind; }
  /// Has tensors on `device` read as `dtype` from now on; an empty `device` ends that.
  void set_autocast(std::string_view device, DType dtype);
  bool is_autocast() const { return !cast_device_.empty(); }

  // For the walker.
  Gradient gradient() const { return gradient_; }
  std::string_view device() const { return device_; }
  double cost() const;

 private:
  const Argument* find(Key key) const;
  const Argument& at(Key key) const;
  const Type* type_of(const Argument& argument) const;
  const TensorType& as_tensor(const Argument& argument);
  Expr as_size(const Argument& argument) const;
  int64_t fix(const Expr& value);
  std::string describe(const Argument& argument) const;

  Context& context_;
  Facts& facts_;
  const Graph& graph_;
  const std::vector<Type>& types_;
  const Node& node_;
  const Target& target_;
  std::vector<Type>& results_;
  Gradient gradient_;
  Expr work_ = 1;
  std::string_view device_;
  std::string_view cast_device_;
  DType cast_dtype_ = DType::kFloat32;
  std::forward_list<TensorType> cast_tensors_;
};

}  // namespace preshape::rules
