#include "tools/cli/warm/findings.h"

#include <algorithm>
#include <map>
#include <set>

#include "shape_infer/support/text.h"
#include "tools/cli/estimate/text.h"
#include "tools/cli/table.h"

namespace preshape::cli {
namespace {

constexpr size_t kDivertedShown = 10;

// Why a rank of the job will compile although the job was rehearsed.
constexpr const char* kNoCache =
    "the back end of torch.compile has no cache, or Inductor's is turned off";
constexpr const char* kBypassed =
    "Inductor cannot cache some of the graphs; TORCH_LOGS=torch._inductor.codecache says why";
constexpr const char* kRouted =
    "any graph whose sizes follow expert routing was compiled for the sizes that fake collectives "
    "gave, so it hits only if those sizes are fixed or marked dynamic";
constexpr const char* kNotRehearsed =
    "each replica's graphs name its own process groups, and --replicas left these ranks out";
constexpr const char* kOtherGpu =
    "a GPU's index is part of Inductor's key, and only GPU 0 was rehearsed; see --nproc-per-node";

std::string text_at(const Json& object, const char* field) {
  return printable(object.at(field).get<std::string>());
}

bool follows_shapes(const Json& result) {
  const Json& boundary = result.at("boundary");
  return boundary.is_null() || boundary.at("state") == "promised" ||
         boundary.at("state") == "inferred";
}

/// A fake collective gives a rank only its own values.
std::string doubt(const Json& result, bool doubtful_inputs) {
  if (result.at("routes").get<bool>()) {
    return "its forward exchanges tokens or counts, as expert routing does, and got only its own";
  }
  if (result.at("reduces").get<bool>() && !follows_shapes(result)) {
    return "its outputs were learnt from a forward whose collectives were fake";
  }
  return doubtful_inputs ? "its inputs come from a stage whose outputs are unreliable" : "";
}

/// "rank 3", or "ranks 2-3, 6-7".
std::string ranks_text(const Json& ranks) {
  if (ranks.is_null()) return "every rank whose LOCAL_RANK is not 0";
  const auto all = ranks.get<std::vector<int64_t>>();
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < all.size(); first = ++last) {
    while (last + 1 < all.size() && all[last + 1] == all[last] + 1) ++last;
    runs.push_back(first == last ? cat(all[first]) : cat(all[first], '-', all[last]));
  }
  return cat(all.size() > 1 ? "ranks " : "rank ", join(runs));
}

std::string stages_text(const Json& stages) {
  Table table = {{"stage", "rank", "primed", "compiles", "compiling", "peak memory", "boundary",
                  "bytes", "sends"}};
  // The stages that each remark is about.
  std::map<std::string, std::vector<std::string>> remarks;
  for (const Json& stage : stages) {
    const std::string index = cat(stage.at("stage").get<int64_t>());
    const Json& boundary = stage.at("boundary");
    const auto note = [&](const char* what, const std::string& text) {
      if (text.empty()) return;
      std::vector<std::string>& indices = remarks[what + text];
      if (std::ranges::count(indices, index) == 0) indices.push_back(index);
    };
    if (!boundary.is_null()) note(" cannot be traced: ", text_at(boundary, "obstacle"));
    note(" will not be primed: ", text_at(stage, "not_primed"));
    note(" may differ in the job (UNRELIABLE): ", text_at(stage, "unreliable"));
    std::vector<std::string> sent;
    double bytes = 0;
    for (const Json& tensor : boundary.is_null() ? Json::array() : boundary.at("tensors")) {
      const std::string formula = text_at(tensor, "formula");
      const std::string shape = shape_text(tensor.at("shape").get<std::vector<int64_t>>());
      sent.push_back(cat(text_at(tensor, "dtype"), ' ', formula.empty() ? shape : formula));
      bytes += tensor.at("bytes").get<double>();
    }
    table.push_back(
        {index, cat(stage.at("rank").get<int64_t>()), stage.at("primed").get<bool>() ? "yes" : "no",
         cat(stage.at("compiles").get<int64_t>()),
         duration_text(stage.at("compile_seconds").get<double>()),
         bytes_text(stage.at("peak_bytes").get<double>()),
         boundary.is_null() ? "-" : text_at(boundary, "state"),
         boundary.is_null() ? "-" : bytes_text(bytes), sent.empty() ? "-" : join(sent)});
  }
  std::string notes;
  for (const auto& [remark, indices] : remarks) {
    notes += cat(indices.size() > 1 ? "stages " : "stage ", join(indices), remark, '\n');
  }
  return cat(aligned(table), notes.empty() ? "" : "\n", notes);
}

}  // namespace

Json stage_findings(const std::vector<Json>& results) {
  Json stages = Json::array();
  bool doubtful = false;
  for (const Json& result : results) {
    Json stage;
    for (const char* field : {"stage", "rank", "boundary", "primed", "not_primed", "compiles",
                              "compile_seconds", "peak_bytes", "seconds"}) {
      stage[field] = result.at(field);
    }
    doubtful = doubtful && result.at("stage") != 0;
    const std::string reason = doubt(result, doubtful);
    doubtful = doubtful || (!reason.empty() && !follows_shapes(result));
    stage["unreliable"] = reason;
    stages.push_back(std::move(stage));
  }
  return stages;
}

Json miss_findings(const Job& job, const std::vector<Json>& results) {
  std::map<std::string, std::set<int64_t>> ranks_by_reason;
  std::set<int64_t> rehearsed;
  bool compiled_for_gpu = false;
  for (const Json& result : results) {
    const auto rank = result.at("rank").get<int64_t>();
    rehearsed.insert(rank);
    if (result.at("compiles") == 0) continue;
    if (result.at("cached_graphs") == 0 || result.at("uncached_graphs") != 0) {
      ranks_by_reason[result.at("uncached_graphs") != 0 ? kBypassed : kNoCache].insert(rank);
    } else if (result.at("routes").get<bool>()) {
      ranks_by_reason[kRouted].insert(rank);
    }
    compiled_for_gpu = compiled_for_gpu || (result.at("cached_graphs") != 0 &&
                                            result.at("facts").at("the kind of device") != "cpu");
  }
  // Replicas that were not rehearsed compile what those that were did.
  const bool differ = std::ranges::any_of(results, has_rank_specific_graphs);
  if (differ && std::ssize(rehearsed) < job.world_size) ranks_by_reason[kNotRehearsed];
  Json misses = Json::array();
  for (auto& [reason, ranks] : ranks_by_reason) {
    const bool holds_for_others = reason == kNotRehearsed || ranks == rehearsed;
    for (int64_t rank = 0; holds_for_others && rank < job.world_size; ++rank) {
      if (!rehearsed.contains(rank)) ranks.insert(rank);
    }
    const bool is_complete = holds_for_others || std::ssize(rehearsed) == job.world_size;
    misses.push_back({{"ranks", ranks},
                      {"reason", reason + (is_complete ? "" : " (in the other replicas too)")}});
  }
  // Without --nproc-per-node, it is not known which ranks the job puts on a host's other GPUs.
  if (compiled_for_gpu && !job.each_local_rank) {
    misses.push_back({{"ranks", nullptr}, {"reason", kOtherGpu}});
  }
  return misses;
}

Json diverted_findings(const std::map<std::string, std::string>& diverted) {
  Json changes = Json::array();
  for (const auto& [path, change] : diverted) {
    changes.push_back({{"path", printable(path)}, {"change", change}});
  }
  return changes;
}

Json warnings(const std::vector<Json>& results, bool bundle_lacks_code,
              const std::set<std::string>& successors) {
  std::set<std::string> all;
  for (const std::string& path : successors) {
    all.insert(cat("the trainer made ", printable(path),
                   " in place of an older one that it meant to "
                   "delete; it comes from a rank with no peers, so remove it if the job would "
                   "resume from it"));
  }
  if (bundle_lacks_code) {
    all.insert(
        "the bundle holds no compiled code, only shapes: nothing was compiled by Inductor or "
        "Triton");
  }
  for (const Json& result : results) {
    const auto others = result.at("other_schedules").get<std::vector<std::string>>();
    if (others.empty()) continue;
    all.insert(cat("the trainer has further schedules that were not rehearsed (",
                   printable(join(others)), "); only the first to take a step is"));
  }
  return all;
}

std::string diverted_text(const Json& diverted) {
  if (diverted.empty()) return "";
  std::string text =
      "These changes by the trainer were diverted, and the files are as they were:\n";
  for (size_t index = 0; index < std::min(diverted.size(), kDivertedShown); ++index) {
    text += cat("  ", diverted[index].at("path").get<std::string>(), " (",
                text_at(diverted[index], "change"), ")\n");
  }
  if (diverted.size() > kDivertedShown) {
    text += cat("  and ", diverted.size() - kDivertedShown, " more, which --json lists\n");
  }
  return text + "Changes to remote storage, or through a server, cannot be diverted.\n";
}

std::string warnings_text(const Json& warnings) {
  std::string text;
  for (const Json& warning : warnings) text += cat("warning: ", warning.get<std::string>(), '\n');
  return text;
}

std::string findings_text(const Json& findings) {
  std::string remarks;
  for (const Json& miss : findings.at("misses")) {
    const std::string reason = text_at(miss, "reason");
    remarks += cat(ranks_text(miss.at("ranks")), reason.starts_with(kRouted) ? " may" : " will",
                   " miss the compile cache: ", reason, '\n');
  }
  remarks += warnings_text(findings.at("warnings")) + diverted_text(findings.at("diverted"));
  const bool has_bundle = !findings.at("bundle").is_null();
  return cat('\n', stages_text(findings.at("stages")), estimate_text(findings.at("estimate")),
             remarks.empty() ? "" : "\n", remarks, "\nRehearsed in ",
             duration_text(findings.at("seconds").get<double>()), ". Start the job with PRESHAPE=1",
             has_bundle ? " and PRESHAPE_BUNDLE=" + text_at(findings, "bundle") : "", '\n');
}

}  // namespace preshape::cli
