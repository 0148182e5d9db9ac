#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <deque>
#include <fstream>

#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tools/cli/command.h"
#include "tools/cli/time/process.h"
#include "tools/cli/time/summary.h"
#include "tools/cli/time/timeline.h"

namespace preshape::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultRuns = 3;
/// Enough to reach the workers' errors, above torchrun's own long account of the failure.
constexpr size_t kLinesShown = 200;

void tell(const std::string& text) { std::fputs(text.c_str(), stderr); }

int run_count(const Arguments& arguments) {
  const std::string text(trim(arguments.get("--runs").value_or(cat(kDefaultRuns))));
  int runs = 0;
  const auto [end, code] = std::from_chars(text.data(), text.data() + text.size(), runs);
  if (code != std::errc() || *end != '\0' || runs < 1) {
    throw Error(cat("--runs needs a whole number from 1 up, but got \"", printable(text), '"'));
  }
  return runs;
}

/// Checked before the runs, which may take hours.
std::optional<fs::path> output_path(const Arguments& arguments, const std::string& option) {
  if (!arguments.has(option)) return std::nullopt;
  fs::path path = fs::absolute(expand_home(*arguments.get(option)));
  const fs::path written = fs::is_other(path) ? path : path.parent_path();
  if (fs::is_directory(path) || ::access(written.c_str(), W_OK) != 0) {
    throw Error(cat(option, " cannot write ", printable(path.string())));
  }
  return path;
}

void show_output(const fs::path& log) {
  std::ifstream file(log);
  std::deque<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    lines.push_back(std::move(line));
    if (lines.size() > kLinesShown) lines.pop_front();
  }
  for (const std::string& line : lines) tell(cat("  | ", printable(line), '\n'));
}

/// Runs the trainer once. `round` is the folder that an off, a cold and a warm run share. A failure
/// throws Error, except in an off run, where it is put in `stock_failure`.
std::optional<Run> measure(const Arguments& arguments, const std::string& name,
                           const fs::path& round, std::string& stock_failure) {
  const fs::path own = round / name;
  fs::create_directories(own);
  std::map<std::string, std::string> variables = {{"PRESHAPE", name == "off" ? "measure" : "1"},
                                                  {"PRESHAPE_REPORT", own / "report"},
                                                  {"PRESHAPE_CACHE_DIR", round / "cache"}};
  if (arguments.has("--fresh-compile-cache")) {
    variables["TORCHINDUCTOR_CACHE_DIR"] = own / "inductor";
    variables["TRITON_CACHE_DIR"] = own / "triton";
  }
  std::string failure = run_process(arguments.positional, variables, own / "log");
  std::vector<StepRecord> records;
  if (failure.empty()) records = read_reports(own / "report");
  if (failure.empty() && records.empty()) {
    failure =
        "wrote no report. It must run a pipeline step on this host, with preshape installed in "
        "its Python environment or linked in";
  }
  if (!failure.empty()) {
    tell("failed\n");
    if (name == "off") {
      stock_failure = failure;
      return std::nullopt;
    }
    show_output(own / "log");
    throw Error(cat("in the ", name, " run, the trainer ", failure));
  }
  Run run = run_of(records);
  tell(cat("first step in ", duration_text(run.first_seconds), '\n'));
  const bool fell_back = std::ranges::count(records, StepMode::kFallback, &StepRecord::mode) > 0;
  if (fell_back) show_output(own / "log");
  return run;
}

Comparison compare(const Arguments& arguments, int runs, std::string& stock_failure) {
  Comparison comparison = {Series{"off", "Stock warm-up round"},
                           Series{"cold", "preshape, cold cache"},
                           Series{"warm", "preshape, warm cache"}};
  const Workspace workspace;
  for (int index = 0; index < runs; ++index) {
    const fs::path round = workspace.path() / cat(index);
    // Off goes first and last in turn, so that a drifting machine favours neither side.
    for (const size_t setting : index % 2 == 0 ? std::array{0, 1, 2} : std::array{1, 2, 0}) {
      Series& series = comparison[setting];
      if (setting == 0 && !stock_failure.empty()) continue;
      tell(cat("run ", index + 1, " of ", runs, ", ", series.name, ": "));
      if (std::optional<Run> run = measure(arguments, series.name, round, stock_failure)) {
        series.runs.push_back(std::move(*run));
      }
    }
    std::error_code ignored;
    fs::remove_all(round, ignored);
  }
  return comparison;
}

/// Reasons why a setting did not measure what its name says.
std::vector<std::string> caveats(const Comparison& comparison) {
  std::vector<std::string> notes;
  const auto check = [&](const Series& series, const auto& holds, const char* note) {
    const auto count = std::ranges::count_if(series.runs, holds);
    if (count == 0) return;
    notes.push_back(cat(count, " of ", series.runs.size(), " ", series.name, " runs ", note));
  };
  const auto in = [](StepMode mode) {
    return [mode](const Run& run) {
      return std::ranges::count(run.first, mode, &StepRecord::mode) > 0;
    };
  };
  const auto had = [](CacheOutcome cache) {
    return [cache](const Run& run) { return run.cache == cache; };
  };
  const auto& [off, cold, warm] = comparison;
  check(off, in(StepMode::kPlanned), "used preshape, so they are no baseline");
  for (const Series* series : {&cold, &warm}) {
    check(*series, in(StepMode::kFallback), "fell back to the warm-up round");
    check(*series, in(StepMode::kStock), "had preshape turned off by the trainer");
  }
  check(cold, had(CacheOutcome::kHit), "found a cache that was already warm");
  check(warm, had(CacheOutcome::kMiss), "missed the cache");
  return notes;
}

int run(const Arguments& arguments) {
  const int runs = run_count(arguments);
  const std::optional<fs::path> trace = output_path(arguments, "--trace");
  const std::optional<fs::path> svg = output_path(arguments, "--svg");
  Comparison comparison;
  std::string stock_failure;
  try {
    comparison = compare(arguments, runs, stock_failure);
  } catch (const Interrupted& interrupted) {
    tell("interrupted\n");
    return 128 + interrupted.signal;
  }
  std::vector<std::string> notes = caveats(comparison);
  if (!stock_failure.empty()) {
    notes.push_back(
        cat("stock PyTorch cannot run this trainer: with preshape off it ", stock_failure));
  }
  const std::string text =
      arguments.has("--json") ? summary_json(comparison, notes) : '\n' + summary_text(comparison);
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
  for (const std::string& note : notes) tell(cat("preshape: warning: ", note, '\n'));
  if (trace) write_file(*trace, perfetto_trace(comparison));
  if (svg) write_file(*svg, svg_timeline(comparison));
  return 0;
}

const bool kAdded = add_command({
    .name = "time",
    .help = "Time a trainer's first step with preshape off, cold and warm",
    .positional = "COMMAND",
    .positional_help = "The trainer's command line, after --",
    .options = {{"--runs", "N", cat("Runs of each setting (default ", kDefaultRuns, ")")},
                {"--json", "", "Print the figures as JSON"},
                {"--trace", "FILE", "Write the first step as a Perfetto trace"},
                {"--svg", "FILE", "Draw the first step as a timeline"},
                {"--fresh-compile-cache", "", "Give each run empty Inductor and Triton caches"}},
    .examples = {"preshape time -- torchrun --nproc-per-node 4 train.py",
                 "preshape time --runs 5 --fresh-compile-cache --svg first-step.svg -- ./train.sh"},
    .run = run,
});

}  // namespace
}  // namespace preshape::cli
