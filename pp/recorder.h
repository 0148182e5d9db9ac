#pragma once

#include "pp/protocol/report/record.h"
#include "pp/transport.h"

namespace preshape::pp {

/// Times one step for PRESHAPE_REPORT, and marks its phases for a profiler.
class Recorder {
 public:
  /// Waiting for the device shows each phase's true length, but slows the step down.
  Recorder(Transport& transport, bool synchronizes)
      : transport_(transport), synchronizes_(synchronizes) {
    record.start = now();
  }

  template <typename Action>
  void phase(const char* name, const Action& action) {
    const double start = now();
    transport_.push_range(name);
    const std::unique_ptr<Transport, void (*)(Transport*)> range(
        &transport_, [](Transport* transport) { transport->pop_range(); });
    action();
    record.spans.push_back({name, start, now() - start});
  }

  StepRecord finish() {
    record.seconds = now() - record.start;
    return std::move(record);
  }

  StepRecord record;

 private:
  double now() const {
    if (synchronizes_) transport_.synchronize();
    return seconds_now();
  }

  Transport& transport_;
  bool synchronizes_;
};

}  // namespace preshape::pp
