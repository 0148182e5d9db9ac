// What a StepMachine tells people and files: log lines, the report, the plan and the checkpoint.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "pp/protocol/step_machine.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// How long a question to all ranks waits for one that is still in its step.
constexpr std::chrono::seconds kCatchUp(10);
/// In the order of Action.
constexpr std::array kPhases = {"agreement", "cache", "capture", "capture", "connect", "prime"};

std::string first_few(std::vector<std::string> items) {
  if (items.size() > 4) {
    items[3] = cat("and ", items.size() - 3, " more");
    items.resize(4);
  }
  return join(items);
}

}  // namespace

void StepMachine::open_span(const Action& action, Goal goal) {
  const bool in_schedule = goal == Goal::kReceives || goal == Goal::kArrival;
  if (in_schedule && std::holds_alternative<action::Wait>(action)) return;
  if (setup_.settings.report.empty() && mode() != StepMode::kShadow) return;
  span_open_ = true;
  const double now = seconds_now();
  const char* phase = kPhases.at(action.index());
  const bool continues = !spans_.empty() && spans_.back().phase == phase &&
                         now - spans_.back().start - spans_.back().seconds < 1e-3;
  if (!continues) spans_.push_back({phase, now, 0});
}

void StepMachine::close_span() {
  if (std::exchange(span_open_, false)) spans_.back().seconds = seconds_now() - spans_.back().start;
}

std::vector<BoundaryRecord> StepMachine::boundaries() const {
  std::vector<BoundaryRecord> records;
  for (const auto& [index, local] : stages_) {
    if (local.downstream) records.push_back(local.downstream->record());
  }
  return records;
}

StepRecord StepMachine::complete(StepRecord record) {
  record.rank = links_->global_rank(links_->rank());
  record.step = steps_;
  record.training = rules_.training;
  record.mode = mode();
  record.own_seconds -= std::exchange(waited_, 0);
  record.own_seconds -= seconds_in(spans_, "connect") + seconds_in(spans_, "prime");
  record.own_seconds = std::max(record.own_seconds, 0.0);
  std::ranges::move(std::exchange(spans_, {}), std::back_inserter(record.spans));
  if (mode() == StepMode::kPlanned || mode() == StepMode::kShadow) {
    record.cache = setup_.plan ? CacheOutcome::kPlan : CacheOutcome::kHit;
    for (const auto& [index, local] : stages_) {
      record.traces += local.forecaster.traces();
      if (!local.forecaster.miss().empty()) record.cache = CacheOutcome::kMiss;
    }
    record.boundaries = boundaries();
  }
  if (mode() == StepMode::kShadow) record.shadow = shadow_.conclude(record, rules_.opening);
  return record;
}

void StepMachine::send_summary(const std::vector<std::string>& unprimed) {
  std::vector<std::string> misses;
  for (const auto& [index, local] : stages_) {
    const std::string& miss = local.forecaster.miss();
    if (!miss.empty()) misses.emplace_back(cat("stage ", index, " (", printable(miss), ')'));
  }
  const Json summary = {{"misses", misses}, {"unprimed", unprimed}, {"seconds", start_seconds_}};
  links_->send(setup_.stage_ranks[0], {Subject::kSummary}, one_line(summary));
}

std::optional<Action> StepMachine::log_summary() {
  if (!rules_.opening || !leads() || setup_.alone || mode() != StepMode::kPlanned)
    return std::nullopt;
  while (std::ssize(summaries_) < links_->size()) {
    std::optional<std::string> text = links_->take(std::ssize(summaries_), {Subject::kSummary});
    if (!text) return action::Wait{std::ssize(summaries_), "summary"};
    summaries_.push_back(std::move(*text));
  }
  std::vector<std::string> misses;
  std::vector<std::string> unprimed;
  double seconds = 0;
  for (const std::string& text : std::exchange(summaries_, {})) {
    const Json summary = parse_json(text);
    for (const Json& each : summary.at("misses")) each.get_to(misses.emplace_back());
    for (const Json& each : summary.at("unprimed")) each.get_to(unprimed.emplace_back());
    seconds = std::max(seconds, summary.at("seconds").get<double>());
  }
  const size_t count = setup_.stage_ranks.size();
  const std::string outcome = setup_.plan ? cat("hit: the given plan covers ", count, " stages")
                              : misses.empty() ? cat("cache hit for ", count, " stages")
                                               : cat("cache miss for ", first_few(misses));
  log::info(cat(outcome, " in ", std::llround(seconds * 1e3), " ms"));
  if (!unprimed.empty()) log::info(cat("not primed: ", first_few(unprimed)));
  return std::nullopt;
}

void StepMachine::catch_up() {
  const auto deadline = std::chrono::steady_clock::now() + kCatchUp;
  for (int64_t seen = links_->arrivals(); !links_->caught_up(); seen = links_->arrivals()) {
    if (!links_->await(seen, deadline - std::chrono::steady_clock::now())) return;
  }
}

std::string StepMachine::formula_key(int64_t stage, bool training) const {
  return cat("formula/", stage, '/', setup_.stage_ranks.size(), training ? "/train" : "/evaluate");
}

Plan StepMachine::joined_plan(bool training) const {
  if (setup_.plan) return *setup_.plan;
  const std::map<std::string, std::string> board = links_->board();
  std::vector<Case> cases;
  for (int64_t i = 0; i + 1 < std::ssize(setup_.stage_ranks); ++i) {
    const auto found = board.find(formula_key(i, training));
    if (found == board.end()) throw Error(cat("stage ", i, " has not ended a step with preshape"));
    const Json formula = parse_json(found->second);
    if (formula.is_string()) throw Error(formula.get<std::string>());
    cases.push_back(formula.get<Case>());
  }
  return Json(join_cases(cases)).get<Plan>();
}

Plan StepMachine::plan() {
  if (!setup_.plan) catch_up();
  try {
    return joined_plan(rules_.training);
  } catch (const Error& error) {
    throw Error(cat("there is no plan: ", error.what()));
  }
}

void StepMachine::save_plan() {
  if (setup_.settings.save_plan.empty() || !leads() || links_->notices() == saved_at_) return;
  if (mode() != StepMode::kPlanned && mode() != StepMode::kShadow) return;
  // An evaluation step's plan has no gradients, so it never replaces a training step's.
  if (!rules_.training && opened_.contains(true)) return;
  try {
    const std::string text = plan_text(plan());
    if (std::exchange(saved_, text) != text) write_file(setup_.settings.save_plan, text);
  } catch (const Error& error) {
    if (std::exchange(saved_, error.what()) != error.what()) {
      log::warn(cat("PRESHAPE_SAVE_PLAN was not written: ", error.what()));
    }
  }
  saved_at_ = links_->notices();
}

Checkpoint StepMachine::checkpoint() {
  catch_up();
  Checkpoint checkpoint{setup_.plan, shelf_.restored()};
  for (const auto& [key, value] : links_->board()) {
    if (key.starts_with("entry/")) checkpoint.entries[key.substr(6)] = value;
  }
  return checkpoint;
}

}  // namespace preshape
