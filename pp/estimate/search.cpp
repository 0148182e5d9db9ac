#include "pp/estimate/search.h"

#include <algorithm>
#include <numeric>

#include "shape_infer/cut/cover.h"

namespace preshape::estimate {
namespace {

/// The number of actions that a search may simulate, which takes a few seconds.
constexpr double kActionBudget = 3e7;
/// Times that differ by less are equal, and the cut that is nearer to the current one is kept.
constexpr double kLeastGain = 1e-6;
/// A smaller gain is within the error of the simulation itself.
constexpr double kLeastSpeedup = 1.03;

struct Score {
  /// The bytes by which the ranks exceed the memory, added up.
  double excess = 0;
  double seconds = 0;

  bool beats(const Score& other) const {
    return excess != other.excess ? excess < other.excess
                                  : seconds < other.seconds * (1 - kLeastGain);
  }
};

class Search {
 public:
  Search(const Measurements& measured, const Simulation& simulation, std::optional<double> memory)
      : measured_(&measured),
        simulation_(&simulation),
        memory_(memory),
        best_(current_cut(measured)) {
    for (size_t batch = 0; batch < measured.lengths.size(); ++batch) {
      batches_.emplace_back(measured, batch);
    }
    double actions = 0;
    for (const Rank& rank : measured.ranks) actions += static_cast<double>(rank.actions.size());
    trials_left_ = kActionBudget / actions / static_cast<double>(memory ? batches_.size() : 1);
    for (size_t index = 0; const Stage& stage : measured.stages) {
      int64_t outside = stage.weights.bytes;
      for (const Weights& block : stage.blocks) outside -= block.bytes;
      const bool is_end = index == 0 || index + 1 == measured.stages.size();
      fewest_.push_back(stage.blocks.empty() || (is_end && outside > 0) ? 0 : 1);
      ++index;
    }
    blocks_ = std::reduce(best_.begin(), best_.end());
    current_ = best_score_ = score(best_);
  }

  std::optional<BetterCut> run() {
    if (count_cuts() <= trials_left_) {
      Cut cut = fewest_;
      try_all(cut, 0, blocks_ - std::reduce(cut.begin(), cut.end()));
    } else {
      if (const std::optional<Cut> cut = balanced()) consider(*cut);
      while (trials_left_ > 0 && move_a_block()) {
      }
    }
    const double speedup = current_.seconds / best_score_.seconds;
    if (best_score_.excess > 0 || (current_.excess == 0 && !gains_beyond_noise())) return {};
    return BetterCut{best_, batches_[0].under(best_), speedup, peaks(best_)};
  }

 private:
  /// Both cuts are played with the times of the same run, so a slow run hides no gain.
  bool gains_beyond_noise() const {
    const size_t runs = most_runs(*measured_);
    size_t exceptions = 0;
    for (size_t run = 0; run < runs; ++run) {
      const BlockCosts costs(*measured_, 0, run);
      const auto seconds = [&](const Cut& cut) {
        return simulation_->play(costs.under(cut)).seconds();
      };
      if (seconds(current_cut(*measured_)) <= kLeastSpeedup * seconds(best_)) ++exceptions;
    }
    return exceptions <= (runs > 3 ? 1 : 0);
  }

  std::vector<double> peaks(const Cut& cut) const {
    std::vector<double> highest;
    for (const BlockCosts& batch : batches_) {
      const Costs costs = batch.under(cut);
      highest.resize(costs.size());
      for (size_t r = 0; r < costs.size(); ++r) highest[r] = std::max(highest[r], costs[r].peak());
    }
    return highest;
  }

  Score score(const Cut& cut) const {
    Score found{.seconds = simulation_->play(batches_[0].under(cut)).seconds()};
    for (const double peak : memory_ ? peaks(cut) : std::vector<double>()) {
      found.excess += std::max(0.0, peak - *memory_);
    }
    return found;
  }

  /// Returns whether the cut is the best so far.
  bool consider(const Cut& cut) {
    --trials_left_;
    const Score found = score(cut);
    if (!found.beats(best_score_)) return false;
    best_ = cut;
    best_score_ = found;
    return true;
  }

  double count_cuts() const {
    const auto spare = static_cast<double>(blocks_ - std::reduce(fewest_.begin(), fewest_.end()));
    double count = 1;
    for (size_t n = 1; n < fewest_.size(); ++n) count *= 1 + (spare / static_cast<double>(n));
    return count;
  }

  /// Shares `spare` more blocks out among the stages from `stage` on, in every way.
  void try_all(Cut& cut, size_t stage, int64_t spare) {
    const bool is_last = stage + 1 == cut.size();
    for (int64_t more = is_last ? spare : 0; more <= spare; ++more) {
      cut[stage] = fewest_[stage] + more;
      if (is_last) {
        consider(cut);
      } else {
        try_all(cut, stage + 1, spare - more);
      }
    }
  }

  /// The cut whose slowest stage is the fastest, and then the most even.
  std::optional<Cut> balanced() const {
    struct Place {
      double cost = 0;
      int64_t weights = 0;
      int64_t blocks = 0;
    };
    std::vector<Place> places(1);
    const auto add = [&](double seconds, bool has_weights, int64_t blocks) {
      const Place last = places.back();
      places.push_back(
          {last.cost + seconds, last.weights + (has_weights ? 1 : 0), last.blocks + blocks});
    };
    add(batches_[0].fixed_seconds(0), fewest_.front() == 0, 0);
    for (int64_t block = 0; block < blocks_; ++block)
      add(batches_[0].block_seconds(block), true, 1);
    add(batches_[0].fixed_seconds(fewest_.size() - 1), fewest_.back() == 0, 0);
    const double slowest =
        cover(places, fewest_.size(), INFINITY, [](double score, double cost, const Place&) {
          return std::max(score, cost);
        }).first;
    if (std::isinf(slowest)) return {};
    const auto squares = [](double score, double cost, const Place&) {
      return score + cost * cost;
    };
    Cut cut;
    int64_t before = 0;
    for (const size_t begin : cover(places, fewest_.size(), slowest, squares).second) {
      cut.push_back(places[begin].blocks - std::exchange(before, places[begin].blocks));
    }
    cut.push_back(blocks_ - before);
    return cut;
  }

  /// Gives one stage a block less and another a block more, wherever that helps. Returns whether
  /// it did anywhere.
  bool move_a_block() {
    bool has_helped = false;
    for (size_t distance = 1; distance < best_.size(); ++distance) {
      for (size_t from = 0; from < best_.size() && trials_left_ > 0; ++from) {
        Cut cut = best_;
        ++cut[(from + distance) % cut.size()];
        if (--cut[from] >= fewest_[from] && consider(cut)) has_helped = true;
      }
    }
    return has_helped;
  }

  const Measurements* measured_;
  const Simulation* simulation_;
  std::optional<double> memory_;
  std::vector<BlockCosts> batches_;
  /// For each stage, the blocks that it must keep.
  Cut fewest_;
  int64_t blocks_ = 0;
  double trials_left_ = 0;
  Cut best_;
  Score best_score_;
  Score current_;
};

}  // namespace

std::optional<BetterCut> better_cut(const Measurements& measured, const Simulation& simulation,
                                    std::optional<double> memory) {
  return Search(measured, simulation, memory).run();
}

}  // namespace preshape::estimate
