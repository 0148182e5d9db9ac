#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shape_infer/sym/expr.h"

/// The inside of Expr, shared by the files of the algebra.
namespace preshape {

/// A factor that the polynomial does not look into.
struct Atom {
  enum class Kind { kSymbol, kFloorDiv, kMod, kMin, kMax };
  Kind kind = Kind::kSymbol;
  std::string name;
  Expr left;
  Expr right;
};
using AtomPtr = std::shared_ptr<const Atom>;

/// A coefficient other than 0 times sorted atoms. Terms are sorted by falling degree.
struct Term {
  int64_t coefficient = 1;
  std::vector<AtomPtr> atoms;
};

std::strong_ordering order(const Atom& left, const Atom& right);
std::strong_ordering order(const Expr& left, const Expr& right);
/// Whether the two differ by a constant.
bool same_terms(const Expr& left, const Expr& right);

Expr from_atom(AtomPtr atom);
Expr from_term(Term term);
/// The term's atom if it has just one, else null.
inline const Atom* lone_atom(const Term& term) {
  return term.atoms.size() == 1 ? term.atoms[0].get() : nullptr;
}

/// floor_div, mod, min or max.
Expr apply(Atom::Kind kind, const Expr& left, const Expr& right);
/// `value` with each outermost atom replaced by the result of `replace`, where it gives one.
Expr map_atoms(const Expr& value, const std::function<std::optional<Expr>(const Atom&)>& replace);

int64_t checked_add(int64_t left, int64_t right);
int64_t checked_multiply(int64_t left, int64_t right);
int64_t checked_floor_div(int64_t left, int64_t right);
int64_t checked_mod(int64_t left, int64_t right);

}  // namespace preshape
