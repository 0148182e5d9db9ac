#include "pp/protocol/link/connection_order.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace preshape {

std::vector<int64_t> one_stage_each(int64_t ranks) {
  std::vector<int64_t> layout(ranks);
  std::iota(layout.begin(), layout.end(), 0);
  return layout;
}

// Links are dealt into rounds in which no rank appears twice. All ranks follow one order of rounds,
// so the earliest unfinished link always has both of its ends waiting on it.
std::vector<Transfer> connection_order(const std::vector<int64_t>& stage_ranks, int64_t rank) {
  std::set<std::pair<int64_t, int64_t>> links;
  for (size_t i = 1; i < stage_ranks.size(); ++i) {
    if (stage_ranks[i - 1] != stage_ranks[i]) {
      links.insert(std::minmax(stage_ranks[i - 1], stage_ranks[i]));
    }
  }
  std::vector<Transfer> order;
  while (!links.empty()) {
    std::set<int64_t> busy;
    for (auto link = links.begin(); link != links.end();) {
      const auto [low, high] = *link;
      if (busy.contains(low) || busy.contains(high)) {
        ++link;
        continue;
      }
      busy.insert({low, high});
      link = links.erase(link);
      if (rank == low || rank == high) {
        const int64_t peer = rank == low ? high : low;
        order.push_back({peer, rank == low});
        order.push_back({peer, rank != low});
      }
    }
  }
  return order;
}

}  // namespace preshape
