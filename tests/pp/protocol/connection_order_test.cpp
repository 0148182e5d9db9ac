#include "pp/protocol/link/connection_order.h"

#include <gtest/gtest.h>

#include <set>

namespace preshape {
namespace {

using Ranks = std::vector<int64_t>;
using Links = std::set<std::pair<int64_t, int64_t>>;

struct Outcome {
  bool finished = true;
  int steps = 0;
  Links connected;
};

/// Simulates blocking rendezvous: a transfer ends only when its peer is at the matching one.
Outcome simulate(const std::vector<std::vector<Transfer>>& orders) {
  Outcome outcome;
  std::vector<size_t> next(orders.size());
  const auto waiting = [&](size_t rank) { return next[rank] < orders[rank].size(); };
  for (;; ++outcome.steps) {
    Links matched;
    for (size_t rank = 0; rank < orders.size(); ++rank) {
      if (!waiting(rank) || !orders[rank][next[rank]].send) continue;
      const int64_t peer = orders[rank][next[rank]].peer;
      if (waiting(peer) &&
          orders[peer][next[peer]] == Transfer{static_cast<int64_t>(rank), false}) {
        matched.emplace(rank, peer);
      }
    }
    if (matched.empty()) break;
    for (const auto& [from, to] : matched) {
      ++next[from];
      ++next[to];
    }
    outcome.connected.merge(matched);
  }
  for (size_t rank = 0; rank < orders.size(); ++rank) outcome.finished &= !waiting(rank);
  return outcome;
}

Ranks layout(int64_t ranks, int64_t passes, bool v_shaped) {
  Ranks stages;
  for (int64_t i = 0; i < ranks * passes; ++i) {
    const bool returning = v_shaped && i / ranks % 2 == 1;
    stages.push_back(returning ? ranks - 1 - i % ranks : i % ranks);
  }
  return stages;
}

TEST(ConnectionOrder, ConnectsEveryLinkWithoutDeadlockInAFewSteps) {
  for (int64_t ranks = 2; ranks <= 64; ++ranks) {
    for (const Ranks& stages : {layout(ranks, 1, false), layout(ranks, 3, false),
                                layout(ranks, 2, true), layout(ranks, 4, true)}) {
      std::vector<std::vector<Transfer>> orders(ranks);
      for (int64_t rank = 0; rank < ranks; ++rank) orders[rank] = connection_order(stages, rank);
      Links needed;
      for (size_t i = 1; i < stages.size(); ++i) {
        if (stages[i - 1] == stages[i]) continue;
        needed.insert({{stages[i - 1], stages[i]}, {stages[i], stages[i - 1]}});
      }
      const Outcome outcome = simulate(orders);
      ASSERT_TRUE(outcome.finished) << ranks << " ranks";
      EXPECT_EQ(outcome.connected, needed);
      EXPECT_LE(outcome.steps, 6);
    }
  }
}

TEST(ConnectionOrder, TheSimulationSeesADeadlock) {
  EXPECT_FALSE(simulate({{{1, true}, {1, false}}, {{0, true}, {0, false}}}).finished);
}

}  // namespace
}  // namespace preshape
