#include "pp/protocol/step_machine.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr std::chrono::duration<double> kSlice(0.1);

}  // namespace

StepMachine::StepMachine(std::shared_ptr<ControlLinks> links, Setup setup)
    : links_(std::move(links)),
      setup_(std::move(setup)),
      store_(setup_.settings.cache_dir, links_->global_rank(links_->rank())),
      priming_(*links_, setup_),
      board_(*links_, setup_),
      reporter_(*links_, setup_) {
  const std::vector<int64_t>& ranks = setup_.stage_ranks;
  try {
    if (setup_.late_inputs && (setup_.plan || !setup_.settings.plan.empty())) {
      setup_.obstacle = "a plan needs the inputs before a step, which this trainer does not show";
      setup_.plan.reset();
    } else if (!setup_.plan && !setup_.settings.plan.empty()) {
      setup_.plan = load_plan(setup_.settings.plan);
    }
    if (setup_.plan && setup_.plan->boundaries.size() + 1 != ranks.size()) {
      throw Error(cat("the plan has ", setup_.plan->boundaries.size() + 1,
                      " stages, but the pipeline has ", ranks.size()));
    }
    for (int64_t i = 0; i < std::ssize(ranks); ++i) {
      if (ranks[i] != links_->rank() || setup_.rehearsed_stage.value_or(i) != i) continue;
      Local local{{i, setup_, context_, store_}, {setup_, context_}};
      if (i > 0) local.upstream = std::make_unique<Boundary>(*links_, i - 1, ranks[i - 1]);
      if (i + 1 < std::ssize(ranks))
        local.downstream = std::make_unique<Boundary>(*links_, i, ranks[i + 1]);
      stages_.emplace(i, std::move(local));
    }
  } catch (const Error& error) {
    if (setup_.error.empty()) setup_.error = error.what();
  }
}

template <typename Work>
auto StepMachine::stopping_on_error(const Work& work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    handshake_.reset();
    waiting_.reset();
    if (phase_ == Phase::kIdle) throw;
    for (auto& [index, local] : stages_) {
      if (local.downstream) local.downstream->refuse(refusal.what());
    }
    end_step();
    throw;
  } catch (const std::exception& error) {
    links_->abort(error.what());
    throw;
  }
}

std::optional<Action> StepMachine::join() {
  if (schedule_ != 0) return std::nullopt;
  if (!handshake_) handshake_.emplace(*links_, setup_);
  if (const auto rank = handshake_->missing()) return action::Wait{*rank, "agreement"};
  context_.config = handshake_->config();
  handshake_.reset();
  schedule_ = links_->new_schedule();
  board_.open(schedule_);
  return std::nullopt;
}

void StepMachine::begin(const Step& step) {
  if (const std::string failure = links_->failure(); !failure.empty()) throw Error(failure);
  if (schedule_ == 0) throw Error("a step cannot begin before the ranks have joined");
  // A replay sends no forecast, so neighbours that disagree on capturing would later hang.
  const std::string name =
      cat(step.training ? "a training" : "an evaluation", " step of ", step.microbatches,
          " microbatches (step ", links_->steps() + 1, ", schedule ", schedule_, ')',
          step.captured ? " in a CUDA graph" : "");
  context_.training = step.training;
  context_.captured = step.captured;
  context_.microbatches = step.microbatches;
  context_.opening = !opened_.contains(step.training);
  context_.bound = std::exchange(bound_, std::nullopt);
  if (mode() != StepMode::kPlanned) context_.bound.reset();
  // The ranks that wait for this one must never be brought to their time-out.
  context_.deadline = seconds_now() + (setup_.timeout_seconds / 2);
  if (phase_ == Phase::kIdle || name != step_name_) {
    phase_ = Phase::kDecidePriming;
    step_name_ = name;
    context_.primes = context_.needs_forecasts = false;
    priming_.begin(step, context_);
    for (auto& [index, local] : stages_) {
      local.forecast = local.assessed = local.hinted = false;
      local.next_late = 0;
      if (local.upstream) local.upstream->reset();
      if (local.downstream) local.downstream->reset();
    }
  }
  reporter_.begin_step();
  carries_ = mode() == StepMode::kPlanned;
  obstacle_ = printable(step.obstacle);
  if (!context_.config.forecasts()) {
    phase_ = Phase::kConnect;
    return;
  }
  stopping_on_error([&] {
    for (const StageStep& each : step.stages) forecaster(each.index).begin(each);
  });
}

void StepMachine::abandon() {
  const auto touched = [](const auto& item) {
    const Local& local = item.second;
    return (local.upstream && local.upstream->touched()) ||
           (local.downstream && local.downstream->touched());
  };
  reporter_.close_span();
  waiting_.reset();
  if (phase_ == Phase::kSavePlan) phase_ = Phase::kIdle;
  if (phase_ == Phase::kIdle) return;
  if (phase_ == Phase::kLearn || !carries_ || std::ranges::any_of(stages_, touched)) end_step();
}

void StepMachine::end_step() {
  // All ranks must agree on which step is an opening one, whatever became of the step here.
  if (phase_ >= Phase::kRun) opened_.insert(context_.training);
  phase_ = Phase::kIdle;
  round_.reset();
  links_->end_step();
}

std::optional<Action> StepMachine::pass_guess_on(Local& local) {
  const std::optional<Forecast> guess = local.upstream->take_guess();
  if (!guess) return std::nullopt;
  if (local.downstream) local.downstream->announce(step_name_, *guess);
  local.dims.assess(local.forecaster.step(), local.forecaster.entry(), &*guess);
  if (!local.downstream && local.dims.untraced().empty()) return std::nullopt;
  return local.forecaster.trace_ahead(*guess, local.dims.varying());
}

std::optional<Action> StepMachine::forecast(Local& local) {
  Forecaster& forecaster = local.forecaster;
  const Forecast* incoming = local.upstream ? local.upstream->forecast() : nullptr;
  if (!std::exchange(local.assessed, true)) {
    local.dims.assess(forecaster.step(), forecaster.entry(), incoming);
    if (local.dims.compiles()) {
      context_.primes = priming_.meet_new_shape(local.dims);
      context_.needs_forecasts |=
          local.dims.any_varies() || (context_.primes && priming_.saves_time());
    }
  }
  Forecast outgoing;
  std::optional<Action> action = forecaster.forecast(incoming, local.dims.varying(), outgoing);
  if (action) outgoing = {.microbatches = forecaster.guess(incoming), .guess = true};
  if (local.downstream && !outgoing.microbatches.empty()) {
    local.dims.pass_on(forecaster.entry(), outgoing);
    local.downstream->announce(step_name_, std::move(outgoing));
  }
  local.forecast = !action;
  return action;
}

// A rank serves all its stages whenever it is asked about one, since in a looped schedule its
// neighbours may be waiting for a forecast that has only just come round to it. It waits only for
// the first `awaited` of them.
std::optional<Action> StepMachine::pass_forecasts_on(size_t awaited) {
  std::optional<Action> wait;
  size_t position = 0;
  for (auto& [index, local] : stages_) {
    const bool waits = position++ < awaited;
    if (local.forecast) continue;
    if (local.forecaster.needs_key()) return action::Describe{index};
    const bool heard = !local.upstream || local.upstream->listen(step_name_);
    if (auto action = heard ? forecast(local) : pass_guess_on(local)) return action;
    if (!heard && waits && !wait) wait = action::Wait{local.upstream->peer(), "forecast", index};
  }
  return wait;
}

void StepMachine::forecast_late(Local& local, int64_t microbatch, const Payload& received) {
  // A correction costs more than a header, so a stage that was wrong stops until it has learnt why.
  if (local.downstream->record().corrections > 0) return;
  if (auto found = local.forecaster.forecast_late(microbatch, received))
    local.downstream->announce_late(microbatch, std::move(*found));
}

void StepMachine::give(int64_t microbatch, StageInputs given) {
  stopping_on_error([&] {
    if (phase_ != Phase::kRun) throw Error("no step is under way");
    Local& local = stages_.at(0);
    // The trainer may call its model more than once for a microbatch.
    if (microbatch < local.next_late || microbatch >= context_.microbatches) return;
    local.next_late = microbatch + 1;
    local.forecaster.give(microbatch, std::move(given));
    forecast_late(local, microbatch, kNoInputs.payload);
    pass_late_forecasts_on();
  });
}

void StepMachine::pass_late_forecasts_on() {
  for (auto& [index, local] : stages_) {
    if (!local.forecast || !local.upstream || !local.downstream) continue;
    for (; local.next_late < context_.microbatches; ++local.next_late) {
      const Payload* received = local.upstream->listen_late(local.next_late);
      if (received == nullptr) break;
      forecast_late(local, local.next_late, *received);
    }
  }
}

std::optional<Action> StepMachine::shadow_round() {
  if (!round_) {
    std::string obstacle;
    for (auto& [index, local] : stages_) {
      if (!local.downstream || !obstacle.empty()) continue;
      obstacle = shadow_.stock_obstacle(local.forecaster, *local.downstream->forecast(),
                                        context_.training);
    }
    round_.emplace(*links_, obstacle);
  }
  if (const auto rank = round_->missing()) return action::Wait{*rank, "forecast"};
  carries_ = shadow_.decide(round_->messages(), leads());
  round_.reset();
  return std::nullopt;
}

std::optional<Action> StepMachine::hint() {
  for (auto& [index, local] : stages_) {
    if (!local.forecast || local.hinted) continue;
    for (const int64_t m : local.dims.untraced()) {
      const Payload& received = local.dims.received(m).payload;
      if (auto action = local.forecaster.require_trace(m, received, local.dims.varying()))
        return action;
    }
    local.hinted = true;
    if (context_.primes) priming_.add(local.forecaster.step(), local.dims);
    if (setup_.late_inputs) continue;
    if (auto hint = local.dims.hint(local.forecaster.step(), local.forecaster.entry())) return hint;
  }
  return std::nullopt;
}

void StepMachine::refuse_step() {
  // This drops the refusals of earlier steps that have come round a looped schedule.
  for (auto& [index, local] : stages_) {
    if (local.upstream) local.upstream->listen(step_name_);
  }
  if (context_.config.strict) throw Refusal(cat(obstacle_, " (PRESHAPE_STRICT is set)"));
  if (carries_ && std::exchange(told_obstacle_, obstacle_) != obstacle_)
    log::warn(cat(obstacle_, "; such steps run without preshape"));
  throw Refusal(obstacle_);
}

std::optional<Action> StepMachine::start() {
  const bool shadow = mode() == StepMode::kShadow;
  if (phase_ == Phase::kDecidePriming) {
    if (auto action = priming_.decide()) return action;
    context_.primes = priming_.primes_all();
    context_.needs_forecasts = context_.primes && priming_.saves_time();
    phase_ = Phase::kForecast;
  }
  if (phase_ == Phase::kForecast) {
    if (leads() && !obstacle_.empty()) refuse_step();
    // The forecast for a rank's first stage says whether this step compiles, or is refused.
    const bool awaits_first = context_.config.compiles || setup_.late_inputs;
    if (auto action = pass_forecasts_on(awaits_first ? 1 : 0)) return action;
    const auto compiles = [](const auto& item) {
      return item.second.forecast && item.second.dims.compiles();
    };
    if (context_.opening || context_.primes || shadow || std::ranges::any_of(stages_, compiles)) {
      if (auto action = pass_forecasts_on(stages_.size())) return action;
    }
    if (context_.opening && !shadow) {
      std::map<int64_t, std::string> misses;
      for (const auto& [index, local] : stages_) misses[index] = local.forecaster.miss();
      reporter_.send_summary(misses);
    }
    phase_ =
        shadow && setup_.rigid_round && !setup_.late_inputs ? Phase::kShadowRound : Phase::kConnect;
  }
  if (phase_ == Phase::kShadowRound) {
    if (auto action = shadow_round()) return action;
    phase_ = Phase::kConnect;
  }
  if (phase_ == Phase::kConnect) {
    phase_ = mode() == StepMode::kPlanned ? Phase::kHint : Phase::kRun;
    if ((carries_ || !setup_.rigid_round) && !std::exchange(connected_, true)) {
      return action::Connect{};
    }
  }
  if (phase_ == Phase::kHint) {
    if (auto action = hint()) return action;
    phase_ = Phase::kPrime;
  }
  if (phase_ == Phase::kPrime) {
    if (auto action = priming_.next()) return action;
    phase_ = Phase::kRun;
  }
  return std::nullopt;
}

std::optional<Action> StepMachine::learn() {
  for (auto& [index, local] : stages_) {
    if (auto action = local.forecaster.learn(local.upstream.get(), local.downstream.get()))
      return action;
  }
  if (context_.opening && mode() == StepMode::kShadow) {
    std::vector<const StageStep*> steps;
    steps.reserve(stages_.size());
    for (const auto& [index, local] : stages_) steps.push_back(&local.forecaster.step());
    if (!round_) round_.emplace(*links_, shadow_.costs(steps, setup_.settings.prime));
    if (const auto rank = round_->missing()) return action::Wait{*rank, "summary"};
    shadow_.add_up(round_->messages());
  } else if (context_.opening && leads() && !setup_.rehearsed_stage) {
    if (auto wait = reporter_.log_summary()) return wait;
  }
  for (auto& [index, local] : stages_) {
    local.dims.learn(local.forecaster.step(), local.forecaster.entry(), local.upstream.get());
    local.forecaster.publish(board_);
  }
  return std::nullopt;
}

std::optional<Action> StepMachine::finish() {
  if (phase_ < Phase::kLearn) {
    phase_ = Phase::kLearn;
    context_.deadline = seconds_now() + (setup_.timeout_seconds / 2);
  }
  if (phase_ == Phase::kLearn) {
    if (auto action = context_.config.forecasts() ? learn() : std::nullopt) return action;
    reporter_.end_step();
    end_step();
    phase_ = Phase::kSavePlan;
  }
  // An evaluation step's plan has no gradients, so it never replaces a training step's.
  if (leads() && context_.config.forecasts() && (context_.training || !opened_.contains(true))) {
    if (auto wait = board_.save_plan(context_.training)) return wait;
  }
  phase_ = Phase::kIdle;
  return std::nullopt;
}

std::optional<Action> StepMachine::decide(Goal goal, const Hop& hop) {
  if (goal == Goal::kJoined) return join();
  if (phase_ == Phase::kIdle) throw Error("no step is under way");
  if (goal == Goal::kReady) return start();
  if (goal == Goal::kFinished) return finish();
  if (auto action = pass_forecasts_on(0)) return action;
  if (setup_.late_inputs) pass_late_forecasts_on();
  Boundary& end = boundary(hop, false);
  if (!stages_.at(hop.stage).forecast) return action::Wait{end.peer(), "forecast", hop.stage};
  const bool known = goal == Goal::kReceives
                         ? end.receives(hop.direction, hop.microbatch) != nullptr
                         : end.arrival(hop.direction, hop.microbatch) != nullptr;
  return known ? std::nullopt : std::optional<Action>(action::Wait{end.peer(), "note"});
}

std::optional<Action> StepMachine::next(Goal goal, const Hop& hop) {
  reporter_.close_span();
  std::optional<Action> action;
  try {
    action = stopping_on_error([&] { return decide(goal, hop); });
  } catch (const Refusal&) {
    if (!setup_.late_inputs || goal != Goal::kReady || !carries_ || context_.config.strict) throw;
    carries_ = false;
  }
  // Waiting for a neighbour's forward, in priming or in the schedule, belongs to no span.
  const bool idles = (phase_ == Phase::kPrime || phase_ == Phase::kRun) && action &&
                     std::holds_alternative<action::Wait>(*action);
  const bool timed = !setup_.settings.report.empty() || mode() == StepMode::kShadow;
  if (action && timed && !idles) reporter_.open_span(*action);
  return action;
}

// A forecast may be late because of any rank upstream. A rank that is itself waiting says so, and
// gets more time, so that the error comes from the neighbour of the rank that is at fault.
bool StepMachine::keeps_waiting(const action::Wait& wait, double waited) {
  const double limit = setup_.timeout_seconds;
  if (!wait.stage || waited < limit / 2) return waited < limit || phase_ == Phase::kSavePlan;
  const Boundary* next = downstream(*wait.stage);
  if (next && !std::exchange(waiting_->told_downstream, true)) {
    links_->send(next->peer(), {Subject::kStillWaiting, *wait.stage}, "");
  }
  while (links_->take(wait.rank, {Subject::kStillWaiting, *wait.stage - 1})) {
    waiting_->upstream_waits = true;
  }
  return waited < (waiting_->upstream_waits ? 1.5 : 1) * limit;
}

std::optional<Action> StepMachine::pursue(Goal goal, const Hop& hop) {
  while (true) {
    const int64_t seen = links_->arrivals();
    std::optional<Action> action = next(goal, hop);
    const auto* wait = action ? std::get_if<action::Wait>(&*action) : nullptr;
    if (wait == nullptr) {
      waiting_.reset();
      return action;
    }
    const double began = seconds_now();
    if (!waiting_) waiting_ = {began};
    const bool arrived = links_->await(seen, kSlice);
    const double now = seconds_now();
    reporter_.waited(now - began);
    if (arrived) continue;
    if (keeps_waiting(*wait, now - waiting_->since)) return action;
    const std::string reason = silence(*links_, wait->rank, wait->what, setup_.timeout_seconds);
    links_->abort(reason);
    throw Error(reason);
  }
}

Boundary& StepMachine::boundary(const Hop& hop, bool sending) {
  Local& local = stages_.at(hop.stage);
  const auto& end =
      sending == (hop.direction == Direction::kForward) ? local.downstream : local.upstream;
  if (!end) throw Error(cat("stage ", hop.stage, " has no neighbour on that side"));
  return *end;
}

const Signature& StepMachine::receives(const Hop& hop) {
  return *boundary(hop, false).receives(hop.direction, hop.microbatch);
}

bool StepMachine::receives_alike(const Hop& hop) {
  return hop.direction == Direction::kForward && boundary(hop, false).receives_alike();
}

const Crossing& StepMachine::arrival(const Hop& hop) {
  return *boundary(hop, false).arrival(hop.direction, hop.microbatch);
}

std::string StepMachine::take_out_of_band(const Hop& hop) {
  return boundary(hop, false).take_out_of_band(hop.direction, hop.microbatch);
}

void StepMachine::send_out_of_band(const Hop& hop, std::string_view bytes) {
  boundary(hop, true).send_out_of_band(hop.direction, bytes);
}

const Crossing& StepMachine::send(const Hop& hop, Payload payload) {
  return *stopping_on_error([&] {
    Boundary& end = boundary(hop, true);
    if (end.forecast() == nullptr) throw Error("a stage ran before it had received anything");
    if (hop.direction == Direction::kForward) {
      const Prediction& expected = end.forecast()->microbatches.at(hop.microbatch);
      forecaster(hop.stage).guard(expected, payload);
      if (mode() == StepMode::kShadow && expected.exact()) {
        const auto fault = check_outputs(hop.stage, "the plan says", expected.payload, payload);
        if (fault) shadow_.disagree(*fault);
      }
    }
    const int64_t corrections = end.record().corrections;
    const Crossing& crossing = end.send(hop.direction, hop.microbatch, std::move(payload));
    if (context_.captured && carries_ && end.peer() != links_->rank() &&
        end.record().corrections > corrections) {
      throw Error(
          cat("boundary ", end.record().boundary, " was forecast wrongly, and a step in a ",
              "CUDA graph cannot be corrected; run a step with these shapes before capturing"));
    }
    // In shadow mode the trainer moves the tensor, but the receiver still counts the message.
    for (const Route route : crossing.routes) {
      if (route == Route::kOutOfBand && !carries_ && end.peer() != links_->rank())
        send_out_of_band(hop, "");
    }
    return &crossing;
  });
}

std::vector<BoundaryRecord> StepMachine::boundaries() const {
  std::vector<BoundaryRecord> records;
  for (const auto& [index, local] : stages_) {
    if (local.downstream) records.push_back(local.downstream->record());
  }
  return records;
}

StepRecord StepMachine::complete(StepRecord record) {
  reporter_.fill(record);
  record.training = context_.training;
  record.mode = mode();
  if (!context_.config.forecasts()) return record;
  record.cache = setup_.plan ? CacheOutcome::kPlan : CacheOutcome::kHit;
  for (auto& [index, local] : stages_) {
    record.traces += local.forecaster.traces().count();
    if (!local.forecaster.miss().empty()) record.cache = CacheOutcome::kMiss;
  }
  record.boundaries = boundaries();
  if (mode() == StepMode::kShadow)
    record.shadow = shadow_.conclude(record, context_.opening, !setup_.late_inputs);
  return record;
}

}  // namespace preshape
