#include "pp/protocol/report/shadow.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

std::string milliseconds(double seconds) { return cat(std::llround(seconds * 1e3), " ms"); }

}  // namespace

std::string Shadow::stock_obstacle(const Forecaster& stage, const Forecast& outputs,
                                   bool training) {
  const StageStep& step = stage.step();
  const std::string where = cat("boundary ", step.index);
  const std::pair key(step.index, training);
  if (!step.stock_outputs || !probed_.contains(key)) probed_[key] = step.given_for(0).shapes();
  Payload fixed{step.stock_outputs.value_or(outputs.microbatches.at(0).payload.tensors)};
  for (BoundTensor& tensor : fixed.tensors) tensor.gradient = true;
  for (int64_t m = 0; m < std::ssize(outputs.microbatches); ++m) {
    const Prediction& each = outputs.microbatches[m];
    if (each.state == BoundaryState::kBounded || stage.varies(m))
      return cat("the size of ", where, " varies");
    if (!each.payload.nesting.empty()) return cat(where, " carries more than tensors");
    // PyTorch keeps the shapes of a DTensor's shards, which a forecast does not have.
    const auto sharded = [](const BoundTensor& tensor) { return tensor.sharding.has_value(); };
    const bool comparable = each.exact() && std::ranges::none_of(each.payload.tensors, sharded) &&
                            (step.stock_outputs || outputs.microbatches[0].exact());
    if (comparable) {
      const auto fault = check_outputs(step.index, "PyTorch expects", fixed, each.payload);
      if (fault) return *fault;
    } else if (step.given_for(m).shapes() != probed_[key]) {
      return cat("the inputs of stage ", step.index, " have changed their shapes");
    }
  }
  return "";
}

bool Shadow::decide(const std::vector<std::string>& obstacles, bool logs) {
  const auto found = std::ranges::find_if_not(obstacles, &std::string::empty);
  obstacle_ = found == obstacles.end() ? "" : *found;
  if (!obstacle_.empty() && logs && !std::exchange(warned_, true)) {
    log::warn(
        cat("shadow: stock PyTorch cannot run this step, so preshape runs it and any like it: ",
            obstacle_));
  }
  return !obstacle_.empty();
}

void Shadow::disagree(const std::string& fault) {
  if (fault_.empty()) fault_ = fault;
}

void Shadow::probed(double seconds, double own_seconds) {
  round_seconds_ = seconds;
  own_seconds_ = own_seconds;
}

std::string Shadow::costs(const std::vector<const StageStep*>& stages, Priming setting) {
  const bool primed = setting == Priming::kAuto
                          ? std::ranges::any_of(stages, &StageStep::slow_at_first)
                          : setting == Priming::kAlways;
  const bool compiled = std::ranges::any_of(stages, &StageStep::compiled);
  const Json message = {{"round", round_seconds_},
                        {"at once", primed ? own_seconds_ : 0.0},
                        {"in turn", compiled && !primed ? own_seconds_ : 0.0}};
  return one_line(message);
}

void Shadow::add_up(const std::vector<std::string>& costs) {
  double longest = 0;
  double sum = 0;
  for (const std::string& text : costs) {
    const Json each = parse_json(text);
    round_seconds_ = std::max(round_seconds_, each.at("round").get<double>());
    longest = std::max(longest, each.at("at once").get<double>());
    sum += each.at("in turn").get<double>();
  }
  priming_seconds_ = longest + sum;
}

ShadowRecord Shadow::conclude(const StepRecord& record, bool opening, bool has_round) {
  const std::string fault = std::exchange(fault_, "");
  const double probing =
      std::max(seconds_in(record.spans, "probe"), std::exchange(round_seconds_, 0));
  const double priming = std::exchange(priming_seconds_, 0);
  own_seconds_ = 0;
  double planning = 0;
  for (const char* phase : {"capture", "cache", "agreement"}) {
    planning += seconds_in(record.spans, phase);
  }
  if (!fault.empty()) {
    log::warn(cat("shadow: the plan disagrees at ", fault));
  } else if (opening && !has_round) {
    log::info(cat("shadow: no forecast was wrong on rank ", record.rank,
                  "; the trainer exchanges the shapes itself"));
  } else if (opening) {
    log::info(cat("shadow: the plan agrees on rank ", record.rank, "; the warm-up round took ",
                  milliseconds(probing), ", planning ", milliseconds(planning),
                  ", and priming would take ", milliseconds(priming), ", so ",
                  milliseconds(probing - planning - priming), " would be saved"));
  }
  return {fault.empty(), has_round ? probing - planning - priming : 0, obstacle_};
}

}  // namespace preshape
