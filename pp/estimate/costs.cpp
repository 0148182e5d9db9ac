#include "pp/estimate/costs.h"

#include <algorithm>
#include <set>

namespace preshape::estimate {
namespace {

double seconds_in(std::vector<double> runs, Run run) {
  if (run) return runs.at(*run % runs.size());
  std::ranges::sort(runs);
  return (runs.at((runs.size() - 1) / 2) + runs.at(runs.size() / 2)) / 2;
}

Memory memory_at_peak(const Measurements& measured, size_t index, size_t batch,
                      const RankCosts& costs) {
  const Rank& rank = measured.ranks[index];
  Memory memory{.peak = costs.peak(),
                .weights = static_cast<double>(rank.weight_bytes),
                .optimizer = static_cast<double>(rank.optimizer.state),
                .other = static_cast<double>(rank.other_bytes + rank.input_bytes.at(batch))};
  std::set<int64_t> have_gradients;
  Usage so_far{.peak = costs.resident, .change = costs.resident};
  for (size_t i = 0; i < rank.actions.size(); ++i) {
    so_far = so_far.then(costs.actions[i]);
    if (so_far.peak >= memory.peak) break;
    const Action::Kind kind = rank.actions[i].kind;
    if (kind == Action::Kind::kBackward || kind == Action::Kind::kBackwardWeight) {
      have_gradients.insert(rank.actions[i].stage);
    }
  }
  if (so_far.peak < memory.peak) memory.optimizer += costs.optimizer.peak;
  const double rest = memory.peak - memory.weights - memory.optimizer - memory.other;
  for (const int64_t stage : have_gradients) {
    memory.gradients += static_cast<double>(measured.stages[stage].batches[batch].gradient_bytes);
  }
  memory.gradients = std::min(memory.gradients, rest);
  memory.activations = rest - memory.gradients;
  return memory;
}

}  // namespace

Usage Usage::then(const Usage& next) const {
  return {seconds + next.seconds, std::max(peak, change + next.peak), change + next.change};
}

double RankCosts::peak() const {
  Usage total{.peak = resident, .change = resident};
  for (const Usage& action : actions) total = total.then(action);
  return total.then(optimizer).peak;
}

size_t most_runs(const Measurements& measured) {
  size_t runs = 1;
  for (const Stage& stage : measured.stages) {
    runs = std::max(runs, stage.batches.at(0).segments.at(0).at(0).seconds.size());
  }
  return runs;
}

Usage usage_of(const Stage& stage, const Segment& segment, Run run) {
  int64_t level = 0;
  int64_t peak = 0;
  for (const int64_t bytes : stage.patterns.at(segment.pattern)) {
    peak = std::max(peak, level += bytes);
  }
  return {seconds_in(segment.seconds, run), static_cast<double>(peak), static_cast<double>(level)};
}

Costs measured_costs(const Measurements& measured, size_t batch, Run run) {
  Costs costs;
  for (const Rank& rank : measured.ranks) {
    const int64_t resident =
        rank.weight_bytes + rank.other_bytes + rank.input_bytes.at(batch) + rank.optimizer.state;
    costs.push_back({std::vector<Usage>(rank.actions.size()),
                     static_cast<double>(resident),
                     {rank.optimizer.seconds, static_cast<double>(rank.optimizer.temporaries)}});
  }
  for (int64_t index = 0; const Stage& stage : measured.stages) {
    const std::vector<Action>& actions = measured.ranks[stage.rank].actions;
    for (size_t i = 0; i < actions.size(); ++i) {
      Usage& total = costs[stage.rank].actions[i];
      for (const Segment& segment : stage.batches.at(batch).segments.at(i)) {
        Usage usage = usage_of(stage, segment, run);
        // In this stage's process, the action of another stage and a transfer were stubs.
        if (actions[i].stage != index) usage.seconds = 0;
        total = total.then(usage);
      }
    }
    ++index;
  }
  return costs;
}

std::vector<Memory> peak_memory(const Measurements& measured) {
  std::vector<Memory> largest(measured.ranks.size());
  for (size_t batch = 0; batch < measured.lengths.size(); ++batch) {
    const Costs costs = measured_costs(measured, batch);
    for (size_t rank = 0; rank < costs.size(); ++rank) {
      const Memory memory = memory_at_peak(measured, rank, batch, costs[rank]);
      if (memory.peak > largest[rank].peak) largest[rank] = memory;
    }
  }
  return largest;
}

}  // namespace preshape::estimate
