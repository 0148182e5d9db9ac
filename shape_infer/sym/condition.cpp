#include "shape_infer/sym/condition.h"

#include <algorithm>

namespace preshape {
namespace {

using Kind = Condition::Kind;

Condition combine(Kind kind, std::vector<Condition> parts) {
  Condition result{kind};
  for (Condition& part : parts) {
    if (part.kind == kind) {
      std::ranges::move(part.parts, std::back_inserter(result.parts));
    } else {
      result.parts.push_back(std::move(part));
    }
  }
  if (result.parts.size() == 1) return std::move(result.parts[0]);
  return result;
}

}  // namespace

Condition eq(Expr left, Expr right) { return {Kind::kEqual, std::move(left), std::move(right)}; }
Condition ne(Expr left, Expr right) { return {Kind::kNotEqual, std::move(left), std::move(right)}; }
Condition lt(Expr left, Expr right) { return {Kind::kLess, std::move(left), std::move(right)}; }
Condition le(Expr left, Expr right) {
  return {Kind::kLessEqual, std::move(left), std::move(right)};
}
Condition all_of(std::vector<Condition> parts) { return combine(Kind::kAll, std::move(parts)); }
Condition any_of(std::vector<Condition> parts) { return combine(Kind::kAny, std::move(parts)); }

Condition negate(const Condition& condition) {
  switch (condition.kind) {
    case Kind::kEqual:
      return ne(condition.left, condition.right);
    case Kind::kNotEqual:
      return eq(condition.left, condition.right);
    case Kind::kLess:
      return le(condition.right, condition.left);
    case Kind::kLessEqual:
      return lt(condition.right, condition.left);
    default:
      break;
  }
  Condition result{condition.kind == Kind::kAll ? Kind::kAny : Kind::kAll};
  for (const Condition& part : condition.parts) result.parts.push_back(negate(part));
  return result;
}

bool Condition::evaluate(const Bindings& values) const {
  const auto holds = [&values](const Condition& part) { return part.evaluate(values); };
  if (kind == Kind::kAll) return std::ranges::all_of(parts, holds);
  if (kind == Kind::kAny) return std::ranges::any_of(parts, holds);
  const int64_t a = left.evaluate(values);
  const int64_t b = right.evaluate(values);
  if (kind == Kind::kEqual || kind == Kind::kNotEqual) return (a == b) == (kind == Kind::kEqual);
  return kind == Kind::kLess ? a < b : a <= b;
}

Condition Condition::substitute(const Substitution& values) const {
  Condition result{kind, left.substitute(values), right.substitute(values)};
  for (const Condition& part : parts) result.parts.push_back(part.substitute(values));
  return result;
}

void Condition::collect_symbols(std::set<std::string>& names) const {
  left.collect_symbols(names);
  right.collect_symbols(names);
  for (const Condition& part : parts) part.collect_symbols(names);
}

}  // namespace preshape
