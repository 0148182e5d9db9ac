#include "tools/cli/estimate/picture.h"

#include "shape_infer/support/text.h"

namespace preshape::cli {
namespace {

/// A pass is named as in PyTorch's schedules: 1F3 is stage 1's forward of microbatch 3.
Timeline::Bar bar_of(const estimate::Action& action, double start, double seconds) {
  using enum estimate::Action::Kind;
  const auto pass = [&](const char* phase, char letter) {
    return Timeline::Bar{{phase, start, seconds}, cat(action.stage, letter, action.microbatch)};
  };
  switch (action.kind) {
    case kForward:
      return pass("forward", 'F');
    case kBackward:
      return pass("backward", 'B');
    case kBackwardInput:
      return pass("backward", 'I');
    case kBackwardWeight:
      return pass("weight gradients", 'W');
    case kWeights:
      return {{"other", start, seconds}, cat("weights of stage ", action.stage)};
    case kOutputs:
      return {{"other", start, seconds}, "joining outputs"};
    default:
      return {{"waiting", start, seconds}, "waiting"};
  }
}

}  // namespace

Timeline estimated_timeline() {
  return {"A simulated step of each rank, from a rehearsal with fake collectives",
          "simulated step",
          {"forward", "backward", "weight gradients", "other", "optimizer", "waiting"}};
}

Timeline::Panel step_panel(const std::string& title, const MeasuredJob& job,
                           const estimate::Costs& costs, const estimate::SimulatedStep& step) {
  Timeline::Panel panel{title, step.seconds()};
  for (size_t rank = 0; rank < costs.size(); ++rank) {
    const std::vector<double>& starts = step.starts[rank];
    std::vector<Timeline::Bar> bars;
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      bars.push_back(
          bar_of(job.measured.ranks[rank].actions[i], starts[i], starts[i + 1] - starts[i]));
    }
    bars.push_back({{"waiting", starts.back(), step.schedule_seconds - starts.back()}, "waiting"});
    bars.push_back(
        {{"optimizer", step.schedule_seconds, costs[rank].optimizer.seconds}, "optimizer"});
    std::erase_if(bars, [](const Timeline::Bar& bar) { return bar.span.seconds <= 0; });
    panel.rows.push_back({job.ranks[rank], std::move(bars)});
  }
  return panel;
}

}  // namespace preshape::cli
