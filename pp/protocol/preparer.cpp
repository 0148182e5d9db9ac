// Whether and how a stage is primed. Which of its sizes vary is in preparer_sizes.cpp.
#include "pp/protocol/preparer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "shape_infer/support/text.h"

namespace preshape {

bool Preparer::is_known(int64_t microbatch) const {
  return received_[microbatch].exact() && !received_[microbatch].payload.has_values();
}

const Brief& Preparer::assess(const Forecast* incoming) {
  brief_ = {};
  compiles_ = incoming && incoming->compiles;
  fresh_.clear();
  varying_.clear();
  cued_.clear();
  ranges_.clear();
  if (!rules_->prepares() || !step().warmth) return brief_;
  brief_.later = warmth().has_run();
  brief_.effects = step().compiled;
  if (const Predictor* known = stage_->predictor(); known && !warmth().has_run(rules_->training)) {
    warmth().inherit(rules_->training, known->habits());
  }
  received_ = incoming ? incoming->microbatches : std::vector(rules_->microbatches, kNothing);
  inputs_.clear();
  bool news = compiles_ || !warmth().has_run(rules_->training);
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    inputs_.push_back(all_inputs(received_[m].payload, stage_->given(m)));
    if (news || !rules_->terms.compiles || (m > 0 && inputs_[m] == inputs_[m - 1])) continue;
    news = is_known(m) && !warmth().compilations.covers(setting(), inputs_[m]);
  }
  if (!news) return brief_;

  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    varying_.push_back(rules_->terms.compiles ? varying_dimensions(m, incoming) : Dimensions());
    Sizes& sizes = brief_.varying.emplace_back();
    if (incoming && !incoming->varying.empty()) sizes = incoming->varying.at(m);
    for (const auto& [i, d] : varying_[m]) sizes.insert(inputs_[m].tensors[i].shape[d]);
    std::erase_if(sizes, [](int64_t size) { return size < 2; });
  }
  find_fresh();
  // Only the first stage may say so, since then every rank hears it.
  if (!incoming) compiles_ = rules_->terms.compiles && is_fresh();
  for (const int64_t m : due()) {
    brief_.effects = brief_.effects || needs_findings(m);
    brief_.examined = brief_.examined || needs_findings(m);
  }
  brief_.examined =
      brief_.examined || (is_fresh() && step().compiled && !varying_[fresh_[0]].empty());
  return brief_;
}

void Preparer::find_fresh() {
  // The compiler could tie a length to another size that happens to equal it.
  const auto collides = [&](int64_t m) {
    if (step().has_sample) return m != 0;
    const Shapes shapes = inputs_[m].shapes();
    for (size_t i = 0; i < shapes.size(); ++i) {
      for (size_t d = 0; d < shapes[i].size(); ++d) {
        if (!varying_[m].contains({i, d}) && brief_.varying[m].contains(shapes[i][d])) return true;
      }
    }
    return false;
  };
  std::vector<int64_t> order(rules_->microbatches);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int64_t m) { return std::pair(!is_known(m), collides(m)); });
  Compilations expected = warmth().compilations;
  for (const int64_t m : order) {
    const bool first_call = fresh_.empty() && !warmth().has_run(rules_->training);
    if (first_call || (is_known(m) && !expected.covers(setting(), inputs_[m]))) fresh_.push_back(m);
    if (is_known(m)) expected.add(setting(), inputs_[m], brief_.varying[m]);
  }
}

std::vector<int64_t> Preparer::due() const {
  if (!step().slow_at_first || !is_fresh()) return {};
  if (step().compiled) return fresh_;
  const bool first_call = rules_->opening && !warmth().has_run(rules_->training);
  return first_call ? std::vector{fresh_[0]} : std::vector<int64_t>();
}

// After a schedule's first priming, a rank primes without asking those that share its stage.
bool Preparer::needs_findings(int64_t microbatch) const {
  const bool forced = setup_->settings.prime == Priming::kAlways;
  return is_first(microbatch) ? !forced && !step().stock_probes : !forced || !setup_->whole_job;
}

std::optional<Action> Preparer::examine() {
  const std::vector<int64_t> primed = due();
  for (const int64_t m : fresh_) {
    const bool effects = std::ranges::count(primed, m) > 0 && needs_findings(m);
    if (!is_known(m) || !(effects || (step().compiled && !varying_[m].empty()))) continue;
    if (auto action = stage_->examine(m, received_[m].payload, effects)) return action;
  }
  return std::nullopt;
}

std::string Preparer::obstacle(int64_t microbatch) const {
  if (!is_known(microbatch)) return "its inputs are not known yet";
  const Signature& tensors = received_[microbatch].payload.tensors;
  if (std::ranges::any_of(tensors, holds_integers) &&
      !(step().has_sample && is_first(microbatch)) &&
      !warmth().valid_values(inputs_[microbatch], tensors)) {
    return "it receives integers, and no valid ones are known yet: see prime_inputs";
  }
  if (!needs_findings(microbatch)) return "";
  const Predictor* predictor = stage_->predictor();
  const Case* found =
      predictor ? predictor->examined(predictor->canonical(inputs_[microbatch]), brief_.later)
                : nullptr;
  const bool forced = setup_->settings.prime == Priming::kAlways;
  if (found ? found->communicates && !is_first(microbatch) : forced) {
    return "it may run collectives, with ranks that have met no new shape";
  }
  if (forced || (found && found->effects == "")) return "";
  return cat("PyTorch would not probe it, and ",
             found ? cat("its forward changes ", found->effects.value_or(""))
                   : "no trace shows that its forward changes nothing",
             "; PRESHAPE_PRIME=1 primes it");
}

std::string Preparer::choose(action::Prime& prime) {
  if (varying_.empty()) return "";
  for (int64_t m = 0; m < rules_->microbatches; ++m) cued_.push_back(dynamic_sizes(m));
  prime.cues.push_back({step().index, cued_, step().index > 0 && step().slow_at_first});
  std::string reason;
  for (const int64_t m : due()) {
    if (std::string why = obstacle(m); !why.empty()) {
      if (reason.empty()) reason = std::move(why);
      continue;
    }
    const Payload& received = received_[m].payload;
    std::vector<int64_t> values(received.tensors.size());
    if (const Habit* valid = warmth().valid_values(inputs_[m], received.tensors)) {
      std::ranges::transform(valid->ranges, values.begin(), &ValueRange::least);
    }
    prime.rehearsals.push_back({step().index, m, !is_first(m), received, std::move(values)});
    warmth().compilations.add(setting(), inputs_[m], cued_[m]);
  }
  warmth().begin(rules_->training);
  return reason;
}

std::string Preparer::outlook() const {
  if (setup_->settings.prime == Priming::kNever) return "PRESHAPE_PRIME=0";
  if (!step().slow_at_first || !is_fresh())
    return "it is eager and on the CPU, so it needs no priming";
  return obstacle(fresh_[0]);
}

void Preparer::learn(const Boundary* upstream) {
  if (!rules_->prepares() || !step().warmth) return;
  std::vector<StageInputs> met;
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    const Payload* received = upstream ? upstream->activations(m) : &kNothing.payload;
    if (received == nullptr) continue;
    StageInputs inputs = all_inputs(*received, stage_->given(m));
    if (m == 0 && !ranges_.empty() && ranges_.size() == received->tensors.size()) {
      warmth().observe(rules_->training, inputs, received->tensors, ranges_);
    }
    if (!rules_->terms.compiles || (!met.empty() && inputs == met.back())) continue;
    warmth().compilations.add(setting(), inputs, cued_.empty() ? Sizes() : cued_[m]);
    met.push_back(std::move(inputs));
  }
  if (rules_->terms.compiles) warmth().observe(rules_->training, met);
  Predictor* predictor = stage_->predictor();
  const std::pair<const Predictor*, int64_t> now(predictor, warmth().changes());
  if (predictor && std::exchange(remembered_, now) != now) {
    predictor->remember(warmth().habits(rules_->training));
  }
}

}  // namespace preshape
