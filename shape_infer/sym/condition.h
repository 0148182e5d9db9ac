#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "shape_infer/sym/expr.h"

namespace preshape {

/// A statement about symbols: a comparison, or all or any of several conditions.
struct Condition {
  enum class Kind { kEqual, kNotEqual, kLess, kLessEqual, kAll, kAny };

  Kind kind = Kind::kAll;
  Expr left;
  Expr right;
  std::vector<Condition> parts;

  /// Reads the same syntaxes as Expr::parse.
  static Condition parse(std::string_view text);

  bool evaluate(const Bindings& values) const;
  Condition substitute(const Substitution& values) const;
  void collect_symbols(std::set<std::string>& names) const;
  /// Python syntax, such as "seq % 4 == 0".
  std::string str() const;
};

Condition eq(Expr left, Expr right);
Condition ne(Expr left, Expr right);
Condition lt(Expr left, Expr right);
Condition le(Expr left, Expr right);
Condition all_of(std::vector<Condition> parts);
Condition any_of(std::vector<Condition> parts);
Condition negate(const Condition& condition);

}  // namespace preshape
