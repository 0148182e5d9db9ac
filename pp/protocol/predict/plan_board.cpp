#include "pp/protocol/predict/plan_board.h"

#include <utility>

#include "pp/protocol/predict/plans.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// How long a question to all ranks waits for one that is still in its step.
constexpr std::chrono::duration<double> kCatchUp(10);
constexpr std::string_view kEntries = "entry/";

}  // namespace

PlanBoard::~PlanBoard() {
  if (!prefix_.empty()) links_->retire(prefix_);
}

void PlanBoard::open(int64_t schedule) { prefix_ = cat("formula/", schedule, '/'); }

std::string PlanBoard::key(int64_t stage, bool training) const {
  return cat(prefix_, stage, training ? "/train" : "/evaluate");
}

void PlanBoard::post_entry(const CacheKey& key, const StageEntry& entry) {
  links_->post(cat(kEntries, key.id()), entry_text(entry, key.label, key.id()), true);
}

void PlanBoard::post_formula(int64_t stage, bool training, const Json& formula, bool urgent) {
  links_->post(key(stage, training), one_line(formula), urgent);
}

void PlanBoard::catch_up() {
  const auto deadline = std::chrono::steady_clock::now() + kCatchUp;
  for (int64_t seen = links_->arrivals(); !links_->caught_up(); seen = links_->arrivals()) {
    if (!links_->await(seen, deadline - std::chrono::steady_clock::now())) return;
  }
}

Plan PlanBoard::joined(bool training) const try {
  if (setup_->plan) return *setup_->plan;
  const std::map<std::string, std::string> board = links_->board();
  std::vector<Case> cases;
  for (int64_t i = 0; i + 1 < std::ssize(setup_->stage_ranks); ++i) {
    const auto found = board.find(key(i, training));
    if (found == board.end()) throw Error(cat("stage ", i, " has not ended a step with preshape"));
    const Json formula = parse_json(found->second);
    if (formula.is_string()) throw Error(formula.get<std::string>());
    cases.push_back(formula.get<Case>());
  }
  return Json(join_cases(cases)).get<Plan>();
} catch (const Error& error) {
  throw Error(cat("there is no plan: ", error.what()));
}

Plan PlanBoard::plan(bool training) {
  catch_up();
  return joined(training);
}

Checkpoint PlanBoard::checkpoint(std::map<std::string, std::string> restored) {
  catch_up();
  for (const auto& [key, value] : links_->board()) {
    if (key.starts_with(kEntries)) restored[key.substr(kEntries.size())] = value;
  }
  return {setup_->plan, std::move(restored)};
}

std::optional<Action> PlanBoard::save_plan(bool training) {
  if (setup_->settings.save_plan.empty() || links_->notices() == saved_at_) return std::nullopt;
  if (!waiting_since_) waiting_since_ = seconds_now();
  if (!setup_->plan && !links_->caught_up() && seconds_now() - *waiting_since_ < kCatchUp.count()) {
    return action::Wait{links_->rank(), "plan"};
  }
  waiting_since_.reset();
  try {
    const std::string text = plan_text(joined(training));
    if (std::exchange(saved_, text) != text) write_file(setup_->settings.save_plan, text);
  } catch (const Error& error) {
    if (std::exchange(saved_, error.what()) != error.what()) {
      log::warn(cat("PRESHAPE_SAVE_PLAN was not written: ", error.what()));
    }
  }
  saved_at_ = links_->notices();
  return std::nullopt;
}

}  // namespace preshape
