#include "pp/protocol/report/step_reporter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// The report's phase for each alternative of Action, in order.
constexpr std::array kPhases = {"agreement", "cache", "capture", "capture", "connect",
                                "agreement", "cache", "prime",   "prime",   "prime"};
static_assert(kPhases.size() == std::variant_size_v<Action>);

std::string first_few(std::vector<std::string> items) {
  if (items.size() > 4) {
    items[3] = cat("and ", items.size() - 3, " more");
    items.resize(4);
  }
  return join(items);
}

}  // namespace

void StepReporter::open_span(const Action& action) {
  span_open_ = true;
  const double now = seconds_now();
  const char* phase = kPhases.at(action.index());
  const bool continues = !spans_.empty() && spans_.back().phase == phase &&
                         now - spans_.back().start - spans_.back().seconds < 1e-3;
  if (!continues) spans_.push_back({phase, now, 0});
}

void StepReporter::close_span() {
  if (std::exchange(span_open_, false)) spans_.back().seconds = seconds_now() - spans_.back().start;
}

void StepReporter::fill(StepRecord& record) {
  record.rank = links_->global_rank(links_->rank());
  record.step = steps_;
  record.own_seconds -= std::exchange(waited_, 0);
  record.own_seconds -= seconds_in(spans_, "connect") + seconds_in(spans_, "prime");
  record.own_seconds = std::max(record.own_seconds, 0.0);
  std::ranges::move(std::exchange(spans_, {}), std::back_inserter(record.spans));
}

void StepReporter::send_summary(const std::map<int64_t, std::string>& misses) {
  std::vector<std::string> texts;
  for (const auto& [stage, miss] : misses) {
    if (!miss.empty()) texts.emplace_back(cat("stage ", stage, " (", printable(miss), ')'));
  }
  const Json summary = {{"misses", texts}, {"seconds", seconds_now() - began_}};
  links_->send(setup_->stage_ranks[0], {Subject::kSummary}, one_line(summary));
}

std::optional<Action> StepReporter::log_summary() {
  while (std::ssize(summaries_) < links_->size()) {
    std::optional<std::string> text = links_->take(std::ssize(summaries_), {Subject::kSummary});
    if (!text) return action::Wait{std::ssize(summaries_), "summary"};
    summaries_.push_back(std::move(*text));
  }
  std::vector<std::string> misses;
  double seconds = 0;
  for (const std::string& text : std::exchange(summaries_, {})) {
    const Json summary = parse_json(text);
    for (const Json& each : summary.at("misses")) each.get_to(misses.emplace_back());
    seconds = std::max(seconds, summary.at("seconds").get<double>());
  }
  const size_t count = setup_->stage_ranks.size();
  const std::string outcome = setup_->plan     ? cat("the given plan covers ", count, " stages")
                              : misses.empty() ? cat("cache hit for ", count, " stages")
                                               : cat("cache miss for ", first_few(misses));
  log::info(cat(outcome, " in ", std::llround(seconds * 1e3), " ms"));
  return std::nullopt;
}

}  // namespace preshape
