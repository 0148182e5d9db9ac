#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <set>
#include <sstream>

#include "pp/estimate/growth.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tools/cli/command.h"
#include "tools/cli/estimate/estimate.h"
#include "tools/cli/process.h"
#include "tools/cli/table.h"
#include "tools/cli/warm/file_view.h"
#include "tools/cli/warm/findings.h"
#include "tools/cli/warm/launcher.h"

namespace preshape::cli {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultTimeout = 1800;
constexpr int64_t kMaxRanks = 1'000'000;
constexpr int64_t kMaxLength = 100'000'000;
constexpr size_t kMaxLengths = 64;

std::vector<std::string> split_at(const std::string& text, char separator) {
  std::vector<std::string> items;
  std::istringstream stream(text + separator);
  for (std::string item; std::getline(stream, item, separator);) items.push_back(item);
  return items;
}

/// "A:B" is A, twice that and so on, and B. "A:B:STEP" is every STEP from A, and B.
std::vector<int64_t> read_lengths(const Arguments& arguments) {
  std::set<int64_t> lengths;
  for (const std::string& item : split_at(join(arguments.all("--lengths"), ","), ',')) {
    if (trim(item).empty()) continue;
    std::vector<int64_t> parts;
    for (const std::string& part : split_at(item, ':')) {
      parts.push_back(whole_number("--lengths", part, kMaxLength));
    }
    const int64_t last = parts[std::min<size_t>(1, parts.size() - 1)];
    if (parts.size() > 3 || parts[0] > last) {
      throw Error(cat("--lengths takes lengths and rising ranges, as in 96,128:2048:64, but got ",
                      printable(item)));
    }
    for (int64_t length = parts[0]; length < last && lengths.size() <= kMaxLengths;) {
      lengths.insert(length);
      length += parts.size() == 3 ? parts[2] : length;
    }
    lengths.insert(last);
  }
  if (lengths.size() > kMaxLengths)
    throw Error(cat("--lengths names more than ", kMaxLengths, " lengths"));
  return {lengths.begin(), lengths.end()};
}

Job read_job(const Arguments& arguments) {
  if (!arguments.has("--world-size"))
    throw Error("warm needs --world-size, the number of ranks in the real job");
  const auto number = [&](const char* option, int64_t otherwise, int64_t most) {
    return arguments.has(option) ? whole_number(option, *arguments.get(option), most) : otherwise;
  };
  Job job{.command = arguments.positional, .world_size = number("--world-size", 0, kMaxRanks)};
  // On a host with GPUs, LOCAL_RANK must name one that exists.
  const bool has_gpu = fs::exists("/dev/nvidiactl") || fs::exists("/dev/kfd");
  job.local_ranks = number("--nproc-per-node", has_gpu ? 1 : job.world_size, job.world_size);
  job.each_local_rank = arguments.has("--nproc-per-node");
  job.processes = number("--jobs", 1, kMaxRanks);
  job.max_replicas = number("--replicas", kMaxRanks, kMaxRanks);
  job.timeout_seconds = static_cast<double>(number("--timeout", kDefaultTimeout, INT32_MAX));
  job.lengths = read_lengths(arguments);
  job.evaluate = arguments.has("--evaluate");
  return job;
}

/// The trainer's Python packs the staged caches, and copies them to where the trainer keeps its
/// own.
void write_bundle(const Job& job, const std::vector<Json>& results, const fs::path& output) {
  tell("packing the bundle\n");
  std::set<Json> homes;
  for (const Json& result : results) homes.insert(result.at("homes"));
  const fs::path draft = cat(output.string(), '.', ::getpid(), ".tmp");
  const fs::path order = job.staging.parent_path() / "order.json";
  const fs::path log = job.staging.parent_path() / "log";
  write_file(order, one_line({{"staging", job.staging.string()},
                              {"draft", draft.string()},
                              {"facts", results.front().at("facts")},
                              {"homes", homes}}));
  try {
    const auto python = results.front().at("python").get<std::string>();
    const std::string failure = run_process({python, "-m", "preshape._bundle", order}, {}, log);
    if (!failure.empty()) {
      show_log(log, 1);
      throw Error(cat("packing ", printable(output.string()), ' ', failure));
    }
    fs::rename(draft, output);
  } catch (...) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw;
  }
}

bool holds_compiled_code(const fs::path& folder) {
  const std::set<fs::path> extensions = {".py", ".so", ".cubin", ".hsaco", ".spv"};
  std::error_code absent;
  return std::ranges::any_of(fs::recursive_directory_iterator(folder, absent),
                             [&](const fs::directory_entry& entry) {
                               return extensions.contains(entry.path().extension());
                             });
}

int run(const Arguments& arguments) {
  Job job = read_job(arguments);
  const std::optional<EstimateOptions> options = read_estimate_options(arguments);
  job.measure = options.has_value();
  job.measured_lengths = estimate::lengths_to_measure(job.lengths);
  const std::optional<fs::path> output = output_path(arguments, "--output");
  if (output && fs::is_other(*output)) throw Error("--output must be a plain file");
  const auto began = std::chrono::steady_clock::now();
  const Workspace workspace;
  if (output) job.staging = workspace.path() / "staging";
  FileView view(workspace.path());
  std::vector<Json> results;
  try {
    Supervisor supervisor(arguments.has("--in-place") ? nullptr : &view);
    results = rehearse(job, workspace.path(), supervisor);
  } catch (...) {
    tell(warnings_text(warnings({}, false, view.successors())));
    tell(diverted_text(diverted_findings(view.diverted())));
    throw;
  }
  if (output) write_bundle(job, results, *output);
  const Json estimate =
      options ? estimate_findings(results, *options, job.lengths, job.processes > 1) : Json();
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  const Json findings = {{"stages", stage_findings(results)},
                         {"estimate", estimate},
                         {"misses", miss_findings(job, results)},
                         {"diverted", diverted_findings(view.diverted())},
                         {"warnings", warnings(results, output && !holds_compiled_code(job.staging),
                                               view.successors())},
                         {"seconds", seconds},
                         {"bundle", output ? Json(output->string()) : Json()}};
  std::fputs((arguments.has("--json") ? pretty(findings) : findings_text(findings)).c_str(),
             stdout);
  std::fflush(stdout);
  if (options) check_fit(estimate, *options);
  return 0;
}

const bool kAdded = add_command({
    .name = "warm",
    .help = "Rehearse a job on this host, and fill the caches that it will start from",
    .positional = "COMMAND",
    .positional_help = "One rank's command line, with no launcher, after --",
    .options = {{"--world-size", "N", "The number of ranks in the real job"},
                {"--lengths", "LIST", "Further lengths, or ranges: 96,128:2048 or 128:2048:64",
                 true},
                {"--evaluate", "", "Rehearse evaluation too"},
                {"-o,--output", "FILE", "Pack the caches into a bundle for PRESHAPE_BUNDLE"},
                {"--jobs", "N", "Stages to rehearse side by side (default 1)"},
                {"--nproc-per-node", "N", "Rehearse each of a host's N local ranks"},
                {"--replicas", "N", "The most data-parallel replicas to rehearse (default: all)"},
                {"--memory", "SIZE", "Fail unless each rank fits in this much, such as 80GiB"},
                {"--bandwidth", "RATE", "Of a link between two stages, such as 25GB/s or 400Gb/s"},
                {"--svg", "FILE", "Draw the estimated step as a timeline"},
                {"--trace", "FILE", "Write the estimated step as a Perfetto trace"},
                {"--no-estimate", "", "Do not estimate memory, step time and a better cut"},
                {"--in-place", "", "Let the trainer change and delete existing files"},
                {"--timeout", "SECONDS",
                 cat("Give up on a stage that makes no progress (default ", kDefaultTimeout, ')')},
                {"--json", "", "Print the findings as JSON"}},
    .examples = {"preshape warm --world-size 16 --memory 80GiB --svg step.svg -- python train.py",
                 "preshape warm --world-size 64 -- python train.py --config large.toml",
                 "preshape warm --world-size 8 --lengths 128:2048 -o job.zip -- python train.py"},
    .run = run,
});

}  // namespace
}  // namespace preshape::cli
