#pragma once

#include <algorithm>

#include "pp/estimate/block_costs.h"

namespace preshape::estimate {

using Kind = Action::Kind;

/// Makes up the measurements of a pipeline of identical blocks, from each rank's order of passes.
/// Every receive is posted just before it is needed, unless `posts_early`, and no send is awaited.
struct MadeUp {
  struct Pass {
    Kind kind;
    int64_t stage;
    int64_t microbatch;
  };

  std::vector<std::vector<Pass>> orders;
  Cut blocks;
  /// A block's forward takes 1 s, and its backward 2 s. The head takes `head` times as long.
  double head = 0;
  int64_t boundary_bytes = 1000;
  bool posts_early = true;
  std::vector<int64_t> lengths = {10};

  static constexpr int64_t kWeights = 1000;
  /// What a block's forward keeps, and what it needs beyond that for a moment.
  static int64_t kept(int64_t length) { return 100 * length; }
  static int64_t temporary(int64_t length) { return length * length; }

  Measurements measurements() const {
    Measurements measured{.lengths = {lengths.begin(), lengths.end()}};
    measured.stages.resize(blocks.size());
    measured.transfers.assign(
        blocks.size(), std::vector(orders[0].size(), TransferSize{boundary_bytes, boundary_bytes}));
    for (size_t rank = 0; rank < orders.size(); ++rank) {
      for (const Pass& pass : orders[rank]) measured.stages[pass.stage].rank = rank;
    }
    for (const std::vector<Pass>& order : orders) {
      measured.ranks.push_back({.actions = actions(order, measured),
                                .input_bytes = std::vector<int64_t>(lengths.size())});
    }
    for (int64_t index = 0; index < std::ssize(blocks); ++index) fill(index, measured);
    return measured;
  }

 private:
  std::vector<Action> actions(const std::vector<Pass>& order, const Measurements& measured) const {
    std::vector<Action> early;
    std::vector<Action> rest;
    const auto transfer = [&](const Pass& pass, bool sends) -> std::vector<Transfer> {
      const bool backward = pass.kind != Kind::kForward;
      const int64_t boundary = pass.stage - (sends == backward ? 1 : 0);
      if (pass.kind == Kind::kBackwardWeight || boundary < 0 ||
          boundary + 1 == std::ssize(blocks) ||
          measured.stages[boundary].rank == measured.stages[boundary + 1].rank) {
        return {};
      }
      return {{boundary, backward, pass.microbatch, sends}};
    };
    for (const Pass& pass : order) {
      std::vector<Action>& list = posts_early ? early : rest;
      list.push_back({.kind = Kind::kPost, .transfers = transfer(pass, false)});
      rest.push_back({.kind = Kind::kWait, .post = std::ssize(list) - 1});
      rest.push_back({pass.kind, pass.stage, pass.microbatch});
      rest.push_back({.kind = Kind::kPost, .transfers = transfer(pass, true)});
    }
    early.insert(early.end(), rest.begin(), rest.end());
    return early;
  }

  void fill(int64_t index, Measurements& measured) const {
    Stage& stage = measured.stages[index];
    Rank& rank = measured.ranks[stage.rank];
    const bool has_head = head > 0 && index + 1 == std::ssize(blocks);
    stage.blocks.assign(blocks[index], {kWeights, kWeights});
    stage.weights.bytes = stage.weights.trained = kWeights * (blocks[index] + (has_head ? 1 : 0));
    rank.weight_bytes += stage.weights.bytes;
    rank.optimizer.state += 2 * stage.weights.bytes;
    for (const int64_t length : lengths) {
      stage.batches.push_back({.gradient_bytes = stage.weights.bytes});
      for (const Action& action : rank.actions) {
        stage.batches.back().segments.push_back(segments(
            action.stage == index ? action : Action{Kind::kWait}, length, has_head, stage));
      }
    }
  }

  std::vector<Segment> segments(const Action& action, int64_t length, bool has_head,
                                Stage& stage) const {
    std::vector<Segment> all;
    const auto add = [&](int64_t part, double seconds, const std::vector<int64_t>& allocations) {
      all.push_back({part, std::ssize(stage.patterns), {seconds, seconds}});
      stage.patterns.push_back(allocations);
    };
    const int64_t count = std::ssize(stage.blocks);
    const int64_t gradients = action.microbatch == 0 ? kWeights : 0;
    const double extra = has_head ? head : 0;
    if (action.kind == Kind::kForward) {
      for (int64_t part = 1; part <= count; ++part) {
        add(part, 1, {kept(length), temporary(length), -temporary(length)});
      }
      add(count + 1, extra, {});
    } else if (action.kind == Kind::kBackward ||
               (action.kind == Kind::kBackwardWeight && action.stage == 0)) {
      add(count + 1, 2 * extra, {has_head ? gradients : 0});
      for (int64_t part = count; part > 0; --part) add(part, 2, {gradients, -kept(length)});
    } else if (action.kind == Kind::kBackwardInput && action.stage > 0) {
      add(count + 1, extra, {});
      for (int64_t part = count; part > 0; --part) add(part, 1, {});
    } else if (action.kind == Kind::kBackwardWeight) {
      add(count + 1, static_cast<double>(count) + extra,
          {-count * kept(length), gradients * (count + (has_head ? 1 : 0))});
    } else {
      add(0, 0, {});
    }
    return all;
  }
};

/// Each rank runs `ahead(rank)` forwards, then alternates, and ends with the remaining backwards.
/// With several `chunks` on a rank, this is Megatron's interleaved order.
template <typename Ahead>
MadeUp alternating(int64_t ranks, int64_t microbatches, int64_t chunks, const Ahead& ahead) {
  MadeUp pipeline{.blocks = Cut(ranks * chunks, 1)};
  const int64_t total = microbatches * chunks;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const auto pass = [&](Kind kind, int64_t n) {
      const int64_t chunk = n / ranks % chunks;
      return MadeUp::Pass{kind,
                          rank + (ranks * (kind == Kind::kForward ? chunk : chunks - 1 - chunk)),
                          (n / (ranks * chunks) * ranks) + (n % ranks)};
    };
    auto& order = pipeline.orders.emplace_back();
    const int64_t lead = std::min<int64_t>(ahead(rank), total);
    for (int64_t n = 0; n < total + lead; ++n) {
      if (n < total) order.push_back(pass(Kind::kForward, n));
      if (n >= lead) order.push_back(pass(Kind::kBackward, n - lead));
    }
  }
  return pipeline;
}

inline MadeUp gpipe(int64_t ranks, int64_t microbatches) {
  return alternating(ranks, microbatches, 1, [&](int64_t) { return microbatches; });
}

inline MadeUp one_f_one_b(int64_t ranks, int64_t microbatches) {
  return alternating(ranks, microbatches, 1, [&](int64_t rank) { return ranks - 1 - rank; });
}

inline MadeUp interleaved(int64_t ranks, int64_t microbatches, int64_t chunks) {
  return alternating(ranks, microbatches, chunks, [&](int64_t rank) {
    return (2 * (ranks - 1 - rank)) + ((chunks - 1) * ranks);
  });
}

/// ZB-H1: 1F1B in which rank r puts its weight gradients off by r microbatches.
inline MadeUp zero_bubble(int64_t ranks, int64_t microbatches) {
  MadeUp pipeline = one_f_one_b(ranks, microbatches);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    std::vector<MadeUp::Pass> order;
    int64_t next = 0;
    for (MadeUp::Pass pass : pipeline.orders[rank]) {
      if (pass.kind == Kind::kBackward) pass.kind = Kind::kBackwardInput;
      order.push_back(pass);
      if (pass.kind != Kind::kForward && pass.microbatch >= rank) {
        order.push_back({Kind::kBackwardWeight, rank, next++});
      }
    }
    while (next < microbatches) order.push_back({Kind::kBackwardWeight, rank, next++});
    pipeline.orders[rank] = order;
  }
  return pipeline;
}

}  // namespace preshape::estimate
