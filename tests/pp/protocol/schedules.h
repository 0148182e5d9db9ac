#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "pp/protocol/step_machine.h"

/// Pipeline schedules as lists of operations, for the simulation. They have the structure of
/// PyTorch's: the same layouts, kinds of order, batches of transfers and early receives.
namespace preshape::simulation {

struct Transfer {
  bool send = false;
  Hop hop;
};

struct Operation {
  enum class Kind : uint8_t { kCompute, kPost, kAwait } kind = Kind::kCompute;
  /// What is computed; or one batch, which a later kAwait names by its first transfer.
  Hop hop;
  std::vector<Transfer> batch;
};
using Program = std::vector<Operation>;

struct Schedule {
  std::vector<int64_t> stage_ranks;
  std::vector<Program> programs;
};

inline const std::vector<std::string> kScheduleNames = {
    "GPipe",         "1F1B",     "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble",
    "ZBVZeroBubble", "DualPipeV"};

constexpr Direction kF = Direction::kForward;
constexpr Direction kB = Direction::kBackward;

/// One stage on each rank. 1F1B joins each send with the next receive, and waits for both.
inline Program single(int64_t stage, int64_t stages, int64_t count, bool gpipe, bool training) {
  Program program;
  const auto post = [&](std::vector<Transfer> batch, bool wait) {
    std::erase_if(batch, [&](const Transfer& each) {
      const bool downstream = each.send == (each.hop.direction == kF);
      return each.hop.microbatch >= count || stage == (downstream ? stages - 1 : 0) ||
             (!training && each.hop.direction == kB);
    });
    if (batch.empty()) return;
    program.push_back({Operation::Kind::kPost, {}, batch});
    if (wait) program.push_back({Operation::Kind::kAwait, {}, batch});
  };
  const auto compute = [&](Direction direction, int64_t m) {
    if (m < count && (training || direction == kF)) {
      program.push_back({Operation::Kind::kCompute, {stage, direction, m}});
    }
  };
  const int64_t lead = gpipe ? count : std::min(count, stages - stage);
  for (int64_t m = 0; m < lead; ++m) {
    post({{false, {stage, kF, m}}}, true);
    compute(kF, m);
    if (gpipe || m + 1 < lead) post({{true, {stage, kF, m}}}, false);
  }
  for (int64_t m = 0; m < count; ++m) {
    post({{true, {stage, kF, gpipe ? count : m + lead - 1}}, {false, {stage, kB, m}}}, true);
    compute(kB, m);
    post({{true, {stage, kB, m}}, {false, {stage, kF, m + lead}}}, m + lead < count);
    compute(kF, m + lead);
  }
  return program;
}

/// Two stages on each rank. Ranks take turns to do their most urgent work that is ready, and a
/// receive is posted as soon as its send has been placed, long before its tensors are used.
inline Schedule multiple(const std::string& name, int64_t ranks, int64_t count, bool training) {
  const int64_t stages = 2 * ranks;
  const bool folded = name == "ZBVZeroBubble" || name == "DualPipeV";
  Schedule schedule{{}, std::vector<Program>(ranks)};
  for (int64_t i = 0; i < stages; ++i) {
    schedule.stage_ranks.push_back(folded ? std::min(i, stages - 1 - i) : i % ranks);
  }
  // How far the forwards may run ahead of the backwards.
  const int64_t lead = name == "LoopedBFS" || !training ? count
                       : name == "Interleaved1F1B"      ? ranks
                                                        : 2 * ranks;
  std::vector<int64_t> forwards(stages);
  std::vector<int64_t> backwards(stages, training ? 0 : count);
  const auto place = [&](int64_t stage, Direction direction) {
    const int64_t rank = schedule.stage_ranks[stage];
    const int64_t heading = direction == kF ? 1 : -1;
    const Hop hop{stage, direction, (direction == kF ? forwards : backwards)[stage]++};
    const auto remote = [&](int64_t other) {
      return other >= 0 && other < stages && schedule.stage_ranks[other] != rank;
    };
    Program& program = schedule.programs[rank];
    if (remote(stage - heading)) program.push_back({Operation::Kind::kAwait, {}, {{false, hop}}});
    program.push_back({Operation::Kind::kCompute, hop});
    if (!remote(stage + heading)) return;
    program.push_back({Operation::Kind::kPost, {}, {{true, hop}}});
    schedule.programs[schedule.stage_ranks[stage + heading]].push_back(
        {Operation::Kind::kPost, {}, {{false, {stage + heading, direction, hop.microbatch}}}});
  };
  for (bool progress = true; std::exchange(progress, false);) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t second = folded ? stages - 1 - rank : rank + ranks;
      const auto forward = [&](int64_t i) {
        const bool ready = forwards[i] < (i == 0 ? count : forwards[i - 1]) &&
                           (!training || forwards[i] - backwards[i] < lead);
        if (ready) place(i, kF);
        return ready;
      };
      const auto backward = [&](int64_t i) {
        const bool ready = backwards[i] < (i + 1 == stages ? forwards[i] : backwards[i + 1]);
        if (ready) place(i, kB);
        return ready;
      };
      if (name == "LoopedBFS" || name == "InterleavedZeroBubble") {
        progress |= forward(rank) || forward(second) || backward(second) || backward(rank);
      } else if (name == "DualPipeV") {
        progress |= forward(second) || forward(rank);
        progress |= backward(rank) || backward(second);
      } else {
        progress |= backward(second) || backward(rank) || forward(second) || forward(rank);
      }
    }
  }
  return schedule;
}

inline Schedule make_schedule(const std::string& name, int64_t ranks, int64_t count,
                              bool training) {
  if (name != "GPipe" && name != "1F1B") return multiple(name, ranks, count, training);
  Schedule schedule;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    schedule.stage_ranks.push_back(rank);
    schedule.programs.push_back(single(rank, ranks, count, name == "GPipe", training));
  }
  return schedule;
}

}  // namespace preshape::simulation
