#pragma once

#include "pp/estimate/measurements.h"

namespace preshape::estimate {

/// Bytes as a function of the length.
struct Polynomial {
  double constant = 0;
  double linear = 0;
  double quadratic = 0;

  double at(double length) const { return constant + (length * (linear + (length * quadratic))); }
};

/// A rank's peak memory as a function of the length. The memory at any one moment of a step is a
/// polynomial, but which moment has the peak depends on the length.
struct Growth {
  /// The peak is the largest of these.
  std::vector<Polynomial> pieces;

  const Polynomial& piece_at(int64_t length) const;
  double at(int64_t length) const { return piece_at(length).at(static_cast<double>(length)); }
  /// It is 0 if no length fits, and at most kLongestLength.
  int64_t longest_within(double bytes) const;
};

constexpr int64_t kLongestLength = 100'000'000;

/// The shortest, the longest and one in the middle, which determine a polynomial. `lengths` rise.
std::vector<int64_t> lengths_to_measure(const std::vector<int64_t>& lengths);

/// Returns `nullopt` if fewer than two lengths were measured. Two give straight lines.
std::optional<Growth> growth_of(const Measurements& measured, size_t rank);

}  // namespace preshape::estimate
