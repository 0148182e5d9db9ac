#include "tools/cli/time/summary.h"

#include <algorithm>

#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape::cli {
namespace {

Json spread_json(const std::vector<double>& values) {
  const std::optional<Spread> spread = spread_of(values);
  if (!spread) return {};
  return {{"median", spread->median}, {"min", spread->min}, {"max", spread->max}, {"runs", values}};
}

Json ranks_json(const Run& run, const std::vector<std::string>& names) {
  Json ranks = Json::array();
  for (const StepRecord& step : run.first) {
    Json phases = Json::object();
    for (const std::string& name : names) phases[name] = 0.0;
    for (const Span& span : phases_of(run, step)) {
      phases[span.phase] = phases.at(span.phase).get<double>() + span.seconds;
    }
    ranks.push_back({{"rank", step.rank},
                     {"mode", mode_name(step.mode)},
                     {"cache", outcome_name(step.cache)},
                     {"phases", phases}});
  }
  return ranks;
}

Json compiled_json(const Run& run) {
  Json steps = Json::array();
  for (const CompiledStep& each : run.compiled) {
    steps.push_back({{"step", each.step}, {"seconds", each.seconds}, {"compiles", each.compiles}});
  }
  return steps;
}

Json series_json(const Series& series, const Series& off, const std::vector<std::string>& names) {
  std::vector<double> first, steady, messages, first_speedup, steady_speedup, headers, corrections;
  std::vector<double> startup, compiles;
  for (size_t i = 0; i < series.runs.size(); ++i) {
    const Run& run = series.runs[i];
    first.push_back(run.first_seconds);
    messages.push_back(static_cast<double>(run.warmup_messages));
    if (run.steady_seconds) steady.push_back(*run.steady_seconds);
    if (run.startup_seconds) startup.push_back(*run.startup_seconds);
    compiles.push_back(static_cast<double>(run.compiles));
    headers.push_back(static_cast<double>(run.headers));
    corrections.push_back(static_cast<double>(run.corrections));
    if (i >= off.runs.size()) continue;
    const Run& peer = off.runs[i];
    if (run.first_seconds > 0) first_speedup.push_back(peer.first_seconds / run.first_seconds);
    if (run.steady_seconds > 0 && peer.steady_seconds) {
      steady_speedup.push_back(*peer.steady_seconds / *run.steady_seconds);
    }
  }
  return {{"first_step_seconds", spread_json(first)},
          {"steady_step_seconds", spread_json(steady)},
          {"warmup_messages", spread_json(messages)},
          {"first_step_speedup", spread_json(first_speedup)},
          {"steady_step_speedup", spread_json(steady_speedup)},
          {"startup_seconds", spread_json(startup)},
          {"compiles", spread_json(compiles)},
          {"compiled_steps", series.runs.empty() ? Json::array() : compiled_json(series.typical())},
          {"headers", spread_json(headers)},
          {"corrections", spread_json(corrections)},
          {"cache", series.runs.empty() ? Json() : Json(outcome_name(series.typical().cache))},
          {"ranks", series.runs.empty() ? Json::array() : ranks_json(series.typical(), names)}};
}

std::string spread_text(const Json& spread, std::string (*text)(double)) {
  if (spread.is_null()) return "-";
  const std::string median = text(spread.at("median").get<double>());
  const std::string min = text(spread.at("min").get<double>());
  const std::string max = text(spread.at("max").get<double>());
  return min == max ? median : cat(median, " (", min, " to ", max, ')');
}

Table settings_table(const Json& summary, const Comparison& comparison) {
  Table table = {{""}};
  for (const Series& series : comparison) table[0].push_back(series.name);
  const auto add = [&](const char* title, const char* field, std::string (*text)(double)) {
    table.push_back({title});
    for (const Series& series : comparison) {
      table.back().push_back(spread_text(summary.at(series.name).at(field), text));
    }
  };
  const auto ratio = [](double value) { return fixed(value, 2) + 'x'; };
  add("first step", "first_step_seconds", duration_text);
  add("  speed-up", "first_step_speedup", ratio);
  add("steady step", "steady_step_seconds", duration_text);
  add("  speed-up", "steady_step_speedup", ratio);
  add("start-up cost", "startup_seconds", duration_text);
  const auto count = [](double value) { return fixed(value, 0); };
  add("warm-up messages", "warmup_messages", count);
  add("compiles", "compiles", count);
  add("headers", "headers", count);
  add("corrections", "corrections", count);
  table.push_back({"cache"});
  for (const Series& series : comparison) {
    const Json& cache = summary.at(series.name).at("cache");
    table.back().push_back(cache.is_null() ? "-" : cache.get<std::string>());
  }
  return table;
}

Table phases_table(const Json& summary, const Comparison& comparison) {
  Table table = {{"", "rank"}};
  for (const std::string& name : phase_names(comparison)) table[0].push_back(printable(name));
  for (const Series& series : comparison) {
    for (const Json& rank : summary.at(series.name).at("ranks")) {
      table.push_back({series.name, cat(rank.at("rank").get<int64_t>())});
      for (const auto& [name, seconds] : rank.at("phases").items()) {
        table.back().push_back(seconds.get<double>() > 0 ? duration_text(seconds.get<double>())
                                                         : "-");
      }
    }
  }
  return table;
}

std::string compiled_text(const Comparison& comparison) {
  Table table = {{"", "step", "time", "compiles on each rank"}};
  for (const Series& series : comparison) {
    if (series.runs.empty()) continue;
    for (const CompiledStep& each : series.typical().compiled) {
      table.push_back(
          {series.name, cat(each.step), duration_text(each.seconds), join(each.compiles)});
    }
  }
  return table.size() == 1 ? ""
                           : "\nThe steps that compiled, in the median run\n\n" + aligned(table);
}

Json figures(const Comparison& comparison) {
  const std::vector<std::string> names = phase_names(comparison);
  Json summary = {{"runs", comparison[1].runs.size()}};
  for (const Series& series : comparison) {
    summary[series.name] = series_json(series, comparison[0], names);
  }
  return summary;
}

}  // namespace

std::string summary_json(const Comparison& comparison, const std::vector<std::string>& warnings) {
  Json summary = figures(comparison);
  summary["warnings"] = warnings;
  return pretty(summary);
}

std::string summary_text(const Comparison& comparison) {
  const Json summary = figures(comparison);
  const size_t runs = comparison[1].runs.size();
  return cat(runs == 1 ? "One run of each" : cat("Median (range) of ", runs, " runs"),
             "; a speed-up is against the run of off beside it\n\n",
             aligned(settings_table(summary, comparison)),
             "\nThe first step by rank and phase, in the median run\n\n",
             aligned(phases_table(summary, comparison)), compiled_text(comparison));
}

}  // namespace preshape::cli
