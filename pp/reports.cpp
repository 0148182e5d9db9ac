#include "pp/reports.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "pp/protocol/report/record_queue.h"
#include "shape_infer/support/log.h"

namespace preshape::pp {

Reports::~Reports() {
  try {
    if (!timers_.empty()) timers_.back().end.synchronize();
    read_finished();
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
  if (!wanted()) return;
  const int64_t ticket =
      RecordQueue::instance().add(folder_, std::move(record), start_.has_value());
  if (start_) timers_.push_back({ticket, std::move(*start_), mark()});
  read_finished();
}

void Reports::read_finished() {
  for (; !timers_.empty() && timers_.front().end.query(); timers_.pop_front()) {
    const auto& [ticket, start, end] = timers_.front();
    RecordQueue::instance().set_device_seconds(ticket, start.elapsedTime(end) / 1e3);
  }
}

}  // namespace preshape::pp
