#pragma once

#include "pp/protocol/report.h"
#include "pp/transport.h"

namespace preshape::pp {

/// Times one step for PRESHAPE_REPORT, and marks its phases for a profiler.
class Recorder {
 public:
  /// Unless it `reports`, the device is never synchronised.
  Recorder(Transport& transport, bool reports, bool first_step)
      : transport_(transport), reports_(reports), first_step_(first_step) {
    record.start = now(true);
  }

  template <typename Action>
  void phase(const char* name, const Action& action) {
    // Synchronising within later steps would slow down what is being measured.
    const double start = now(first_step_);
    transport_.push_range(name);
    const std::unique_ptr<Transport, void (*)(Transport*)> range(
        &transport_, [](Transport* transport) { transport->pop_range(); });
    action();
    record.spans.push_back({name, start, now(first_step_) - start});
  }

  StepRecord finish() {
    record.seconds = now(true) - record.start;
    return std::move(record);
  }

  double now(bool synchronize = false) const {
    if (synchronize && reports_) transport_.synchronize();
    return seconds_now();
  }

  StepRecord record;

 private:
  Transport& transport_;
  bool reports_;
  bool first_step_;
};

}  // namespace preshape::pp
