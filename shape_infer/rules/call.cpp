// The part of Call that decides comparisons and collects results.

#include "shape_infer/rules/call.h"

#include <utility>

#include "shape_infer/support/text.h"

namespace preshape::rules {

Call::Call(Context& context, const Graph& graph, const std::vector<Type>& types, const Node& node,
           const Target& target, std::vector<Type>& results)
    : context_(context),
      facts_(context.inference.facts),
      graph_(graph),
      types_(types),
      node_(node),
      target_(target),
      results_(results),
      gradient_(target.entry != nullptr ? target.entry->gradient : Gradient::kFromAny) {}

bool Call::holds(const Condition& condition) {
  const Truth truth = facts_.decide(condition);
  if (truth != Truth::kUnknown) return truth == Truth::kTrue;
  const std::optional<bool> traced = facts_.hint(condition);
  if (!traced) refuse(cat("whether ", condition, " depends on data"));
  facts_.assume(*traced ? condition : negate(condition));
  return *traced;
}

bool Call::is(const Expr& left, const Expr& right) {
  if (left.same(right)) return true;
  return !(left.constant() && right.constant()) && holds(eq(left, right));
}

bool Call::less(const Expr& left, const Expr& right) {
  if (left.constant() && right.constant()) return *left.constant() < *right.constant();
  return holds(lt(left, right));
}

bool Call::known(const Condition& condition) const {
  return facts_.decide(condition) == Truth::kTrue;
}

bool Call::depends_on_data(const Expr& value) const {
  return !value.constant() && !facts_.hint(value);
}

Expr Call::simplify(const Expr& value) const {
  return value.constant() ? value : facts_.simplify(value);
}

int64_t Call::fix(const Expr& value) {
  if (const auto constant = value.constant()) return *constant;
  const std::optional<int64_t> traced = facts_.hint(value);
  if (!traced) refuse(cat("the value of ", value, " depends on data"));
  facts_.assume(eq(value, *traced));
  return *traced;
}

void Call::refuse(std::string_view reason) { throw Refusal(std::string(reason)); }

void Call::require(const Condition& condition, std::string_view needs) {
  const Truth truth = facts_.decide(condition);
  if (truth == Truth::kTrue) return;
  check(truth == Truth::kUnknown, needs);
  if (const std::optional<bool> traced = facts_.hint(condition)) {
    check(*traced, needs);
    facts_.assume(condition);
  } else if (condition.kind == Condition::Kind::kEqual && !context_.in_branch) {
    // PyTorch checks it as the model runs. Knowing it, pieces cut by data add up to a known size.
    facts_.assume(condition);
  }
}

Expr Call::equal(const Expr& left, const Expr& right, std::string_view needs) {
  if (left.same(right)) return left;
  require(eq(left, right), needs);
  if (depends_on_data(left)) return right;
  return right.constant() || (right.as_symbol() && !left.constant() && !left.as_symbol() &&
                              !depends_on_data(right))
             ? right
             : left;
}

void Call::at_most(const Expr& left, const Expr& right, std::string_view needs) {
  if (left.constant() && right.constant()) {
    check(*left.constant() <= *right.constant(), needs);
  } else {
    require(le(left, right), needs);
  }
}

size_t Call::pieces(const Expr& count) {
  const size_t traced = node_.outputs.size();
  equal(count, static_cast<int64_t>(traced), cat("to give the ", traced, " results of the trace"));
  return traced;
}

Expr Call::from_data(size_t dim, Range range) {
  auto& origins = context_.inference.origins;
  // The tracer's own symbol is kept, so that recorded types further on agree with this one.
  if (results_.size() < node_.outputs.size()) {
    const Type& recorded = graph_.values.at(node_.outputs[results_.size()].index).recorded;
    const Expr* size = std::get_if<Expr>(&recorded);
    const auto* tensor = std::get_if<TensorType>(&recorded);
    if (tensor != nullptr && dim < tensor->shape.size()) size = &tensor->shape[dim];
    if (size != nullptr && size->as_symbol() && depends_on_data(*size)) {
      origins.emplace(*size->as_symbol(), context_.node);
      return *size;
    }
    if (size != nullptr && !context_.rules_only && !depends_on_data(*size)) return *size;
  }
  const std::string name = cat("_data", origins.size());
  facts_.declare(name, range, std::nullopt);
  origins.emplace(name, context_.node);
  return Expr::symbol(name);
}

// The walker clears requires_grad where the arguments or the mode do not call for it.
void Call::give(Shape shape, DType dtype) {
  results_.emplace_back(TensorType{std::move(shape), dtype, is_differentiable(dtype)});
}

void Call::give_detached(Shape shape, DType dtype) {
  results_.emplace_back(TensorType{std::move(shape), dtype, false});
}

void Call::give_scalar(Type scalar) { results_.push_back(std::move(scalar)); }

void Call::give_alias() {
  gradient_ = Gradient::kView;
  give(tensor(0));
}

void Call::set_autocast(std::string_view device, DType dtype) {
  cast_device_ = device;
  cast_dtype_ = dtype;
}

double Call::cost() const {
  const auto* first = results_.empty() ? nullptr : std::get_if<TensorType>(&results_.front());
  if (first == nullptr || gradient_ == Gradient::kView) return 0;
  const auto estimate = [this](const Expr& size) {
    return static_cast<double>(size.constant() ? *size.constant() : facts_.hint(size).value_or(1));
  };
  double total = estimate(work_);
  for (const Expr& size : first->shape) total *= estimate(size);
  return total;
}

}  // namespace preshape::rules
