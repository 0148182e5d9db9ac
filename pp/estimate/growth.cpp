#include "pp/estimate/growth.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace preshape::estimate {
namespace {

/// The bytes that are allocated at one moment of a step, at each of the measured lengths.
using Level = std::array<double, 3>;

Level operator+(const Level& a, const Level& b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }

/// The moments in a segment that can be its peak, and its end. They count from its start.
struct Profile {
  std::vector<Level> peaks;
  Level end{};
};

class GrowthFit {
 public:
  /// `batches` has the index of the batch for each of two or three lengths.
  explicit GrowthFit(const std::map<int64_t, size_t>& batches) {
    for (const auto& [length, batch] : batches) {
      lengths_.push_back(static_cast<double>(length));
      batches_.push_back(batch);
    }
    samples_ = lengths_;
    for (int64_t length = 1; length < kLongestLength; length += 1 + (length / 8)) {
      samples_.push_back(static_cast<double>(length));
    }
  }

  Growth run(const Measurements& measured, size_t index) {
    const Rank& rank = measured.ranks[index];
    const int64_t fixed = rank.weight_bytes + rank.other_bytes + rank.optimizer.state;
    Level level = at_each([&](size_t batch) { return fixed + rank.input_bytes.at(batch); });
    std::vector<Level> peaks;
    for (size_t action = 0; action < rank.actions.size(); ++action) {
      for (const Stage& stage : measured.stages) {
        if (stage.rank != index) continue;
        for (const Patterns& patterns : aligned(stage, action)) {
          const Profile& profile = profile_of(patterns);
          for (const Level& peak : profile.peaks) peaks.push_back(level + peak);
          level = level + profile.end;
        }
      }
    }
    peaks.push_back(level + at_each([&](size_t) { return rank.optimizer.temporaries; }));
    Growth growth;
    for (const Level& peak : highest(peaks)) growth.pieces.push_back(through(peak));
    return growth;
  }

 private:
  using Pattern = const std::vector<int64_t>*;
  /// For each length, the allocations of the same work.
  using Patterns = std::array<std::vector<Pattern>, 3>;

  template <typename Bytes>
  Level at_each(const Bytes& bytes_in_batch) const {
    Level level{};
    for (size_t i = 0; i < batches_.size(); ++i) {
      level[i] = static_cast<double>(bytes_in_batch(batches_[i]));
    }
    return level;
  }

  /// An item for each segment, or a single one if the lengths differ in their segments.
  std::vector<Patterns> aligned(const Stage& stage, size_t action) const {
    const auto count = [&](size_t batch) { return stage.batches[batch].segments[action].size(); };
    const bool match = std::ranges::all_of(
        batches_, [&](size_t batch) { return count(batch) == count(batches_[0]); });
    std::vector<Patterns> all(match ? count(batches_[0]) : 1);
    for (size_t i = 0; i < batches_.size(); ++i) {
      for (size_t n = 0; const Segment& segment : stage.batches[batches_[i]].segments[action]) {
        all[match ? n++ : 0][i].push_back(&stage.patterns.at(segment.pattern));
      }
    }
    return all;
  }

  const Profile& profile_of(const Patterns& patterns) {
    const auto [found, is_new] = profiles_.try_emplace(patterns);
    Profile& profile = found->second;
    if (!is_new) return profile;
    std::array<std::vector<double>, 3> levels;
    Level top{};
    bool match = true;
    for (size_t i = 0; i < batches_.size(); ++i) {
      for (const Pattern pattern : patterns[i]) {
        for (const int64_t bytes : *pattern) {
          levels[i].push_back(profile.end[i] += static_cast<double>(bytes));
          top[i] = std::max(top[i], profile.end[i]);
        }
      }
      match = match && levels[i].size() == levels[0].size();
    }
    // Allocations that differ in number cannot be paired, so only their peaks are.
    std::vector<Level> moments(match ? levels[0].size() : 1, top);
    for (size_t i = 0; match && i < batches_.size(); ++i) {
      for (size_t n = 0; n < moments.size(); ++n) moments[n][i] = levels[i][n];
    }
    profile.peaks = highest(moments);
    return profile;
  }

  /// Memory never grows more slowly as the length grows, nor shrinks. Where rounding or expert
  /// routing makes it seem to, the line through the two longest lengths is used.
  Polynomial through(const Level& level) const {
    const auto slope = [&](size_t i) {
      return (level[i] - level[i - 1]) / (lengths_[i] - lengths_[i - 1]);
    };
    const size_t last = lengths_.size() - 1;
    Polynomial found;
    if (last == 2) {
      found.quadratic = std::max(0.0, (slope(2) - slope(1)) / (lengths_[2] - lengths_[0]));
    }
    found.linear = slope(last) - (found.quadratic * (lengths_[last] + lengths_[last - 1]));
    if (found.quadratic == 0) found.linear = std::max(0.0, found.linear);
    found.constant = level[last] - found.at(lengths_[last]);
    return found;
  }

  /// Those that are the highest at some length.
  std::vector<Level> highest(const std::vector<Level>& levels) const {
    if (levels.empty()) return {};
    std::vector<Polynomial> fitted;
    fitted.reserve(levels.size());
    for (const Level& level : levels) fitted.push_back(through(level));
    std::set<Level> kept;
    for (const double length : samples_) {
      const auto best =
          std::ranges::max_element(fitted, {}, [&](const Polynomial& p) { return p.at(length); });
      kept.insert(levels[best - fitted.begin()]);
    }
    return {kept.begin(), kept.end()};
  }

  std::vector<double> lengths_;
  std::vector<size_t> batches_;
  /// The lengths at which polynomials are compared.
  std::vector<double> samples_;
  std::map<Patterns, Profile> profiles_;
};

}  // namespace

const Polynomial& Growth::piece_at(int64_t length) const {
  return *std::ranges::max_element(
      pieces, {}, [&](const Polynomial& piece) { return piece.at(static_cast<double>(length)); });
}

int64_t Growth::longest_within(double bytes) const {
  int64_t fits = 0;
  for (int64_t too_long = kLongestLength + 1; fits + 1 < too_long;) {
    const int64_t length = (fits + too_long) / 2;
    (at(length) <= bytes ? fits : too_long) = length;
  }
  return fits;
}

std::vector<int64_t> lengths_to_measure(const std::vector<int64_t>& lengths) {
  if (lengths.size() <= 3) return lengths;
  const int64_t middle = (lengths.front() + lengths.back()) / 2;
  const auto nearest = std::ranges::min_element(lengths.begin() + 1, lengths.end() - 1, {},
                                                [&](int64_t n) { return std::abs(n - middle); });
  return {lengths.front(), *nearest, lengths.back()};
}

std::optional<Growth> growth_of(const Measurements& measured, size_t rank) {
  std::map<int64_t, size_t> known;
  for (size_t batch = 0; batch < measured.lengths.size(); ++batch) {
    if (measured.lengths[batch]) known.emplace(*measured.lengths[batch], batch);
  }
  if (known.size() < 2) return std::nullopt;
  std::vector<int64_t> lengths;
  lengths.reserve(known.size());
  for (const auto& [length, batch] : known) lengths.push_back(length);
  std::map<int64_t, size_t> chosen;
  for (const int64_t length : lengths_to_measure(lengths)) chosen.emplace(length, known[length]);
  return GrowthFit(chosen).run(measured, rank);
}

}  // namespace preshape::estimate
