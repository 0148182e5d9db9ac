// Expressions and conditions in Python's syntax.
#include "shape_infer/support/text.h"
#include "shape_infer/sym/condition.h"
#include "shape_infer/sym/terms.h"

namespace preshape {
namespace {

std::string magnitude(int64_t value) {
  const auto bits = static_cast<uint64_t>(value);
  return std::to_string(value < 0 ? 0 - bits : bits);
}

std::string operand(const Expr& value) {
  const bool plain = value.as_symbol() || value.constant() >= 0;
  return plain ? value.str() : cat('(', value, ')');
}

std::string atom_text(const Atom& atom, bool alone) {
  if (atom.kind == Atom::Kind::kSymbol) return atom.name;
  if (atom.kind == Atom::Kind::kMin || atom.kind == Atom::Kind::kMax) {
    return cat(atom.kind == Atom::Kind::kMin ? "min(" : "max(", atom.left, ", ", atom.right, ')');
  }
  const std::string text =
      cat(operand(atom.left), atom.kind == Atom::Kind::kMod ? " % " : "//", operand(atom.right));
  return alone ? text : cat('(', text, ')');
}

}  // namespace

std::string Expr::str() const {
  if (constant()) return std::to_string(constant_);
  std::string text;
  for (const Term& term : terms()) {
    const bool negative = term.coefficient < 0;
    text += text.empty() ? (negative ? "-" : "") : (negative ? " - " : " + ");
    std::vector<std::string> factors;
    if (term.coefficient != 1 && term.coefficient != -1) {
      factors.push_back(magnitude(term.coefficient));
    }
    const bool alone = term.atoms.size() == 1 && term.coefficient == 1;
    for (const AtomPtr& atom : term.atoms) factors.push_back(atom_text(*atom, alone));
    text += join(factors, "*");
  }
  if (constant_ != 0) text += cat(constant_ < 0 ? " - " : " + ", magnitude(constant_));
  return text;
}

std::string Condition::str() const {
  switch (kind) {
    case Kind::kEqual:
      return cat(left, " == ", right);
    case Kind::kNotEqual:
      return cat(left, " != ", right);
    case Kind::kLess:
      return left.constant() ? cat(right, " > ", left) : cat(left, " < ", right);
    case Kind::kLessEqual:
      return left.constant() ? cat(right, " >= ", left) : cat(left, " <= ", right);
    default:
      break;
  }
  if (parts.empty()) return kind == Kind::kAll ? "True" : "False";
  std::vector<std::string> texts;
  texts.reserve(parts.size());
  for (const Condition& part : parts) {
    texts.push_back(part.parts.empty() ? part.str() : cat('(', part, ')'));
  }
  return join(texts, kind == Kind::kAll ? " and " : " or ");
}

}  // namespace preshape
