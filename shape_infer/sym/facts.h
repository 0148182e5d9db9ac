#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shape_infer/sym/condition.h"
#include "shape_infer/sym/range.h"

namespace preshape {

enum class Truth { kFalse, kTrue, kUnknown };

/// What is known about the symbols: their ranges, their traced values, and assumed conditions.
class Facts {
 public:
  /// `hint` is the value at trace time. A data-dependent symbol has none.
  void declare(const std::string& name, Range range, std::optional<int64_t> hint);

  /// Sound but not complete: kUnknown is always a valid answer.
  Truth decide(const Condition& condition) const;
  Range range(const Expr& value) const;
  /// Drops minima, maxima, divisions and remainders that the facts settle.
  Expr simplify(const Expr& value) const;
  /// The value at trace time; absent if a symbol has no hint.
  std::optional<int64_t> hint(const Expr& value) const;
  std::optional<bool> hint(const Condition& condition) const;
  /// The hint that `symbol` was declared with, whatever has been assumed about it since.
  std::optional<int64_t> traced(std::string_view symbol) const;

  /// Takes `condition` as true from now on. Unless it follows from the facts, it joins assumed().
  void assume(const Condition& condition);
  const std::vector<Condition>& assumed() const { return assumed_; }
  /// The declared symbols, with their ranges as narrowed by assume().
  const std::map<std::string, Range, std::less<>>& ranges() const { return ranges_; }

 private:
  Truth compare(const Condition& comparison) const;
  bool proves_nonnegative(const Expr& value, int effort) const;
  bool proves_multiple(const Expr& value, const Expr& divisor) const;
  Expr settle(const Expr& value) const;
  void learn(const Condition& condition);
  void learn_equal(const Expr& difference);

  std::map<std::string, Range, std::less<>> ranges_;
  Bindings hints_;
  std::vector<Condition> assumed_;
  /// What assumed_ says, in the forms that proofs use.
  Substitution solved_;
  Substitution multiples_;
  std::vector<Expr> zero_;
  std::vector<Expr> nonzero_;
  std::vector<Expr> nonnegative_;
};

}  // namespace preshape
