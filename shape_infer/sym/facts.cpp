#include "shape_infer/sym/facts.h"

#include <algorithm>
#include <numeric>

#include "shape_infer/support/error.h"
#include "shape_infer/sym/interval.h"
#include "shape_infer/sym/terms.h"

namespace preshape {
namespace {

using Kind = Condition::Kind;

/// How many atoms one proof may replace by their bounds.
constexpr int kEffort = 3;

bool listed(const std::vector<Expr>& list, const Expr& value) {
  return std::ranges::any_of(
      list, [&value](const Expr& item) { return item.same(value) || item.same(-value); });
}

/// Whether no integers make `value` zero, as in 2*x + 1.
bool never_zero(const Expr& value) {
  int64_t divisor = 0;
  for (const Term& term : value.terms()) {
    if (term.coefficient == INT64_MIN) return false;
    divisor = std::gcd(divisor, term.coefficient);
  }
  return divisor != 0 && value.offset() % divisor != 0;
}

template <typename Value>
std::set<std::string> symbols_of(const Value& value) {
  std::set<std::string> names;
  value.collect_symbols(names);
  return names;
}

template <typename Value>
auto at_hints(const Value& value, const Bindings& hints)
    -> std::optional<decltype(value.evaluate(hints))> {
  for (const std::string& name : symbols_of(value)) {
    if (!hints.contains(name)) return std::nullopt;
  }
  return value.evaluate(hints);
}

}  // namespace

void Facts::declare(const std::string& name, Range range, std::optional<int64_t> hint) {
  ranges_[name] = range;
  if (hint) hints_[name] = *hint;
}

std::optional<int64_t> Facts::traced(std::string_view symbol) const {
  const auto found = hints_.find(symbol);
  return found == hints_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int64_t> Facts::hint(const Expr& value) const {
  if (value.constant()) return value.constant();
  if (const auto known = traced(value.as_symbol().value_or(""))) return known;
  return at_hints(value.substitute(solved_), hints_);
}

std::optional<bool> Facts::hint(const Condition& condition) const {
  return at_hints(condition.substitute(solved_), hints_);
}

Range Facts::range(const Expr& value) const { return interval(simplify(value), ranges_); }

bool Facts::proves_nonnegative(const Expr& value, int effort) const {
  const Range bounds = interval(value, ranges_);
  if (bounds.min >= 0) return true;
  if (value.constant() || (bounds.max && *bounds.max < 0)) return false;
  for (const Expr& known : nonnegative_) {
    if (interval(value - known, ranges_).min >= 0) return true;
  }
  if (effort == 0 || value.weight() == 1) return false;
  const auto proves = [&](const Expr& bound) { return proves_nonnegative(bound, effort - 1); };
  for (const Term& term : value.terms()) {
    // The term is `factor * atom`; put a bound on the atom in its place.
    const Atom& atom = *term.atoms.back();
    if (atom.kind == Atom::Kind::kSymbol) continue;
    const Expr factor = from_term({term.coefficient, {term.atoms.begin(), term.atoms.end() - 1}});
    const bool rising = interval(factor, ranges_).min >= 0;
    if (!rising && !(interval(-factor, ranges_).min >= 0)) continue;
    const Expr rest = value - from_term(term);
    if (atom.kind == Atom::Kind::kMin || atom.kind == Atom::Kind::kMax) {
      const bool either = (atom.kind == Atom::Kind::kMax) == rising;
      if (proves(rest + factor * atom.left) == either) return either;
      return proves(rest + factor * atom.right);
    }
    if (!(interval(atom.right, ranges_).min >= 1)) continue;
    if (atom.kind == Atom::Kind::kMod) {
      return rising ? proves(rest)
                    : proves(rest + factor * (atom.right - 1)) ||
                          (proves(atom.left) && proves(rest + factor * atom.left));
    }
    const Expr scaled = rising ? atom.left - atom.right + 1 : atom.left;
    return proves(rest * atom.right + factor * scaled + atom.right - 1);
  }
  // Counting each symbol from its lower bound cancels terms, as in batch*seq - seq.
  if (value.depth() > 1) return false;
  Substitution shifted;
  std::map<std::string, Range, std::less<>> from_zero;
  for (const std::string& name : symbols_of(value)) {
    const Range range = interval(Expr::symbol(name), ranges_);
    if (!range.min) return false;
    shifted[name] = Expr::symbol(name) + *range.min;
    from_zero[name] = {0, std::nullopt};
  }
  return interval(value.substitute(shifted), from_zero).min >= 0;
}

bool Facts::proves_multiple(const Expr& value, const Expr& divisor) const {
  return listed(zero_, mod(value, divisor)) ||
         (!multiples_.empty() && mod(value.substitute(multiples_), divisor).constant() == 0);
}

Expr Facts::settle(const Expr& value) const {
  if (value.depth() < 2) return value;
  const auto at_least = [this](const Expr& a, const Expr& b) {
    return proves_nonnegative(a - b, kEffort);
  };
  Expr result = map_atoms(value, [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Atom::Kind::kSymbol) return std::nullopt;
    const Expr a = settle(atom.left);
    const Expr b = settle(atom.right);
    if (atom.kind == Atom::Kind::kMin || atom.kind == Atom::Kind::kMax) {
      if (at_least(a, b)) return atom.kind == Atom::Kind::kMin ? b : a;
      if (at_least(b, a)) return atom.kind == Atom::Kind::kMin ? a : b;
    } else if (atom.kind == Atom::Kind::kMod && proves_multiple(a, b)) {
      return 0;
    } else if (at_least(a, 0) && at_least(b - 1, a)) {
      return atom.kind == Atom::Kind::kMod ? a : 0;
    }
    const Expr rebuilt = apply(atom.kind, a, b);
    const Range bounds = interval(rebuilt, ranges_);
    return bounds.min && bounds.min == bounds.max ? *bounds.min : rebuilt;
  });
  if (zero_.empty()) return result;
  // k*(x//k) is x when k divides x.
  const Expr whole = result;
  for (const Term& term : whole.terms()) {
    for (const AtomPtr& atom : term.atoms) {
      if (atom->kind != Atom::Kind::kFloorDiv) continue;
      const Expr factor = floor_div(from_term(term), from_atom(atom));
      if (mod(factor, atom->right).constant() == 0 && proves_multiple(atom->left, atom->right)) {
        result = result - from_term(term) + floor_div(factor, atom->right) * atom->left;
        break;
      }
    }
  }
  return result;
}

Expr Facts::simplify(const Expr& value) const {
  try {
    return settle(value.substitute(solved_));
  } catch (const Error&) {
    return value;
  }
}

Truth Facts::compare(const Condition& comparison) const {
  const bool equality = comparison.kind == Kind::kEqual || comparison.kind == Kind::kNotEqual;
  const auto answer = [](bool holds) { return holds ? Truth::kTrue : Truth::kFalse; };
  if (same_terms(comparison.left, comparison.right)) {
    return answer(
        Condition{comparison.kind, comparison.left.offset(), comparison.right.offset()}.evaluate(
            {}));
  }
  if (comparison.kind == Kind::kLessEqual && comparison.right.constant() == INT64_MAX) {
    return Truth::kTrue;
  }
  const Expr gap = simplify(comparison.right - comparison.left);
  const auto proves = [this](const Expr& value) { return proves_nonnegative(value, kEffort); };
  if (!equality) {
    const Expr slack = comparison.kind == Kind::kLess ? gap - 1 : gap;
    if (proves(slack) || (listed(nonzero_, slack + 1) && proves(slack + 1))) return Truth::kTrue;
    return proves(-slack - 1) ? Truth::kFalse : Truth::kUnknown;
  }
  const bool wants_equal = comparison.kind == Kind::kEqual;
  if (listed(zero_, gap) || (proves(gap) && proves(-gap)) ||
      (!multiples_.empty() && gap.substitute(multiples_).constant() == 0)) {
    return answer(wants_equal);
  }
  if (never_zero(gap) || listed(nonzero_, gap) || proves(gap - 1) || proves(-gap - 1)) {
    return answer(!wants_equal);
  }
  return Truth::kUnknown;
}

Truth Facts::decide(const Condition& condition) const {
  if (condition.kind != Kind::kAll && condition.kind != Kind::kAny) {
    try {
      return compare(condition);
    } catch (const Error&) {
      // A proof that overflows or grows too large proves nothing.
      return Truth::kUnknown;
    }
  }
  const Truth decisive = condition.kind == Kind::kAll ? Truth::kFalse : Truth::kTrue;
  Truth result = condition.kind == Kind::kAll ? Truth::kTrue : Truth::kFalse;
  for (const Condition& part : condition.parts) {
    const Truth truth = decide(part);
    if (truth == decisive) return truth;
    if (truth == Truth::kUnknown) result = truth;
  }
  return result;
}

void Facts::assume(const Condition& condition) {
  if (condition.kind == Kind::kAll) {
    for (const Condition& part : condition.parts) assume(part);
    return;
  }
  if (decide(condition) == Truth::kTrue) return;
  if (condition.kind == Kind::kAny) {
    const std::string text = condition.str();
    const auto repeats = [&text](const Condition& known) {
      return known.kind == Kind::kAny && known.str() == text;
    };
    if (std::ranges::none_of(assumed_, repeats)) assumed_.push_back(condition);
    return;
  }
  assumed_.push_back(condition);
  try {
    learn(condition);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is still checked, only not used.
  }
}

void Facts::learn(const Condition& condition) {
  const Expr gap = simplify(condition.right - condition.left);
  if (condition.kind == Kind::kEqual) {
    learn_equal(gap);
    return;
  }
  Expr slack = condition.kind == Kind::kLess ? gap - 1 : gap;
  if (condition.kind == Kind::kNotEqual) {
    nonzero_.push_back(gap);
    const bool above = proves_nonnegative(gap, kEffort);
    if (!above && !proves_nonnegative(-gap, kEffort)) return;
    slack = (above ? gap : -gap) - 1;
  }
  if (slack.weight() != 1) {
    nonnegative_.push_back(slack);
    return;
  }
  const Term& term = slack.terms()[0];
  Range& range = ranges_[term.atoms[0]->name];
  if (term.coefficient > 0) {
    const int64_t least = (-floor_div(slack.offset(), term.coefficient)).offset();
    range.min = std::max(range.min.value_or(least), least);
  } else {
    const int64_t most = floor_div(slack.offset(), -Expr(term.coefficient)).offset();
    range.max = std::min(range.max.value_or(most), most);
  }
}

void Facts::learn_equal(const Expr& difference) {
  zero_.push_back(difference);
  if (difference.terms().size() == 1 && difference.offset() == 0) {
    const Atom* atom = lone_atom(difference.terms()[0]);
    if (atom != nullptr && atom->kind == Atom::Kind::kMod && atom->left.as_symbol() &&
        atom->right.constant()) {
      multiples_[std::string(*atom->left.as_symbol())] =
          atom->right * floor_div(atom->left, atom->right);
    }
  }
  // A data-dependent symbol is replaced first, and never stands in for a size of the inputs.
  const std::set<std::string> names = symbols_of(difference);
  const bool hinted = at_hints(difference, hints_).has_value();
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    if (!hinted && hints_.contains(*name)) continue;
    const auto value = solve(difference, *name, 0);
    if (!value || difference.substitute({{*name, *value}}).constant() != 0) continue;
    const Expr factor = difference.substitute({{*name, 1}}) - difference.substitute({{*name, 0}});
    if (!factor.constant()) continue;
    const Substitution step{{*name, *value}};
    Substitution solved = step;
    for (const auto& [other, known] : solved_) solved[other] = known.substitute(step);
    solved_ = std::move(solved);
    const Range range = ranges_[*name];
    if (range.min) learn(le(*range.min, *value));
    if (range.max) learn(le(*value, *range.max));
    return;
  }
}

}  // namespace preshape
