#include "pp/executor.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "pp/protocol/link/connection_order.h"
#include "pp/stage_findings.h"
#include "pp/stage_tracer.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

constexpr size_t kMaxKnown = 4096;

StageInputs inputs_of(const Microbatch& microbatch) {
  StageInputs inputs{signature_of(microbatch.inputs)};
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    inputs.tensors[i].name = cat("argument ", i);
    inputs.tensors[i].gradient = false;
  }
  return inputs;
}

/// Returns a range for each tensor, or nullopt if none holds integers or one of those is empty.
std::optional<std::vector<ValueRange>> integer_ranges(const Tensors& tensors) {
  const Signature types = signature_of(tensors);
  if (std::ranges::none_of(types, holds_integers)) return std::nullopt;
  std::vector<ValueRange> ranges(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    if (!holds_integers(types[i])) continue;
    if (tensors[i].numel() == 0) return std::nullopt;
    const at::Tensor values = tensors[i].to(at::kLong);
    ranges[i] = {values.min().item<int64_t>(), values.max().item<int64_t>()};
  }
  return ranges;
}

}  // namespace

Executor::Executor(Group& group, const Stage& stage, Schedule schedule, const Settings& settings)
    : group_(group),
      stage_(stage),
      setup_{.stage_ranks = one_stage_each(group.size()),
             .settings = settings,
             .plan = stage.plan,
             .schedule = schedule == Schedule::kGPipe ? "GPipe" : "1F1B",
             .rigid_round = false,
             .timeout_seconds = group.timeout_seconds()} {
  std::optional<Plan>& plan = setup_.plan;
  try {
    if (!plan && !settings.plan.empty()) plan = load_plan(settings.plan);
    if (plan && std::ssize(plan->stages) != group.size()) {
      throw Error(cat("the plan has ", plan->stages.size(), " stages, but the job has ",
                      group.size(), " ranks"));
    }
    if (plan) tied_ = TiedWeights(plan->tied, stage, group.rank());
  } catch (const Error& error) {
    setup_.error = error.what();
  }
}

void Executor::perform(const Action& action) {
  if (std::holds_alternative<action::Connect>(action)) {
    group_.connect(connection_order(setup_.stage_ranks, group_.rank()));
    group_.connect(tied_.links());
  } else if (std::holds_alternative<action::Describe>(action)) {
    machine_->forecaster(group_.rank())
        .described(key_, stage_.tracer ? "" : "it has no plan; give it one, or set PRESHAPE_PLAN");
  } else if (const auto* compare = std::get_if<action::Compare>(&action)) {
    machine_->priming().compared({compare->text});
  } else if (const auto* hint = std::get_if<action::CompileHint>(&action)) {
    reads_ranges_ = hint->reads_ranges;
  } else if (const auto* priming = std::get_if<action::Prime>(&action)) {
    prime(*priming);
  } else if (const auto* trace = std::get_if<action::Trace>(&action)) {
    TraceScheduler& traces = machine_->forecaster(group_.rank()).traces();
    try {
      traces.traced(stage_.tracer->trace(*trace));
    } catch (const std::exception& error) {
      traces.failed({message_of(error), dynamic_cast<const ValueDependent*>(&error) != nullptr});
    }
  }
}

// The warm-up round runs one forward, and none on the last stage. Any more needs the user's word.
void Executor::prime(const action::Prime& action) {
  const bool vouched = stage_.repeatable || action.forced;
  const int calls = stage_.repeatable ? std::max(stage_.slow_calls, 1) : 1;
  if (!vouched && group_.rank() + 1 == group_.size())
    return machine_->priming().primed(Payload(), {});
  std::optional<Payload> outputs;
  std::vector<int64_t> integers;
  try {
    if (!action.received) throw Error("an earlier stage failed");
    Tensors returned;
    for (int call = 0; call < calls; ++call) {
      returned = prime_stage(stage_, action, batch_->at(action.microbatch).inputs, vouched,
                             group_.transport().device());
    }
    integers.resize(returned.size());
    if (const auto ranges = integer_ranges(returned))
      std::ranges::transform(*ranges, integers.begin(), &ValueRange::least);
    outputs = {signature_of(returned)};
    for (BoundTensor& each : outputs->tensors) each.gradient &= c10::GradMode::is_enabled();
  } catch (const std::exception& error) {
    log::warn(cat("stage ", group_.rank(), " could not be primed: ", message_of(error)));
  }
  machine_->priming().primed(outputs, integers);
}

void Executor::look_at(const Tensors& received, int64_t microbatch) {
  if (microbatch != 0 || !std::exchange(reads_ranges_, false)) return;
  if (auto ranges = integer_ranges(received))
    machine_->dynamic_dims(group_.rank()).saw_ranges(std::move(*ranges));
}

bool Executor::reach(Goal goal, const Hop& hop, bool block) {
  const double began = seconds_now();
  std::optional<Action> action;
  while ((action = block ? machine_->pursue(goal, hop) : machine_->next(goal, hop))) {
    if (!block && std::holds_alternative<action::Wait>(*action)) break;
    perform(*action);
  }
  own_seconds_ += seconds_now() - began;
  return !action;
}

void Executor::join(Recorder& recorder) {
  if (!machine_) recorder.phase("agreement", [&] { machine_.emplace(group_.control(), setup_); });
  reach(Goal::kJoined);
}

void Executor::begin(const std::vector<Microbatch>& batch, bool training, Recorder& recorder) {
  const double began = seconds_now();
  Step step{training, std::ssize(batch), {{.index = group_.rank()}}};
  StageStep& local = step.stages[0];
  for (const Microbatch& microbatch : batch) local.given.push_back(inputs_of(microbatch));
  local.history = history_;
  local.slow_at_first = stage_.slow_calls > 0 || !group_.transport().device().is_cpu();
  step.stock_probes = true;
  batch_ = &batch;
  if (stage_.tracer && machine_->mode() != StepMode::kStock) {
    key_ = stage_.tracer->key();
    key_->label = cat("stage ", group_.rank(), " of ", group_.size(), " (", key_->label, ')');
    local.condition = static_cast<int64_t>(std::hash<std::string>()(key_->id()));
  }
  if (bound_) machine_->bind(*std::exchange(bound_, std::nullopt));
  machine_->begin(step);
  own_seconds_ = seconds_now() - began;
  try {
    follows_ = reach(Goal::kReady);
  } catch (const Refusal& refusal) {
    if (machine_->mode() != StepMode::kShadow) throw;
    log::warn(cat("shadow: ", refusal.what()));
    follows_ = false;
    perform(action::Connect{});
  }
  if (!machine_->carries()) probe(batch, step, recorder);
}

void Executor::probe(const std::vector<Microbatch>& batch, const Step& step, Recorder& recorder) {
  std::vector<std::string> ours = {cat(step.training ? "a training" : "an evaluation", " step of ",
                                       batch.size(), " microbatches")};
  for (const StageInputs& each : step.stages[0].given) {
    ours.emplace_back(digest(one_line(each.tensors)));
  }
  std::vector<std::string> digests(batch.size(), ours[0]);
  std::vector<std::string> texts;
  recorder.phase("agreement", [&] { texts = group_.exchange(one_line(ours), "agreement"); });
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    const auto theirs = parse_json(texts[rank]).get<std::vector<std::string>>();
    if (theirs.at(0) != ours[0]) {
      throw Error(
          cat("rank ", group_.rank(), " runs ", ours[0], ", but rank ", rank, " runs ", theirs[0]));
    }
    for (size_t m = 0; m < digests.size(); ++m) digests[m] = digest(digests[m] + theirs.at(m + 1));
  }
  if (known_.size() > kMaxKnown) known_.clear();
  probed_.clear();
  const double began = seconds_now();
  for (size_t m = 0; m < batch.size(); ++m) {
    if (!known_.contains(digests[m])) {
      recorder.phase("probe",
                     [&] { known_[digests[m]] = warmup_round(group_, stage_, batch[m].inputs); });
      recorder.record.probe_forwards += group_.rank() + 1 < group_.size() ? 1 : 0;
    }
    probed_.push_back(known_.at(digests[m]));
  }
  machine_->shadow().probed(seconds_now() - began, probed_[0].seconds);
}

std::optional<StepRecord> Executor::finish(Recorder& recorder) {
  if (!follows_) return std::nullopt;
  reach(Goal::kFinished);
  group_.flush();
  recorder.record.own_seconds = own_seconds_;
  return machine_->complete(recorder.finish());
}

Crossing Executor::probed(Direction direction, int64_t microbatch, bool sending) const {
  const bool forward = direction == Direction::kForward;
  Signature tensors =
      sending == forward ? probed_.at(microbatch).sent : probed_.at(microbatch).received;
  if (!forward) std::erase_if(tensors, [](const BoundTensor& each) { return !each.gradient; });
  return {tensors, {tensors}, std::vector(tensors.size(), Route::kAsIs)};
}

std::optional<Signature> Executor::receives(Direction direction, int64_t microbatch, bool block) {
  if (!machine_->carries()) return probed(direction, microbatch, false).posted;
  if (!reach(Goal::kReceives, hop(direction, microbatch), block)) return std::nullopt;
  return machine_->receives(hop(direction, microbatch));
}

Crossing Executor::arrival(Direction direction, int64_t microbatch) {
  const bool watches = follows_ && machine_->mode() == StepMode::kShadow;
  if (machine_->carries() || (watches && direction == Direction::kForward)) {
    reach(Goal::kArrival, hop(direction, microbatch));
  }
  return machine_->carries() ? machine_->arrival(hop(direction, microbatch))
                             : probed(direction, microbatch, false);
}

Crossing Executor::send(Direction direction, int64_t microbatch, Signature tensors) {
  if (machine_->carries()) return machine_->send(hop(direction, microbatch), {std::move(tensors)});
  Crossing crossing = probed(direction, microbatch, true);
  if (direction == Direction::kBackward) return crossing;
  if (follows_ && machine_->mode() == StepMode::kShadow) {
    machine_->send(hop(direction, microbatch), {tensors});
  }
  const auto fault =
      check_outputs(group_.rank(), "the warm-up round found", crossing.actual, {tensors});
  if (fault) throw Error(*fault);
  return crossing;
}

std::string Executor::take_out_of_band(Direction direction, int64_t microbatch) {
  return machine_->take_out_of_band(hop(direction, microbatch));
}

void Executor::send_out_of_band(Direction direction, int64_t microbatch, std::string_view bytes) {
  machine_->send_out_of_band(hop(direction, microbatch), bytes);
}

}  // namespace preshape::pp
