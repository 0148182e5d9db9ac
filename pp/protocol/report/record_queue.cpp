#include "pp/protocol/report/record_queue.h"

#include <algorithm>

namespace preshape {

RecordQueue& RecordQueue::instance() {
  // It is never destroyed, since a trainer's static objects may use it at exit.
  static auto* const queue = new RecordQueue;
  return *queue;
}

int64_t RecordQueue::add(std::filesystem::path folder, StepRecord record, bool timed) {
  const std::scoped_lock lock(mutex_);
  const int64_t ticket = written_ + std::ssize(held_);
  held_.push_back({std::move(folder), std::move(record), timed});
  write_finished();
  return ticket;
}

void RecordQueue::set_device_seconds(int64_t ticket, double seconds) {
  const std::scoped_lock lock(mutex_);
  Held& held = held_.at(ticket - written_);
  held.record.seconds = std::max(held.record.seconds, seconds);
  held.timed = false;
  write_finished();
}

void RecordQueue::write_finished() {
  for (; !held_.empty() && !held_.front().timed; held_.pop_front(), ++written_) {
    append_report(held_.front().folder, held_.front().record);
  }
}

}  // namespace preshape
