#include "shape_infer/sym/expr.h"

#include <algorithm>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"
#include "shape_infer/sym/terms.h"

namespace preshape {

struct Expr::Terms {
  std::vector<Term> list;
  size_t weight = 0;
  size_t depth = 0;
};

namespace {

constexpr size_t kMaxWeight = 4096;
constexpr size_t kMaxDepth = 32;

[[noreturn]] void overflow() { throw Error("a size overflows 64 bits"); }

[[noreturn]] void too_large() {
  throw Error(cat("a size expression exceeds the limit of ", kMaxWeight, " parts or ", kMaxDepth,
                  " levels"));
}

std::strong_ordering order_atoms(const Term& left, const Term& right) {
  if (const auto result = right.atoms.size() <=> left.atoms.size(); std::is_neq(result)) {
    return result;
  }
  for (size_t i = 0; i < left.atoms.size(); ++i) {
    if (const auto result = order(*left.atoms[i], *right.atoms[i]); std::is_neq(result)) {
      return result;
    }
  }
  return std::strong_ordering::equal;
}

std::strong_ordering order_terms(std::span<const Term> left, std::span<const Term> right) {
  if (left.size() != right.size() || left.data() == right.data()) {
    return left.size() <=> right.size();
  }
  for (size_t i = 0; i < left.size(); ++i) {
    if (const auto result = order_atoms(left[i], right[i]); std::is_neq(result)) return result;
    if (left[i].coefficient != right[i].coefficient) {
      return left[i].coefficient <=> right[i].coefficient;
    }
  }
  return std::strong_ordering::equal;
}

int64_t evaluate_atom(const Atom& atom, const Bindings& values) {
  if (atom.kind == Atom::Kind::kSymbol) {
    const auto found = values.find(atom.name);
    if (found == values.end()) throw Error(cat("the symbol ", atom.name, " has no value"));
    return found->second;
  }
  return apply(atom.kind, atom.left.evaluate(values), atom.right.evaluate(values)).offset();
}

}  // namespace

int64_t checked_add(int64_t left, int64_t right) {
  if (__builtin_add_overflow(left, right, &left)) overflow();
  return left;
}

int64_t checked_multiply(int64_t left, int64_t right) {
  if (__builtin_mul_overflow(left, right, &left)) overflow();
  return left;
}

std::strong_ordering order(const Atom& left, const Atom& right) {
  if (&left == &right || left.kind != right.kind) return left.kind <=> right.kind;
  if (left.kind == Atom::Kind::kSymbol) return left.name <=> right.name;
  const auto result = order(left.left, right.left);
  return std::is_neq(result) ? result : order(left.right, right.right);
}

std::strong_ordering order(const Expr& left, const Expr& right) {
  const auto result = order_terms(left.terms(), right.terms());
  return std::is_neq(result) ? result : left.offset() <=> right.offset();
}

bool same_terms(const Expr& left, const Expr& right) {
  return std::is_eq(order_terms(left.terms(), right.terms()));
}

Expr from_term(Term term) {
  return term.atoms.empty() ? Expr(term.coefficient) : Expr::sum({std::move(term)}, 0);
}

Expr from_atom(AtomPtr atom) { return from_term({1, {std::move(atom)}}); }

Expr Expr::sum(std::vector<Term> terms, int64_t offset) {
  std::ranges::sort(terms,
                    [](const Term& a, const Term& b) { return std::is_lt(order_atoms(a, b)); });
  Terms merged;
  for (Term& term : terms) {
    if (!merged.list.empty() && std::is_eq(order_atoms(merged.list.back(), term))) {
      int64_t& total = merged.list.back().coefficient;
      total = checked_add(total, term.coefficient);
    } else {
      merged.list.push_back(std::move(term));
    }
  }
  std::erase_if(merged.list, [](const Term& term) { return term.coefficient == 0; });
  for (const Term& term : merged.list) {
    for (const AtomPtr& atom : term.atoms) {
      merged.weight += 1 + atom->left.weight() + atom->right.weight();
      merged.depth = std::max({merged.depth, atom->left.depth() + 1, atom->right.depth() + 1});
    }
  }
  if (merged.weight > kMaxWeight || merged.depth > kMaxDepth) too_large();
  Expr result(offset);
  if (!merged.list.empty()) result.terms_ = std::make_shared<const Terms>(std::move(merged));
  return result;
}

Expr Expr::symbol(std::string_view name) {
  return from_atom(std::make_shared<const Atom>(Atom{Atom::Kind::kSymbol, std::string(name)}));
}

std::span<const Term> Expr::terms() const {
  return terms_ ? std::span(terms_->list) : std::span<const Term>();
}
size_t Expr::weight() const { return terms_ ? terms_->weight : 0; }
size_t Expr::depth() const { return terms_ ? terms_->depth : 0; }

std::optional<std::string_view> Expr::as_symbol() const {
  if (weight() != 1 || constant_ != 0 || terms()[0].coefficient != 1) return std::nullopt;
  return terms()[0].atoms[0]->name;
}

bool Expr::same(const Expr& other) const {
  return constant_ == other.constant_ && same_terms(*this, other);
}

void Expr::collect_symbols(std::set<std::string>& names) const {
  for (const Term& term : terms()) {
    for (const AtomPtr& atom : term.atoms) {
      if (atom->kind == Atom::Kind::kSymbol) names.insert(atom->name);
      atom->left.collect_symbols(names);
      atom->right.collect_symbols(names);
    }
  }
}

int64_t Expr::evaluate(const Bindings& values) const {
  int64_t total = constant_;
  for (const Term& term : terms()) {
    int64_t product = term.coefficient;
    for (const AtomPtr& atom : term.atoms) {
      product = checked_multiply(product, evaluate_atom(*atom, values));
    }
    total = checked_add(total, product);
  }
  return total;
}

Expr map_atoms(const Expr& value, const std::function<std::optional<Expr>(const Atom&)>& replace) {
  std::vector<Term> kept;
  std::optional<Expr> changed;
  for (const Term& term : value.terms()) {
    Term rest{term.coefficient, {}};
    std::optional<Expr> product;
    for (const AtomPtr& atom : term.atoms) {
      if (const auto factor = replace(*atom)) {
        product = product ? *product * *factor : *factor;
      } else {
        rest.atoms.push_back(atom);
      }
    }
    if (product) {
      changed = changed.value_or(0) + *product * from_term(std::move(rest));
    } else {
      kept.push_back(std::move(rest));
    }
  }
  return changed ? *changed + Expr::sum(std::move(kept), value.offset()) : value;
}

Expr Expr::substitute(const Substitution& values) const {
  if (!terms_ || values.empty()) return *this;
  return map_atoms(*this, [&values](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != Atom::Kind::kSymbol) {
      return apply(atom.kind, atom.left.substitute(values), atom.right.substitute(values));
    }
    const auto found = values.find(atom.name);
    return found == values.end() ? std::nullopt : std::optional(found->second);
  });
}

Expr operator+(const Expr& left, const Expr& right) {
  const int64_t offset = checked_add(left.constant_, right.constant_);
  if (!left.terms_ || !right.terms_) {
    Expr result = left.terms_ ? left : right;
    result.constant_ = offset;
    return result;
  }
  std::vector<Term> terms = left.terms_->list;
  terms.insert(terms.end(), right.terms().begin(), right.terms().end());
  return Expr::sum(std::move(terms), offset);
}

Expr operator-(const Expr& value) { return value * -1; }

Expr operator-(const Expr& left, const Expr& right) {
  if (!same_terms(left, right)) return left + -right;
  int64_t difference = 0;
  if (__builtin_sub_overflow(left.constant_, right.constant_, &difference)) overflow();
  return difference;
}

Expr operator*(const Expr& left, const Expr& right) {
  const int64_t offset = checked_multiply(left.constant_, right.constant_);
  if (!left.terms_ && !right.terms_) return offset;
  if (left.constant() == 1) return right;
  if (right.constant() == 1) return left;
  if (left.weight() * right.weight() > 4 * kMaxWeight) too_large();
  std::vector<Term> terms;
  const auto add_scaled = [&terms](const Expr& value, int64_t factor) {
    if (factor == 0) return;
    for (const Term& term : value.terms()) {
      terms.push_back({checked_multiply(term.coefficient, factor), term.atoms});
    }
  };
  add_scaled(left, right.constant_);
  add_scaled(right, left.constant_);
  for (const Term& a : left.terms()) {
    for (const Term& b : right.terms()) {
      Term& product = terms.emplace_back(Term{checked_multiply(a.coefficient, b.coefficient), {}});
      std::ranges::merge(
          a.atoms, b.atoms, std::back_inserter(product.atoms),
          [](const AtomPtr& x, const AtomPtr& y) { return std::is_lt(order(*x, *y)); });
    }
  }
  return Expr::sum(std::move(terms), offset);
}

std::optional<Expr> solve(const Expr& expression, std::string_view symbol, const Expr& value) {
  const auto is_unknown = [symbol](const AtomPtr& atom) {
    return atom->kind == Atom::Kind::kSymbol && atom->name == symbol;
  };
  Expr factor;
  Expr rest = expression.offset();
  for (Term term : expression.terms()) {
    const auto found = std::ranges::find_if(term.atoms, is_unknown);
    Expr& side = found == term.atoms.end() ? rest : factor;
    if (found != term.atoms.end()) term.atoms.erase(found);
    side = side + from_term(std::move(term));
  }
  std::set<std::string> others;
  factor.collect_symbols(others);
  rest.collect_symbols(others);
  if (factor.constant() == 0 || others.contains(std::string(symbol))) return std::nullopt;
  return floor_div(value - rest, factor);
}

}  // namespace preshape
