// The course of a step. What the machine tells people and files is in step_machine_reports.cpp.
#include "pp/protocol/step_machine.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using Seconds = std::chrono::duration<double>;

/// How long a step waits for traces that only spare it headers.
constexpr double kPatienceSeconds = 5;
constexpr Seconds kSlice(0.1);

void start_patience(StepRules& rules) {
  rules.deadline = std::chrono::steady_clock::now() +
                   std::chrono::duration_cast<std::chrono::nanoseconds>(rules.patience);
}

}  // namespace

StepMachine::StepMachine(std::shared_ptr<ControlLinks> links, Setup setup)
    : links_(std::move(links)),
      setup_(std::move(setup)),
      shelf_(setup_.settings.cache_dir, links_->global_rank(links_->rank())) {
  const std::vector<int64_t>& ranks = setup_.stage_ranks;
  try {
    if (!setup_.plan && !setup_.settings.plan.empty())
      setup_.plan = load_plan(setup_.settings.plan);
    if (setup_.plan && setup_.plan->boundaries.size() + 1 != ranks.size()) {
      throw Error(cat("the plan has ", setup_.plan->boundaries.size() + 1,
                      " stages, but the pipeline has ", ranks.size()));
    }
    for (int64_t i = 0; i < std::ssize(ranks); ++i) {
      if (ranks[i] != links_->rank() || setup_.alone.value_or(i) != i) continue;
      Local& local = stages_.emplace(i, Local{{i, setup_, rules_, shelf_}}).first->second;
      local.preparer.emplace(local.forecaster, setup_, rules_);
      if (i > 0) local.upstream.emplace(*links_, i - 1, ranks[i - 1]);
      if (i + 1 < std::ssize(ranks)) local.downstream.emplace(*links_, i, ranks[i + 1]);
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
    joining_.reset();
    if (phase_ == Phase::kIdle) throw;
    for (auto& [index, local] : stages_) {
      if (local.downstream) local.downstream->refuse(refusal.what());
    }
    end_step();
    throw;
  } catch (const Error& error) {
    links_->abort(error.what());
    throw;
  }
}

std::optional<Action> StepMachine::join() {
  if (schedule_ != 0) return std::nullopt;
  if (!joining_) joining_.emplace(*links_, setup_);
  if (const auto rank = joining_->missing()) return action::Wait{*rank, "agreement"};
  rules_.terms = joining_->terms();
  joining_.reset();
  schedule_ = links_->new_schedule();
  return std::nullopt;
}

void StepMachine::begin(Step step) {
  if (const std::string failure = links_->failure(); !failure.empty()) throw Error(failure);
  if (schedule_ == 0) throw Error("a step cannot begin before the ranks have joined");
  // A replay sends no forecast, so neighbours that disagree on capturing would later hang.
  const std::string name =
      cat(step.training ? "a training" : "an evaluation", " step of ", step.microbatches,
          " microbatches (step ", links_->steps() + 1, ", schedule ", schedule_, ')',
          step.captured ? " in a CUDA graph" : "");
  if (phase_ == Phase::kIdle || name != step_name_) {
    phase_ = Phase::kForecast;
    step_name_ = name;
    compiles_ = false;
    for (auto& [index, local] : stages_) {
      local.forecast = local.assessed = false;
      if (local.upstream) local.upstream->reset();
      if (local.downstream) local.downstream->reset();
    }
  }
  began_ = seconds_now();
  rules_.training = step.training;
  rules_.captured = step.captured;
  rules_.microbatches = step.microbatches;
  rules_.opening = !opened_.contains(step.training);
  rules_.bound = std::exchange(bound_, std::nullopt);
  if (mode() != StepMode::kPlanned) rules_.bound.reset();
  const bool patient = rules_.terms.strict || (rules_.opening && rules_.terms.primes);
  // The ranks that wait for this one must never be brought to their time-out.
  const double most = setup_.timeout_seconds / 2;
  rules_.patience = Seconds(patient ? most : std::min(kPatienceSeconds, most / 2));
  start_patience(rules_);
  carries_ = mode() == StepMode::kPlanned;
  if (mode() == StepMode::kStock || mode() == StepMode::kFallback) {
    phase_ = Phase::kConnect;
    return;
  }
  stopping_on_error([&] {
    for (StageStep& each : step.stages) stage(each.index).begin(std::move(each));
  });
}

void StepMachine::abandon() {
  const auto touched = [](const auto& item) {
    const Local& local = item.second;
    return (local.upstream && local.upstream->touched()) ||
           (local.downstream && local.downstream->touched());
  };
  close_span();
  if (phase_ != Phase::kIdle && (!carries_ || std::ranges::any_of(stages_, touched))) end_step();
}

void StepMachine::end_step() {
  // Whether a step is an opening one must be the same on all ranks, whatever became of it here.
  if (phase_ >= Phase::kRun) opened_.insert(rules_.training);
  phase_ = Phase::kIdle;
  round_.reset();
  links_->end_step();
}

std::optional<Action> StepMachine::pass_guess_on(Local& local) {
  const std::optional<Forecast> guess = local.upstream->take_guess();
  if (!guess) return std::nullopt;
  if (local.downstream) local.downstream->announce(*guess);
  local.forecaster.set_brief(local.preparer->assess(&*guess));
  return local.forecaster.trace_ahead(*guess);
}

std::optional<Action> StepMachine::forecast(Local& local) {
  const Forecast* incoming = local.upstream ? local.upstream->forecast() : nullptr;
  if (!std::exchange(local.assessed, true)) {
    local.forecaster.set_brief(local.preparer->assess(incoming));
    if (local.preparer->compiles() && !std::exchange(compiles_, true) && rules_.terms.primes) {
      rules_.patience = Seconds(setup_.timeout_seconds / 2);
      start_patience(rules_);
    }
  }
  Forecast outgoing{step_name_};
  std::optional<Action> action = local.forecaster.forecast(incoming, outgoing);
  if (action) {
    outgoing = {
        .step = step_name_, .microbatches = local.forecaster.guess(incoming), .guess = true};
  }
  if (local.downstream && !outgoing.microbatches.empty()) {
    local.preparer->pass_on(outgoing);
    local.downstream->announce(std::move(outgoing));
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

std::optional<Action> StepMachine::prime() {
  for (auto& [index, local] : stages_) {
    if (auto action = local.forecast ? local.preparer->examine() : std::nullopt) return action;
  }
  phase_ = Phase::kRun;
  if (mode() != StepMode::kPlanned) return std::nullopt;
  action::Prime prime{rules_.opening};
  std::vector<std::string> unprimed;
  for (auto& [index, local] : stages_) {
    const std::string why = local.forecast ? local.preparer->choose(prime) : "";
    if (!why.empty()) unprimed.push_back(cat("stage ", index, " (", why, ')'));
  }
  if (rules_.captured) {
    // Each replay would prime again, and the host cannot read what has not run yet.
    prime.rehearsals.clear();
    for (Cue& cue : prime.cues) cue.reads_ranges = false;
  }
  if (rules_.opening) {
    send_summary(unprimed);
    return prime;
  }
  if (!unprimed.empty()) log::debug(cat("not primed for a new shape: ", preshape::join(unprimed)));
  return prime.cues.empty() ? std::nullopt : std::optional<Action>(std::move(prime));
}

std::optional<Action> StepMachine::start() {
  const bool shadow = mode() == StepMode::kShadow;
  if (phase_ == Phase::kForecast) {
    // The forecast for a rank's first stage says whether this is a step in which to prime.
    if (auto action = pass_forecasts_on(rules_.terms.compiles ? 1 : 0)) return action;
    if (rules_.opening || shadow || compiles_) {
      if (auto action = pass_forecasts_on(stages_.size())) return action;
    }
    start_seconds_ = seconds_now() - began_;
    phase_ = shadow && setup_.rigid_round ? Phase::kShadowRound : Phase::kConnect;
  }
  if (phase_ == Phase::kShadowRound) {
    if (!round_) {
      std::string obstacle;
      for (auto& [index, local] : stages_) {
        if (!local.downstream || !obstacle.empty()) continue;
        obstacle = shadow_.stock_obstacle(local.forecaster, *local.downstream->forecast(),
                                          rules_.training);
      }
      round_.emplace(*links_, obstacle);
    }
    if (const auto rank = round_->missing()) return action::Wait{*rank, "forecast"};
    carries_ = shadow_.decide(round_->messages(), leads());
    round_.reset();
    phase_ = Phase::kConnect;
  }
  if (phase_ == Phase::kConnect) {
    phase_ = Phase::kPrime;
    if ((carries_ || !setup_.rigid_round) && !std::exchange(connected_, true)) {
      return action::Connect{};
    }
  }
  return phase_ == Phase::kPrime ? prime() : std::nullopt;
}

std::optional<Action> StepMachine::finish() {
  if (mode() == StepMode::kPlanned || mode() == StepMode::kShadow) {
    if (std::exchange(phase_, Phase::kFinish) != Phase::kFinish) {
      if (!rules_.terms.strict)
        rules_.patience = std::min(rules_.patience, Seconds(kPatienceSeconds));
      start_patience(rules_);
    }
    for (auto& [index, local] : stages_) {
      const auto end = [](const std::optional<Boundary>& each) { return each ? &*each : nullptr; };
      if (auto action = local.forecaster.learn(end(local.upstream), end(local.downstream))) {
        return action;
      }
    }
    if (auto action = log_summary()) return action;
    if (mode() == StepMode::kShadow && rules_.opening) {
      std::vector<const StageStep*> steps;
      steps.reserve(stages_.size());
      for (const auto& [index, local] : stages_) steps.push_back(&local.forecaster.step());
      if (!round_) round_.emplace(*links_, shadow_.costs(steps));
      if (const auto rank = round_->missing()) return action::Wait{*rank, "summary"};
      shadow_.add_up(round_->messages());
    }
    for (auto& [index, local] : stages_) {
      local.preparer->learn(local.upstream ? &*local.upstream : nullptr);
      local.forecaster.publish(*links_, formula_key(index, rules_.training));
    }
  }
  ++steps_;
  end_step();
  save_plan();
  return std::nullopt;
}

std::optional<Action> StepMachine::decide(Goal goal, const Hop& hop) {
  if (goal == Goal::kJoined) return join();
  if (phase_ == Phase::kIdle) throw Error("no step is under way");
  if (goal == Goal::kReady) return start();
  if (goal == Goal::kFinished) return finish();
  if (auto action = pass_forecasts_on(0)) return action;
  Boundary& end = boundary(hop, false);
  if (!stages_.at(hop.stage).forecast) return action::Wait{end.peer(), "forecast", hop.stage};
  const bool known = goal == Goal::kReceives
                         ? end.receives(hop.direction, hop.microbatch) != nullptr
                         : end.arrival(hop.direction, hop.microbatch) != nullptr;
  return known ? std::nullopt : std::optional<Action>(action::Wait{end.peer(), "note"});
}

std::optional<Action> StepMachine::next(Goal goal, const Hop& hop) {
  close_span();
  std::optional<Action> action = stopping_on_error([&] { return decide(goal, hop); });
  if (action) open_span(*action, goal);
  return action;
}

// A forecast may be late because of any rank upstream. One that is only waiting itself says so, and
// gets more time, so that the error comes from the neighbour of the rank that is at fault.
bool StepMachine::has_patience(const action::Wait& wait, double waited) {
  const double limit = setup_.timeout_seconds;
  if (!wait.stage || waited < limit / 2) return waited < limit;
  const std::optional<Boundary>& downstream = stages_.at(*wait.stage).downstream;
  if (downstream && !std::exchange(excused_self_, true)) {
    links_->send(downstream->peer(), {Subject::kExcuse, *wait.stage}, "");
  }
  while (links_->take(wait.rank, {Subject::kExcuse, *wait.stage - 1})) excused_peer_ = true;
  return waited < (excused_peer_ ? 1.5 : 1) * limit;
}

std::optional<Action> StepMachine::pursue(Goal goal, const Hop& hop) {
  while (true) {
    const int64_t seen = links_->arrivals();
    std::optional<Action> action = next(goal, hop);
    const auto* wait = action ? std::get_if<action::Wait>(&*action) : nullptr;
    if (wait == nullptr) {
      waiting_since_.reset();
      excused_self_ = excused_peer_ = false;
      return action;
    }
    const double began = seconds_now();
    if (!waiting_since_) waiting_since_ = began;
    const bool arrived = links_->await(seen, kSlice);
    const double now = seconds_now();
    waited_ += now - began;
    if (arrived) continue;
    if (has_patience(*wait, now - *waiting_since_)) return action;
    const std::string reason = silence(*links_, wait->rank, wait->what, setup_.timeout_seconds);
    links_->abort(reason);
    throw Error(reason);
  }
}

Boundary& StepMachine::boundary(const Hop& hop, bool sending) {
  Local& local = stages_.at(hop.stage);
  return (sending == (hop.direction == Direction::kForward) ? local.downstream : local.upstream)
      .value();
}

const Signature& StepMachine::receives(const Hop& hop) {
  return *boundary(hop, false).receives(hop.direction, hop.microbatch);
}

bool StepMachine::receives_alike(const Hop& hop) {
  const std::vector<Prediction>& all = boundary(hop, false).forecast()->microbatches;
  const auto alike = [&](const Prediction& each) {
    return each.state != BoundaryState::kUnknown && same_types(each.payload, all[0].payload);
  };
  return hop.direction == Direction::kForward && std::ranges::all_of(all, alike);
}

const Crossing& StepMachine::arrival(const Hop& hop) {
  return *boundary(hop, false).arrival(hop.direction, hop.microbatch);
}

std::string StepMachine::take_parcel(const Hop& hop) {
  return boundary(hop, false).take_parcel(hop.direction, hop.microbatch);
}

void StepMachine::send_parcel(const Hop& hop, std::string_view bytes) {
  boundary(hop, true).send_parcel(hop.direction, bytes);
}

const Crossing& StepMachine::send(const Hop& hop, Payload payload) {
  return *stopping_on_error([&] {
    Boundary& end = boundary(hop, true);
    if (end.forecast() == nullptr) throw Error("a stage ran before it had received anything");
    if (hop.direction == Direction::kForward) {
      const Prediction& expected = end.forecast()->microbatches.at(hop.microbatch);
      stage(hop.stage).guard(expected, payload);
      if (mode() == StepMode::kShadow && expected.exact()) {
        const auto fault = check_outputs(hop.stage, "the plan says", expected.payload, payload);
        if (fault) shadow_.disagree(*fault);
      }
    }
    const int64_t corrections = end.record().corrections;
    const Crossing& crossing = end.send(hop.direction, hop.microbatch, std::move(payload));
    if (rules_.captured && carries_ && end.peer() != links_->rank() &&
        end.record().corrections > corrections) {
      throw Error(
          cat("boundary ", end.record().boundary, " was forecast wrongly, and a step in a ",
              "CUDA graph cannot be corrected; run a step with these shapes before capturing"));
    }
    for (const Route route : crossing.routes) {
      if (route == Route::kParcel && !carries_ && end.peer() != links_->rank())
        send_parcel(hop, "");
    }
    return &crossing;
  });
}

}  // namespace preshape
