#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <filesystem>
#include <optional>

#include "pp/protocol/report/record.h"

namespace preshape::pp {

/// Hands each step's record to the RecordQueue, and on a device times the step with events.
class Reports {
 public:
  /// With an empty `folder` it does nothing.
  Reports(std::filesystem::path folder, c10::Device device)
      : folder_(std::move(folder)), device_(device) {}
  /// Waits for the last step.
  ~Reports();

  bool wanted() const { return !folder_.empty(); }
  void start_step();
  void end_step(StepRecord record);

 private:
  struct Timer {
    int64_t ticket = 0;
    c10::Event start;
    c10::Event end;
  };

  c10::Event mark() const;
  void read_finished();

  std::filesystem::path folder_;
  c10::Device device_;
  std::optional<c10::Event> start_;
  std::deque<Timer> timers_;
};

}  // namespace preshape::pp
