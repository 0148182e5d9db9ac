#include "pp/protocol/prime/prime_policy.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "pp/protocol/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {

PRESHAPE_JSON_FIELDS(PrimeFacts, forbidden, unforced, first_call, wanted, stock_probes, expected,
                     unexpected, obstacle)

namespace {

PrimeFacts merged(const std::vector<std::string>& texts) {
  Json all = PrimeFacts();
  for (const std::string& text : texts) {
    const Json facts = parse_json(text);
    for (const auto& [name, holds] : facts.items()) {
      if (holds != false && holds != Json("")) all.at(name) = holds;
    }
  }
  return all.get<PrimeFacts>();
}

/// The sizes that a boundary's sizes may be proportional to.
std::vector<int64_t> scales(const Shapes& inputs) {
  std::vector<int64_t> found;
  for (const auto& shape : inputs) {
    found.insert(found.end(), shape.begin(), shape.end());
    found.push_back(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  }
  return found;
}

/// Whether one formula can explain two replicas' forecasts. Their batches may differ in size, so a
/// size may differ by the same factor as one of the first stage's sizes.
bool same_formula(const Payload& ours, const std::vector<int64_t>& our_scales,
                  const Payload& theirs, const std::vector<int64_t>& their_scales) {
  const auto same_size = [&](__int128 our, __int128 their) {
    for (size_t i = 0; i < std::min(our_scales.size(), their_scales.size()); ++i) {
      if (our_scales[i] > 0 && our * their_scales[i] == their * our_scales[i]) return true;
    }
    return our == their;
  };
  const auto same_shape = [&](const BoundTensor& left, const BoundTensor& right) {
    return std::ranges::equal(left.shape, right.shape, same_size);
  };
  return same_but_sizes(ours, theirs) &&
         std::ranges::equal(ours.tensors, theirs.tensors, same_shape);
}

std::string types_text(const Signature& tensors) {
  std::vector<std::string> texts;
  for (const BoundTensor& tensor : tensors) texts.push_back(describe(tensor));
  return join(texts);
}

/// Fills in `prime` from the forecast. Returns false if that does not give valid inputs.
bool use_forecast(const StageStep& step, const Prediction& received, action::Prime& prime) {
  if (!received.known() || (step.lazy && step.index > 0)) return false;
  const Signature& tensors = received.payload.tensors;
  prime.received = received.payload;
  prime.integers.resize(tensors.size());
  if (prime.uses_sample) return types_text(*step.sample) == types_text(tensors);
  const StageInputs inputs = all_inputs(received.payload, step.given_for(prime.microbatch));
  const InputProfile* valid = step.history->valid_values(inputs, tensors);
  if (valid) std::ranges::transform(valid->ranges, prime.integers.begin(), &ValueRange::least);
  return valid || std::ranges::none_of(tensors, holds_integers);
}

}  // namespace

PrimeFacts PrimeFacts::of(const Step& step, Priming setting) {
  PrimeFacts facts{.forbidden = setting == Priming::kNever,
                   .unforced = setting != Priming::kAlways,
                   .stock_probes = step.stock_probes,
                   .expected = step.told_probe == true,
                   .unexpected = step.told_probe == false,
                   .obstacle = printable(step.prime_obstacle)};
  for (const StageStep& stage : step.stages) {
    if (stage.history->has_run(step.training)) continue;
    facts.first_call = true;
    facts.wanted = facts.wanted || stage.slow_at_first || !facts.unforced;
  }
  return facts;
}

// Each rank takes about the same share of the first step's extra time, and priming overlaps them.
std::string priming_advice(double first_seconds, double second_seconds, int64_t ranks,
                           const std::string& obstacle) {
  const double extra = std::max(first_seconds - second_seconds, 0.0) * 1e3;
  const std::string cost =
      cat("the first step took ", std::llround(extra), " ms longer than the second");
  if (!obstacle.empty()) return cat(cost, ", and this job cannot be primed: ", printable(obstacle));
  return cat(cost, "; PRESHAPE_PRIME=1 starts all stages at once, which would save up to about ",
             std::llround(extra - (extra / static_cast<double>(ranks))), " ms");
}

void PrimePolicy::begin(const Step& step, const StepContext& context) {
  // A trainer that resets the schedule on every rank may expect a probe in a later step too.
  deciding_ = context.config.mode == StepMode::kPlanned &&
              (context.opening || (step.stock_probes && step.told_probe == true));
  if (deciding_) facts_ = PrimeFacts::of(step, setup_->settings.prime);
  captured_ = context.captured;
  opening_ = context.opening;
  primes_all_ = compares_forecasts_ = asks_replicas_ = false;
  state_.reset();
  replicas_.reset();
  round_.reset();
  turns_.clear();
  remaining_.clear();
}

std::optional<Action> PrimePolicy::decide() {
  if (!deciding_) return std::nullopt;
  if (asks_replicas_ && !replicas_) return action::Compare{one_line(facts_)};
  if (!round_) round_.emplace(*links_, one_line(replicas_ ? merged(*replicas_) : facts_));
  if (const auto rank = round_->missing()) return action::Wait{*rank, "agreement"};
  facts_ = merged(round_->messages());
  round_.reset();
  // Replicas may start a schedule at different steps, unless a probe would have joined them.
  if (facts_.may_prime() && !std::exchange(asks_replicas_, true)) return decide();
  deciding_ = false;
  replicas_.reset();
  forced_ = !facts_.unforced;
  // A replay of a CUDA graph would repeat the priming.
  primes_all_ = compares_forecasts_ = facts_.primes() && !captured_;
  restores_alike_ = primes_all_ && !forced_ && !facts_.expected && !setup_->rehearsed_stage;
  if (primes_all_) remaining_.emplace_back(action::FinishPriming{});
  // A trainer with no probe gets priming_advice() instead, once there are times to go by.
  const bool advised_later = setup_->late_inputs && !forced_;
  if (links_->rank() == setup_->stage_ranks[0] && !setup_->rehearsed_stage && facts_.wanted &&
      !facts_.forbidden && !facts_.primes() && !advised_later) {
    log::info(cat("not primed: ", why_not()));
  }
  return std::nullopt;
}

std::string PrimePolicy::why_not() const {
  if (facts_.primes()) return "";
  if (facts_.forbidden) return "PRESHAPE_PRIME=0";
  if (!facts_.obstacle.empty()) return facts_.obstacle;
  if (setup_->late_inputs) return "the trainer has no probe, so only PRESHAPE_PRIME=1 primes it";
  if (!facts_.wanted) return "the stages are eager and on the CPU, so they need no priming";
  if (facts_.unexpected && facts_.stock_probes)
    return "a rank has told the trainer that no probe is coming";
  return "PyTorch would run no probe here, as when shapes are declared; PRESHAPE_PRIME=1 primes "
         "the stages anyway";
}

bool PrimePolicy::meet_new_shape(const DynamicDims& dims) {
  if (primes_all_ || (forced_ && !captured_)) return true;
  if (!opening_ && dims.any_varies() && links_->rank() == setup_->stage_ranks[0] &&
      setup_->settings.varying_dims.empty() && !std::exchange(has_advised_, true)) {
    log::info(
        "an input size has changed, so this step compiles stage after stage; set "
        "PRESHAPE_VARYING_DIMS (1 for the length) to compile for all sizes in the first step");
  }
  return false;
}

void PrimePolicy::add(const StageStep& step, const DynamicDims& dims) {
  if (primes_all_) {
    Turn& turn = turns_.emplace_back();
    turn.prime = {.stage = step.index,
                  .uses_sample = step.sample && !step.history->has_run(),
                  .replaces_probe = facts_.stock_probes,
                  .forced = forced_,
                  .restores = !facts_.expected};
    turn.sample = step.sample;
    turn.on_forecast = use_forecast(step, dims.received(0), turn.prime);
    if (step.index > 0) first_inputs_ = dims.first_inputs();
  }
  if (!forced_ || !step.compiled || setup_->late_inputs) return;
  // Replicas may meet new shapes in different steps, so each of these runs stands alone.
  for (const int64_t m : dims.fresh()) {
    action::Prime prime{step.index, m};
    prime.forced = true;
    prime.with_replicas = false;
    if ((primes_all_ && m == 0) || !use_forecast(step, dims.received(m), prime)) continue;
    remaining_.emplace_back(std::move(prime));
    remaining_.emplace_back(action::FinishPriming{});
  }
}

// A replica with a stale cache would run collectives of another size than the others.
std::optional<Action> PrimePolicy::compare_forecasts() {
  const std::vector<int64_t> ours = scales(first_inputs_);
  if (!replicas_) {
    Json forecasts = Json::array();
    for (const Turn& turn : turns_)
      forecasts.push_back(turn.on_forecast ? Json(turn.prime.received) : Json());
    return action::Compare{one_line({{"scales", ours}, {"forecasts", forecasts}})};
  }
  for (const std::string& text : *replicas_) {
    const Json replica = parse_json(text);
    const auto theirs = replica.at("scales").get<std::vector<int64_t>>();
    const auto forecasts = replica.at("forecasts").get<std::vector<std::optional<Payload>>>();
    for (size_t i = 0; i < std::min(turns_.size(), forecasts.size()); ++i) {
      Turn& turn = turns_[i];
      turn.on_forecast = turn.on_forecast && forecasts[i] &&
                         same_formula(*turn.prime.received, ours, *forecasts[i], theirs);
    }
  }
  compares_forecasts_ = false;
  return std::nullopt;
}

void PrimePolicy::primed(const std::optional<Payload>& outputs,
                         const std::vector<int64_t>& integers) {
  if (turns_.empty()) return;
  const int64_t stage = turns_.front().prime.stage;
  turns_.pop_front();
  send(stage, outputs, integers, false);
}

void PrimePolicy::send(int64_t stage, const std::optional<Payload>& outputs,
                       const std::vector<int64_t>& integers, bool is_guess) {
  if (stage + 1 == std::ssize(setup_->stage_ranks)) return;
  const Json message = {
      {"step", links_->steps()}, {"outputs", outputs}, {"integers", integers}, {"guess", is_guess}};
  links_->send(setup_->stage_ranks[stage + 1], {Subject::kPrimed, stage}, one_line(message));
}

std::optional<Json> PrimePolicy::hear(int64_t rank, Topic topic) {
  while (const auto text = links_->take(rank, topic)) {
    // The messages of earlier steps were not needed then.
    if (Json message = parse_json(*text); message.at("step") == links_->steps()) return message;
  }
  return std::nullopt;
}

std::optional<Action> PrimePolicy::take_turn(Turn& turn) {
  action::Prime& prime = turn.prime;
  if (turn.on_forecast) return prime;
  // A rehearsed stage has no neighbour that primes, and compiles in its first microbatch instead.
  if (setup_->rehearsed_stage) {
    turns_.pop_front();
    return next();
  }
  const int64_t rank = setup_->stage_ranks.at(prime.stage - 1);
  const std::optional<Json> message = hear(rank, {Subject::kPrimed, prime.stage - 1});
  if (!message) return action::Wait{rank, "priming", prime.stage};
  auto outputs = message->at("outputs").get<std::optional<Payload>>();
  if (message->at("guess").get<bool>()) {
    send(prime.stage, outputs, {}, true);
    turn.on_forecast = true;
    prime.integers.assign(outputs.value().tensors.size(), 0);
    prime.received = std::move(outputs);
    return prime;
  }
  if (outputs && prime.uses_sample && types_text(*turn.sample) != types_text(outputs->tensors)) {
    throw Error(cat("stage ", prime.stage, " receives ", types_text(outputs->tensors),
                    ", but prime_inputs has ", types_text(*turn.sample)));
  }
  prime.received = std::move(outputs);
  message->at("integers").get_to(prime.integers);
  return prime;
}

std::optional<Action> PrimePolicy::restore() {
  auto& [changed, restorable, heard] = state_.value();
  if (restores_alike_ && !heard) {
    links_->broadcast(one_line({{"step", links_->steps()}, {"restorable", restorable}}),
                      Subject::kRestorable);
    heard = 0;
  }
  // A rank that has nothing to restore waits for no other.
  for (; heard && changed && restorable && *heard < links_->size(); ++*heard) {
    const std::optional<Json> message = hear(*heard, {Subject::kRestorable});
    if (!message) return action::Wait{*heard, "priming"};
    restorable = message->at("restorable").get<bool>();
  }
  const State state = *std::exchange(state_, std::nullopt);
  if (state.changed && state.restorable) return action::Restore{};
  if (state.changed) log::debug("the stages' state stays as priming left it, as after a probe");
  return std::nullopt;
}

std::optional<Action> PrimePolicy::next() {
  if (auto action = compares_forecasts_ ? compare_forecasts() : std::nullopt) return action;
  if (!turns_.empty()) return take_turn(turns_.front());
  if (auto action = state_ ? restore() : std::nullopt) return action;
  if (remaining_.empty()) return std::nullopt;
  std::optional<Action> action = std::move(remaining_.front());
  remaining_.pop_front();
  return action;
}

}  // namespace preshape
