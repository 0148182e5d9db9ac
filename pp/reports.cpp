#include "pp/reports.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "shape_infer/support/log.h"

namespace preshape::pp {

Reports::~Reports() {
  try {
    if (!held_.empty()) held_.back().end.synchronize();
    write_finished();
  } catch (const std::exception& error) {
    log::debug(error.what());
  }
}

// TIMING, the newer name of this flag, is missing from older releases.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

c10::Event Reports::mark() const {
  c10::Event event(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
  event.record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  return event;
}

void Reports::start_step() {
  if (wanted() && !device_.is_cpu()) start_ = mark();
}

void Reports::end_step(StepRecord record) {
  if (start_) {
    held_.push_back({std::move(record), std::move(*start_), mark()});
    write_finished();
  } else if (wanted()) {
    append_report(folder_, record);
  }
}

void Reports::write_finished() {
  for (; !held_.empty() && held_.front().end.query(); held_.pop_front()) {
    auto& [record, start, end] = held_.front();
    record.seconds = std::max(record.seconds, start.elapsedTime(end) / 1e3);
    append_report(folder_, record);
  }
}

}  // namespace preshape::pp
