#pragma once

#include <chrono>
#include <filesystem>

#include "pp/protocol/report.h"
#include "pp/transport.h"

namespace preshape::pp {

/// Times one step for PRESHAPE_REPORT, and marks its phases for a profiler.
class Recorder {
 public:
  /// With an empty `folder` nothing is written, and the device is never synchronised.
  Recorder(Transport& transport, std::filesystem::path folder, StepRecord start)
      : record(std::move(start)), transport_(transport), folder_(std::move(folder)) {
    record.start = now(true);
  }

  template <typename Action>
  void phase(const char* name, const Action& action) {
    // Synchronising within later steps would slow down what is being measured.
    const double start = now(record.step == 1);
    transport_.push_range(name);
    const std::unique_ptr<Transport, void (*)(Transport*)> range(
        &transport_, [](Transport* transport) { transport->pop_range(); });
    action();
    record.spans.push_back({name, start, now(record.step == 1) - start});
  }

  void finish() {
    record.seconds = now(true) - record.start;
    if (!folder_.empty()) append_report(folder_, record);
  }

  double now(bool synchronize = false) const {
    if (synchronize && !folder_.empty()) transport_.synchronize();
    return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch())
        .count();
  }

  StepRecord record;

 private:
  Transport& transport_;
  std::filesystem::path folder_;
};

}  // namespace preshape::pp
