#include "tools/cli/warm/findings.h"

#include <algorithm>
#include <map>

#include "shape_infer/support/text.h"
#include "tools/cli/table.h"

namespace preshape::cli {
namespace {

std::string bytes_text(double bytes) {
  if (bytes < 1e6) return bytes < 1e3 ? fixed(bytes, 0) + " B" : fixed(bytes / 1e3, 1) + " kB";
  return bytes < 1e9 ? fixed(bytes / 1e6, 1) + " MB" : fixed(bytes / 1e9, 2) + " GB";
}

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

std::string findings_text(const Json& stages) {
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

}  // namespace preshape::cli
