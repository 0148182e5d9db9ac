#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <filesystem>
#include <optional>

#include "pp/protocol/report.h"

namespace preshape::pp {

/// Writes PRESHAPE_REPORT. On a device, events time each step, and its record is held until the
/// device has passed them, so that no step waits.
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
  struct Held {
    StepRecord record;
    c10::Event start;
    c10::Event end;
  };

  c10::Event mark() const;
  void write_finished();

  std::filesystem::path folder_;
  c10::Device device_;
  std::optional<c10::Event> start_;
  std::deque<Held> held_;
};

}  // namespace preshape::pp
