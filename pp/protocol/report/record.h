#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "pp/protocol/predict/stage_entry.h"

namespace preshape {

/// Times are seconds, and instants count from the Unix epoch, so that ranks share one axis.
struct Span {
  /// "capture", "cache", "agreement", "connect", "prime", "probe" (the warm-up round), "compute".
  /// What no span covers is waiting.
  std::string phase;
  double start = 0;
  double seconds = 0;
};

enum class StepMode : uint8_t {
  /// "planned": preshape carries the tensors.
  kPlanned,
  /// "shadow": it only watches, unless stock PyTorch cannot run the step.
  kShadow,
  /// "fallback": it is on, but must leave this pipeline to the warm-up round.
  kFallback,
  /// "stock": it is off, or only measures.
  kStock,
};
std::string_view mode_name(StepMode mode);

/// "none", "hit", "miss", or "plan" if a plan was given. It is about this rank's stages.
enum class CacheOutcome : uint8_t { kNone, kHit, kMiss, kPlan };
std::string_view outcome_name(CacheOutcome outcome);
std::string_view state_name(BoundaryState state);

/// The outputs of one of the rank's stages, in one step.
struct BoundaryRecord {
  int64_t boundary = 0;
  /// "promised", "inferred", "learnt", "bounded" or "unknown": the weakest of its microbatches'.
  BoundaryState state = BoundaryState::kUnknown;
  /// These count the microbatches, and gradients of DTensors, that had a note, that had a header,
  /// and that were forecast wrongly.
  int64_t notes = 0;
  int64_t headers = 0;
  int64_t corrections = 0;
};

struct ShadowRecord {
  /// Whether no forecast was wrong.
  bool agrees = true;
  /// The warm-up round's time, less what preshape would spend on planning and priming.
  double saved_seconds = 0;
  /// Why stock PyTorch could not run this step, so that preshape did; else empty.
  std::string stock_obstacle;
};

/// One call of a schedule on one rank.
struct StepRecord {
  int64_t rank = 0;
  /// Counts the calls of one schedule, from 1.
  int64_t step = 0;
  bool training = true;
  StepMode mode = StepMode::kStock;
  CacheOutcome cache = CacheOutcome::kNone;
  double start = 0;
  double seconds = 0;
  /// The time in preshape's own code, without waiting for other ranks.
  double own_seconds = 0;
  /// Traces that were needed; one on a wrong guess is dropped, and does not count.
  int64_t traces = 0;
  /// Sends, receives and collectives on the pipeline's group before its first activation.
  int64_t warmup_messages = 0;
  int64_t probe_forwards = 0;
  std::vector<Span> spans;
  /// Null except in shadow mode.
  std::optional<ShadowRecord> shadow;
  std::vector<BoundaryRecord> boundaries;
  /// The graphs that torch.compile made in this process, in priming too.
  int64_t compiles = 0;
};

/// Seconds since the Unix epoch.
double seconds_now();
double seconds_in(const std::vector<Span>& spans, std::string_view phase);

/// The fields have the names above, beside "version".
std::string record_text(const StepRecord& record);
StepRecord parse_record(std::string_view text);

/// Appends one line to `folder`/rank<N>.jsonl, making the folder. A failure costs one warning.
void append_report(const std::filesystem::path& folder, const StepRecord& record);
/// Every record in the folder, in rank order and then as written.
std::vector<StepRecord> read_reports(const std::filesystem::path& folder);

}  // namespace preshape
