#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace preshape {

class Expr;
struct Term;
using Bindings = std::map<std::string, int64_t, std::less<>>;
using Substitution = std::map<std::string, Expr, std::less<>>;

/// An immutable symbolic integer: a sorted polynomial over symbols, floor divisions, remainders,
/// minima and maxima. Division and remainder round as Python's do. Overflow and division by zero
/// throw Error. Copies are cheap and may be shared between threads.
class Expr {
 public:
  Expr(int64_t value = 0) : constant_(value) {}
  static Expr symbol(std::string_view name);

  /// Reads what str() writes, Python's infix syntax, and SymPy's `str` and `srepr` text with
  /// PyTorch's functions. Throws Error on anything else.
  static Expr parse(std::string_view text);

  std::optional<int64_t> constant() const {
    return terms_ ? std::nullopt : std::optional(constant_);
  }
  /// The name, if this is a lone symbol.
  std::optional<std::string_view> as_symbol() const;
  /// Whether the two have one canonical form. False does not mean that their values differ.
  bool same(const Expr& other) const;
  void collect_symbols(std::set<std::string>& names) const;

  /// Throws Error if a symbol has no value.
  int64_t evaluate(const Bindings& values) const;
  /// Replaces all the listed symbols at once.
  Expr substitute(const Substitution& values) const;
  /// Python syntax, such as "4*((seq + 3)//4)".
  std::string str() const;

  friend Expr operator+(const Expr& left, const Expr& right);
  friend Expr operator-(const Expr& left, const Expr& right);
  friend Expr operator*(const Expr& left, const Expr& right);
  friend Expr operator-(const Expr& value);

  /// The canonical form, for the algebra's own use (terms.h): the sum of terms() and offset().
  std::span<const Term> terms() const;
  int64_t offset() const { return constant_; }
  /// The number of nodes and the depth of nesting, which are both limited.
  size_t weight() const;
  size_t depth() const;
  /// Sorts and merges `terms`.
  static Expr sum(std::vector<Term> terms, int64_t offset);

 private:
  struct Terms;
  int64_t constant_;
  std::shared_ptr<const Terms> terms_;
};

Expr floor_div(const Expr& left, const Expr& right);
Expr mod(const Expr& left, const Expr& right);
Expr min(const Expr& left, const Expr& right);
Expr max(const Expr& left, const Expr& right);

/// What `symbol` must be for `expression` to equal `value`, if there is a solution at all. Absent
/// unless `expression` is linear in `symbol`.
std::optional<Expr> solve(const Expr& expression, std::string_view symbol, const Expr& value);

/// Whether Expr::parse reads `name` as a symbol.
bool is_symbol_name(std::string_view name);

}  // namespace preshape
