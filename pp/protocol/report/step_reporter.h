#pragma once

#include <map>

#include "pp/protocol/link/control_links.h"
#include "pp/protocol/step.h"

namespace preshape {

/// Times the step machine's actions for PRESHAPE_REPORT, and logs the line that tells a cache hit
/// from a miss.
class StepReporter {
 public:
  StepReporter(ControlLinks& links, const Setup& setup) : links_(&links), setup_(&setup) {}

  void begin_step() { began_ = seconds_now(); }
  void end_step() { ++steps_; }
  /// A span lasts from when the host is given an action until it asks for the next one.
  void open_span(const Action& action);
  void close_span();
  void waited(double seconds) { waited_ += seconds; }
  /// Moves the step's spans into `record`, and takes the waiting off its `own_seconds`.
  void fill(StepRecord& record);

  /// Tells the first stage's rank why each local stage missed the cache. A hit has no reason.
  void send_summary(const std::map<int64_t, std::string>& misses);
  /// On that rank: logs the line once all ranks have been heard, and until then returns a Wait.
  std::optional<Action> log_summary();

 private:
  ControlLinks* links_;
  const Setup* setup_;
  int64_t steps_ = 0;
  double began_ = 0;
  double waited_ = 0;
  std::vector<Span> spans_;
  bool span_open_ = false;
  std::vector<std::string> summaries_;
};

}  // namespace preshape
