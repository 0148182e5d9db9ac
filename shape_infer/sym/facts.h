#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shape_infer/sym/condition.h"

namespace preshape {

enum class Truth { kFalse, kTrue, kUnknown };

/// Inclusive bounds; an absent one is infinite.
struct Range {
  std::optional<int64_t> min;
  std::optional<int64_t> max;
};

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

  /// Takes `condition` as true from now on. Unless it follows from the facts, it joins assumed().
  void assume(const Condition& condition);
  const std::vector<Condition>& assumed() const { return assumed_; }

 private:
  std::map<std::string, Range, std::less<>> ranges_;
  Bindings hints_;
  std::vector<Condition> assumed_;
};

}  // namespace preshape
