#include "shape_infer/sym/interval.h"

#include <algorithm>

#include "shape_infer/sym/terms.h"

namespace preshape {
namespace {

using Ranges = std::map<std::string, Range, std::less<>>;
using Wide = __int128;
constexpr Wide kInfinity = Wide{INT64_MIN} * INT64_MIN;

/// Each bound fits 64 bits or is infinite, so that no sum or product of two overflows.
struct Bounds {
  Wide low = -kInfinity;
  Wide high = kInfinity;
};

bool infinite(Wide value) { return value == kInfinity || value == -kInfinity; }

Bounds widen(Wide low, Wide high) {
  return {low < INT64_MIN ? -kInfinity : std::min<Wide>(low, INT64_MAX),
          high > INT64_MAX ? kInfinity : std::max<Wide>(high, INT64_MIN)};
}

Wide times(Wide a, Wide b) {
  if (a == 0 || b == 0) return 0;
  if (infinite(a) || infinite(b)) return (a < 0) == (b < 0) ? kInfinity : -kInfinity;
  return a * b;
}

Bounds multiply(Bounds a, Bounds b) {
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return widen(low, high);
}

/// Rounds down; `b` is positive.
Wide divide(Wide a, Wide b) { return infinite(a) ? a : a / b - (a % b < 0 ? 1 : 0); }

Bounds bound(const Expr& value, const Ranges& ranges);

Bounds bound(const Atom& atom, const Ranges& ranges) {
  if (atom.kind == Atom::Kind::kSymbol) {
    const auto found = ranges.find(atom.name);
    if (found == ranges.end()) return {};
    const Range& range = found->second;
    return {range.min ? *range.min : -kInfinity, range.max ? *range.max : kInfinity};
  }
  const Bounds a = bound(atom.left, ranges);
  const Bounds b = bound(atom.right, ranges);
  if (atom.kind == Atom::Kind::kMin) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (atom.kind == Atom::Kind::kMax) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  // Division by zero has no value, so a divisor that is not negative is at least 1.
  if (b.low < 0 || b.high < 1) return {};
  if (atom.kind == Atom::Kind::kMod) {
    return widen(0, std::min(b.high - 1, a.low >= 0 ? a.high : kInfinity));
  }
  const Wide least = std::max<Wide>(b.low, 1);
  return {divide(a.low, a.low < 0 ? least : b.high), divide(a.high, a.high < 0 ? b.high : least)};
}

Bounds bound(const Expr& value, const Ranges& ranges) {
  Bounds total{value.offset(), value.offset()};
  for (const Term& term : value.terms()) {
    Bounds product{term.coefficient, term.coefficient};
    for (const AtomPtr& atom : term.atoms) product = multiply(product, bound(*atom, ranges));
    total = widen(infinite(total.low) ? total.low : total.low + product.low,
                  infinite(total.high) ? total.high : total.high + product.high);
  }
  return total;
}

}  // namespace

Range interval(const Expr& value, const Ranges& ranges) {
  const Bounds bounds = bound(value, ranges);
  Range range;
  if (!infinite(bounds.low)) range.min = static_cast<int64_t>(bounds.low);
  if (!infinite(bounds.high)) range.max = static_cast<int64_t>(bounds.high);
  return range;
}

}  // namespace preshape
