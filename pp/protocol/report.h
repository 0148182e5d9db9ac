#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "shape_infer/support/json.h"

namespace preshape {

/// Times are seconds, and instants count from the Unix epoch, so that ranks share one axis.
struct Span {
  /// "capture", "cache", "agreement", "connect", "prime", "probe" (the warm-up round), "compute".
  /// What no span covers is waiting.
  std::string phase;
  double start = 0;
  double seconds = 0;
};

/// One call of a schedule on one rank.
struct StepRecord {
  int64_t rank = 0;
  /// Counts the calls of one schedule, from 1.
  int64_t step = 0;
  bool training = true;
  /// "planned", "shadow", "fallback" or "stock".
  std::string mode;
  /// "hit", "miss", "plan" (a plan was given) or "none".
  std::string cache;
  double start = 0;
  double seconds = 0;
  /// The time in preshape's own code, without waiting for other ranks.
  double own_seconds = 0;
  int64_t traces = 0;
  /// Sends, receives and collectives on the pipeline's group before its first activation.
  int64_t warmup_messages = 0;
  int64_t probe_forwards = 0;
  std::vector<Span> spans;
  /// Null, or in shadow mode {"agrees": bool, "saved_seconds": number}.
  Json shadow;
};

/// The fields have the names above, beside "version".
Json to_json(const StepRecord& record);
StepRecord step_record_from_json(const Json& json);

/// Appends one line to `folder`/rank<N>.jsonl, making the folder. A failure costs one warning.
void append_report(const std::filesystem::path& folder, const StepRecord& record);
/// Every record in the folder, in rank order and then as written.
std::vector<StepRecord> read_reports(const std::filesystem::path& folder);

}  // namespace preshape
