#pragma once

#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

namespace preshape {

/// The best way to cover a list with `stages` stages, each with weights and none heavier than
/// `limit`. The list has the start, the possible cuts and the end, each with the total `cost` and
/// `weights` of all that runs before it. Returns the score, which is infinite if there is no way,
/// and the index at which each stage but the first begins.
/// `extend(score, cost, last)` scores one more stage, which ends at the candidate `last`.
template <typename Candidate, typename Extend>
std::pair<double, std::vector<size_t>> cover(const std::vector<Candidate>& list, size_t stages,
                                             double limit, const Extend& extend) {
  std::vector<double> scores(list.size(), INFINITY);
  scores[0] = 0;
  std::vector<std::vector<size_t>> begins(stages, std::vector<size_t>(list.size()));
  for (size_t stage = 0; stage < stages; ++stage) {
    for (size_t last = list.size(); last-- > 0;) {
      scores[last] = INFINITY;
      for (size_t first = last; first-- > 0;) {
        const double cost = list[last].cost - list[first].cost;
        if (cost > limit) break;
        if (list[last].weights == list[first].weights) continue;
        const double score = extend(scores[first], cost, list[last]);
        if (score < scores[last]) {
          scores[last] = score;
          begins[stage][last] = first;
        }
      }
    }
  }
  std::vector<size_t> cuts(stages - 1);
  for (size_t stage = stages - 1, last = list.size() - 1; stage > 0; --stage) {
    cuts[stage - 1] = last = begins[stage][last];
  }
  return {scores.back(), cuts};
}

}  // namespace preshape
