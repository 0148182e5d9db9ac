#pragma once

#include <deque>
#include <mutex>

#include "pp/protocol/report/record.h"

namespace preshape {

/// Writes the records of PRESHAPE_REPORT in the order of their steps. A step on a device is timed
/// by events, so that the host never waits for it. Its record, and all later ones, are held until
/// that time is known. Any thread may call any method.
class RecordQueue {
 public:
  /// All schedules of a process share one queue, since they share one file.
  static RecordQueue& instance();

  /// If the step is `timed` on a device, pass the returned ticket to set_device_seconds() later.
  int64_t add(std::filesystem::path folder, StepRecord record, bool timed);
  void set_device_seconds(int64_t ticket, double seconds);

 private:
  struct Held {
    std::filesystem::path folder;
    StepRecord record;
    bool timed = false;
  };

  void write_finished();

  std::mutex mutex_;
  std::deque<Held> held_;
  int64_t written_ = 0;
};

}  // namespace preshape
