// Floor division, remainder, minimum and maximum: what can be taken out of them, and their atoms.
#include <algorithm>
#include <numeric>

#include "shape_infer/support/error.h"
#include "shape_infer/sym/terms.h"

namespace preshape {
namespace {

constexpr int kMaxDivisionSteps = 64;

Expr opaque(Atom::Kind kind, Expr left, Expr right) {
  return from_atom(std::make_shared<const Atom>(Atom{kind, {}, std::move(left), std::move(right)}));
}

std::optional<Term> divide_term(Term term, const Term& divisor) {
  if (checked_mod(term.coefficient, divisor.coefficient) != 0) return std::nullopt;
  term.coefficient = checked_floor_div(term.coefficient, divisor.coefficient);
  for (const AtomPtr& factor : divisor.atoms) {
    const auto found = std::ranges::find_if(
        term.atoms, [&factor](const AtomPtr& atom) { return std::is_eq(order(*atom, *factor)); });
    if (found == term.atoms.end()) return std::nullopt;
    term.atoms.erase(found);
  }
  return term;
}

/// dividend == quotient * divisor + rest.
struct Split {
  Expr quotient;
  Expr rest;
};

Split split_by_term(const Expr& dividend, const Term& divisor) {
  std::vector<Term> quotient;
  std::vector<Term> rest;
  int64_t whole = 0;
  int64_t left_over = dividend.offset();
  if (divisor.atoms.empty()) {
    whole = checked_floor_div(left_over, divisor.coefficient);
    left_over = checked_mod(left_over, divisor.coefficient);
  }
  for (const Term& term : dividend.terms()) {
    auto part = divide_term(term, divisor);
    if (!part) {
      rest.push_back(term);
    } else if (part->atoms.empty()) {
      whole = part->coefficient;
    } else {
      quotient.push_back(std::move(*part));
    }
  }
  return {Expr::sum(std::move(quotient), whole), Expr::sum(std::move(rest), left_over)};
}

Split split(const Expr& dividend, const Expr& divisor) {
  if (divisor.constant()) return split_by_term(dividend, {divisor.offset(), {}});
  const Term& leading = divisor.terms()[0];
  if (divisor.terms().size() == 1 && divisor.offset() == 0) return split_by_term(dividend, leading);
  // Long division, kept only if it leaves nothing.
  Split result{0, dividend};
  for (int step = 0; step < kMaxDivisionSteps && !result.rest.constant(); ++step) {
    const auto part = divide_term(result.rest.terms()[0], leading);
    if (!part) break;
    const Expr factor = from_term(*part);
    result = {result.quotient + factor, result.rest - factor * divisor};
  }
  return result.rest.constant() == 0 ? result : Split{0, dividend};
}

/// The greatest term that divides every term of `value` and the one-term `divisor`.
Term common_factor(const Expr& value, const Expr& divisor) {
  Term common{1, {}};
  if (divisor.terms().size() + (divisor.offset() != 0 ? 1 : 0) != 1) return common;
  int64_t number = divisor.constant() ? divisor.offset() : divisor.terms()[0].coefficient;
  if (number <= 0) return common;
  for (const Term& term : value.terms()) number = std::gcd(number, term.coefficient % number);
  if (!divisor.constant()) number = std::gcd(number, value.offset() % number);
  common.coefficient = number;
  if (divisor.constant() || value.offset() != 0) return common;
  for (const AtomPtr& atom : divisor.terms()[0].atoms) {
    common.atoms.push_back(atom);
    const auto divides = [&common](const Term& term) {
      return divide_term(term, common).has_value();
    };
    if (!std::ranges::all_of(value.terms(), divides)) common.atoms.pop_back();
  }
  return common;
}

/// Divides what split() left over.
Expr divide_rest(const Expr& rest, const Expr& divisor) {
  if (rest.constant() == 0 || (rest.constant() && divisor.constant())) return 0;
  const Term common = common_factor(rest, divisor);
  if (common.coefficient != 1 || !common.atoms.empty()) {
    return floor_div(split_by_term(rest, common).quotient, split_by_term(divisor, common).quotient);
  }
  if (divisor.constant()) {
    // (x//a + y)//b is (x + a*y)//(a*b), so a chain of strided layers stays one division.
    for (const Term& term : rest.terms()) {
      const Atom* inner = lone_atom(term);
      if (inner != nullptr && term.coefficient == 1 && inner->kind == Atom::Kind::kFloorDiv &&
          inner->right.constant() && inner->right.offset() < INT32_MAX / divisor.offset()) {
        return floor_div(inner->left + inner->right * (rest - from_term(term)),
                         inner->right * divisor);
      }
    }
  }
  return opaque(Atom::Kind::kFloorDiv, rest, divisor);
}

Expr extreme(Atom::Kind kind, const Expr& left, const Expr& right) {
  const bool lowest = kind == Atom::Kind::kMin;
  if (same_terms(left, right)) return (left.offset() < right.offset()) == lowest ? left : right;
  if (std::is_gt(order(left, right))) return extreme(kind, right, left);
  // PyTorch spells "to the end" as the largest integer, which no size exceeds.
  if (left.constant() == (lowest ? INT64_MAX : INT64_MIN)) return right;
  for (const auto& [outer, other] : {std::pair(&left, &right), std::pair(&right, &left)}) {
    if (outer->terms().size() != 1 || outer->offset() != 0) continue;
    const Atom* atom = lone_atom(outer->terms()[0]);
    if (atom != nullptr && atom->kind == kind && outer->terms()[0].coefficient == 1 &&
        (atom->left.same(*other) || atom->right.same(*other))) {
      return *outer;
    }
  }
  return opaque(kind, left, right);
}

}  // namespace

int64_t checked_floor_div(int64_t left, int64_t right) {
  if (right == 0) throw Error("a size is divided by zero");
  if (right == -1) return checked_multiply(left, -1);
  return left / right - (left % right != 0 && (left < 0) != (right < 0) ? 1 : 0);
}

int64_t checked_mod(int64_t left, int64_t right) {
  if (right == 0) throw Error("a size is divided by zero");
  const int64_t rest = right == -1 ? 0 : left % right;
  return rest != 0 && (rest < 0) != (right < 0) ? rest + right : rest;
}

Expr floor_div(const Expr& left, const Expr& right) {
  if (left.constant() && right.constant()) return checked_floor_div(left.offset(), right.offset());
  if (right.constant() && right.offset() < 0) return floor_div(-left, -right);
  const Split parts = split(left, right);
  return parts.quotient + divide_rest(parts.rest, right);
}

Expr mod(const Expr& left, const Expr& right) {
  if (left.constant() && right.constant()) return checked_mod(left.offset(), right.offset());
  if (right.constant() && right.offset() < 0) return -mod(-left, -right);
  Expr rest = split(left, right).rest;
  if (rest.constant() == 0 || (rest.constant() && right.constant())) return rest;
  return opaque(Atom::Kind::kMod, rest, right);
}

Expr min(const Expr& left, const Expr& right) { return extreme(Atom::Kind::kMin, left, right); }
Expr max(const Expr& left, const Expr& right) { return extreme(Atom::Kind::kMax, left, right); }

Expr apply(Atom::Kind kind, const Expr& left, const Expr& right) {
  if (kind == Atom::Kind::kFloorDiv) return floor_div(left, right);
  return kind == Atom::Kind::kMod ? mod(left, right) : extreme(kind, left, right);
}

}  // namespace preshape
