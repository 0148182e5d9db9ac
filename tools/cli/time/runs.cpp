#include "tools/cli/time/runs.h"

#include <algorithm>
#include <map>
#include <set>

namespace preshape::cli {

Run run_of(const std::vector<StepRecord>& records) {
  std::map<int64_t, std::vector<const StepRecord*>> ranks;
  for (const StepRecord& record : records) ranks[record.rank].push_back(&record);
  Run run;
  for (const StepRecord& record : records) {
    run.compiles += record.compiles;
    for (const BoundaryRecord& boundary : record.boundaries) {
      run.headers += boundary.headers;
      run.corrections += boundary.corrections;
    }
  }
  size_t steps = records.size();
  for (const auto& [rank, own] : ranks) {
    run.first.push_back(*own.front());
    run.warmup_messages += own.front()->warmup_messages;
    if (run.cache != CacheOutcome::kMiss) run.cache = own.front()->cache;
    steps = std::min(steps, own.size());
  }
  std::vector<double> later;
  std::vector<double> slow;
  for (size_t index = 0; index < steps; ++index) {
    double entered = 0;
    double left = 0;
    bool steady = true;
    bool starts_up = index == 0;
    std::vector<int64_t> compiles;
    for (const auto& [rank, own] : ranks) {
      entered = std::max(entered, own[index]->start);
      left = std::max(left, own[index]->start + own[index]->seconds);
      steady = steady && own[index]->step > 1 && own[index]->training == own.front()->training;
      compiles.push_back(own[index]->compiles);
      starts_up = starts_up || own[index]->traces > 0 || own[index]->probe_forwards > 0 ||
                  own[index]->step == 1;
    }
    const bool compiled = std::ranges::max(compiles) > 0;
    if (compiled)
      run.compiled.push_back({static_cast<int64_t>(index) + 1, left - entered, compiles});
    if (compiled || starts_up) slow.push_back(left - entered);
    if (index == 0) {
      run.origin = entered;
      run.first_seconds = left - entered;
    } else if (steady && !compiled) {
      later.push_back(left - entered);
    }
  }
  if (const auto spread = spread_of(later)) {
    run.steady_seconds = spread->median;
    double above = 0;
    for (const double seconds : slow) above += std::max(seconds - spread->median, 0.0);
    run.startup_seconds = above;
  }
  return run;
}

const Run& Series::typical() const {
  std::multimap<double, const Run*> sorted;
  for (const Run& run : runs) sorted.emplace(run.first_seconds, &run);
  return *std::next(sorted.begin(), (std::ssize(sorted) - 1) / 2)->second;
}

std::optional<Spread> spread_of(std::vector<double> values) {
  if (values.empty()) return std::nullopt;
  std::ranges::sort(values);
  const size_t count = values.size();
  return Spread{(values[(count - 1) / 2] + values[count / 2]) / 2, values.front(), values.back()};
}

std::vector<Span> phases_of(const Run& run, const StepRecord& step) {
  const double end = std::max(0.0, step.start - run.origin + step.seconds);
  std::set<double> edges = {0, end};
  for (const Span& span : step.spans) {
    edges.insert(std::clamp(span.start - run.origin, 0.0, end));
    edges.insert(std::clamp(span.start - run.origin + span.seconds, 0.0, end));
  }
  std::vector<Span> phases;
  for (auto left = edges.begin(), right = std::next(left); right != edges.end(); left = right++) {
    const double middle = (*left + *right) / 2;
    const Span* inner = nullptr;
    for (const Span& span : step.spans) {
      const double offset = middle - (span.start - run.origin);
      if (offset >= 0 && offset < span.seconds && (!inner || span.seconds < inner->seconds)) {
        inner = &span;
      }
    }
    const std::string phase = inner ? inner->phase : "waiting";
    if (phases.empty() || phases.back().phase != phase) phases.push_back({phase, *left, 0});
    phases.back().seconds += *right - *left;
  }
  return phases;
}

std::vector<std::string> phase_names(const Comparison& comparison) {
  std::set<std::string> seen;
  for (const Series& series : comparison) {
    if (series.runs.empty()) continue;
    const Run& run = series.typical();
    for (const StepRecord& step : run.first) {
      for (const Span& span : phases_of(run, step)) seen.insert(span.phase);
    }
  }
  std::vector<std::string> names;
  for (const char* name :
       {"probe", "capture", "cache", "agreement", "connect", "prime", "waiting", "compute"}) {
    if (seen.erase(name) != 0) names.emplace_back(name);
  }
  names.insert(names.end(), seen.begin(), seen.end());
  return names;
}

Timeline first_steps(const Comparison& comparison) {
  Timeline timeline{"The first training step of each rank, by phase", "first step",
                    phase_names(comparison)};
  for (const Series& series : comparison) {
    if (series.runs.empty()) continue;
    const Run& run = series.typical();
    Timeline::Panel panel{series.title, run.first_seconds};
    for (const StepRecord& step : run.first) {
      panel.rows.push_back({step.rank});
      for (const Span& span : phases_of(run, step)) {
        panel.rows.back().bars.push_back({span, span.phase});
      }
    }
    timeline.panels.push_back(std::move(panel));
  }
  return timeline;
}

}  // namespace preshape::cli
