#include "pp/estimate/simulation.h"

#include <algorithm>
#include <map>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::estimate {

Simulation::Simulation(const Measurements& measured, std::optional<double> bandwidth)
    : measured_(&measured) {
  std::map<Transfer, size_t> numbers;
  std::map<std::pair<size_t, size_t>, size_t> links;
  for (const Rank& rank : measured.ranks) {
    auto& involved = involved_.emplace_back(rank.actions.size());
    for (size_t i = 0; i < rank.actions.size(); ++i) {
      const Action& action = rank.actions[i];
      if (action.kind == Action::Kind::kWait) involved[i] = involved.at(action.post);
      for (Transfer transfer : action.transfers) {
        const TransferSize& size = measured.transfers.at(transfer.boundary).at(transfer.microbatch);
        const auto bytes = static_cast<double>(transfer.backward ? size.backward : size.forward);
        if (bytes == 0) continue;
        transfer.sends = true;
        const auto [found, is_new] = numbers.emplace(transfer, messages_.size());
        involved[i].push_back(found->second);
        if (!is_new) continue;
        std::pair ends(measured.stages.at(transfer.boundary).rank,
                       measured.stages.at(transfer.boundary + 1).rank);
        if (transfer.backward) std::swap(ends.first, ends.second);
        messages_.push_back(
            {links.emplace(ends, links.size()).first->second, bandwidth ? bytes / *bandwidth : 0});
      }
    }
  }
  links_ = links.size();
}

SimulatedStep Simulation::play(const Costs& costs) const {
  // For each message, how many of its ends have been posted. With one, `times` says when that was;
  // with both, when the message has arrived.
  std::vector<int> ends(messages_.size());
  std::vector<double> times(messages_.size());
  std::vector<double> link_free(links_);
  const auto post = [&](size_t number, double now) {
    times[number] = std::max(times[number], now);
    if (++ends[number] != 2) return;
    double& free = link_free[messages_[number].link];
    times[number] = free = std::max(times[number], free) + messages_[number].seconds;
  };
  SimulatedStep step{std::vector(costs.size(), std::vector<double>{0})};
  // Returns false if the rank has finished, or must wait for a message that has not been posted.
  const auto advance = [&](size_t rank) {
    const size_t next = step.starts[rank].size() - 1;
    if (next == involved_[rank].size()) return false;
    double now = step.starts[rank].back();
    for (const size_t number : involved_[rank][next]) {
      if (measured_->ranks[rank].actions[next].kind == Action::Kind::kPost) {
        post(number, now);
      } else if (ends[number] == 2) {
        now = std::max(now, times[number]);
      } else {
        return false;
      }
    }
    step.starts[rank].push_back(now + costs[rank].actions[next].seconds);
    return true;
  };
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (size_t rank = 0; rank < costs.size(); ++rank) {
      while (advance(rank)) has_moved = true;
    }
  }
  for (size_t rank = 0; rank < costs.size(); ++rank) {
    if (step.starts[rank].size() <= involved_[rank].size()) {
      throw Error(cat("in the schedule, the pipeline's rank ", rank,
                      " waits for a transfer whose other end is never posted"));
    }
    step.schedule_seconds = std::max(step.schedule_seconds, step.starts[rank].back());
    step.optimizer_seconds = std::max(step.optimizer_seconds, costs[rank].optimizer.seconds);
  }
  return step;
}

double noise_of(const Measurements& measured, const Simulation& simulation) {
  std::vector<double> seconds(most_runs(measured));
  for (size_t run = 0; run < seconds.size(); ++run) {
    seconds[run] = simulation.play(measured_costs(measured, 0, run)).seconds();
  }
  std::ranges::sort(seconds);
  return (seconds.back() - seconds.front()) / seconds[seconds.size() / 2];
}

int64_t limiting_stage(const Measurements& measured, const Costs& costs) {
  const size_t rank = std::ranges::max_element(costs, {}, busy_seconds) - costs.begin();
  std::vector<double> seconds(measured.stages.size());
  for (size_t i = 0; const Action& action : measured.ranks[rank].actions) {
    if (action.stage >= 0) seconds.at(action.stage) += costs[rank].actions[i].seconds;
    ++i;
  }
  return std::ranges::max_element(seconds) - seconds.begin();
}

double busy_seconds(const RankCosts& costs) {
  double seconds = costs.optimizer.seconds;
  for (const Usage& action : costs.actions) seconds += action.seconds;
  return seconds;
}

}  // namespace preshape::estimate
