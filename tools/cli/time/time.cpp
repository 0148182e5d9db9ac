#include <algorithm>
#include <cstdio>
#include <span>

#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tools/cli/command.h"
#include "tools/cli/process.h"
#include "tools/cli/time/summary.h"
#include "tools/cli/timeline.h"

namespace preshape::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultRuns = 3;
/// Enough to reach the workers' errors, above torchrun's own long account of the failure.
constexpr size_t kLinesShown = 200;

/// Runs the trainer once. `round` is the folder that an off, a cold and a warm run share. A failure
/// throws Error, except in an off run, where it is put in `stock_failure`.
std::optional<Run> measure(const Arguments& arguments, const std::string& name,
                           const fs::path& round, std::string& stock_failure) {
  const fs::path own = round / name;
  fs::create_directories(own);
  std::map<std::string, std::string> variables = {{"PRESHAPE", name == "off" ? "measure" : "1"},
                                                  {"PRESHAPE_REPORT", own / "report"},
                                                  {"PRESHAPE_CACHE_DIR", round / "cache"}};
  variables["PRESHAPE_BUNDLE"] = "";
  if (name == "rehearsed") {
    variables["PRESHAPE_BUNDLE"] = fs::absolute(expand_home(*arguments.get("--bundle")));
    variables["PRESHAPE_CACHE_DIR"] = own / "cache";
  }
  if (arguments.has("--fresh-compile-cache") || arguments.has("--bundle")) {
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
    show_log(own / "log", kLinesShown);
    throw Error(cat("in the ", name, " run, the trainer ", failure));
  }
  Run run = run_of(records);
  tell(cat("first step in ", duration_text(run.first_seconds), '\n'));
  const bool fell_back = std::ranges::count(records, StepMode::kFallback, &StepRecord::mode) > 0;
  if (fell_back) show_log(own / "log", kLinesShown);
  return run;
}

Comparison compare(const Arguments& arguments, int64_t runs, std::string& stock_failure) {
  Comparison comparison = {Series{"off", "Stock warm-up round"},
                           Series{"cold", "preshape, cold cache"},
                           Series{"warm", "preshape, warm cache"}};
  if (arguments.has("--bundle")) comparison.push_back({"rehearsed", "preshape, from a bundle"});
  const Workspace workspace;
  for (int index = 0; index < runs; ++index) {
    const fs::path round = workspace.path() / cat(index);
    // Off goes first and last in turn, so that a drifting machine favours neither side.
    for (size_t turn = 0; turn < comparison.size(); ++turn) {
      const size_t setting = (turn + (index % 2)) % comparison.size();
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
  check(comparison[0], in(StepMode::kPlanned), "used preshape, so they are no baseline");
  for (const Series& series : std::span(comparison).subspan(1)) {
    check(series, in(StepMode::kFallback), "fell back to the warm-up round");
    check(series, in(StepMode::kStock), "had preshape turned off by the trainer");
  }
  check(comparison[1], had(CacheOutcome::kHit), "found a cache that was already warm");
  for (const Series& series : std::span(comparison).subspan(2)) {
    check(series, had(CacheOutcome::kMiss), "missed the cache");
  }
  return notes;
}

int run(const Arguments& arguments) {
  const int64_t runs =
      whole_number("--runs", arguments.get("--runs").value_or(cat(kDefaultRuns)), INT32_MAX);
  if (const auto bundle = arguments.get("--bundle");
      bundle && !fs::is_regular_file(expand_home(*bundle))) {
    throw Error(cat("--bundle needs a file from `preshape warm --output`, but there is no ",
                    printable(*bundle)));
  }
  const std::optional<fs::path> trace = output_path(arguments, "--trace");
  const std::optional<fs::path> svg = output_path(arguments, "--svg");
  std::string stock_failure;
  const Comparison comparison = compare(arguments, runs, stock_failure);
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
  if (trace) write_file(*trace, perfetto_trace(first_steps(comparison)));
  if (svg) write_file(*svg, svg_timeline(first_steps(comparison)));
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
                {"--fresh-compile-cache", "", "Give each run empty Inductor and Triton caches"},
                {"--bundle", "FILE", "Add a rehearsed run, from this bundle of `preshape warm`"}},
    .examples = {"preshape time -- torchrun --nproc-per-node 4 train.py",
                 "preshape time --runs 5 --fresh-compile-cache --svg first-step.svg -- ./train.sh"},
    .run = run,
});

}  // namespace
}  // namespace preshape::cli
