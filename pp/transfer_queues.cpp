#include "pp/transfer_queues.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

namespace preshape::pp {
namespace {

constexpr int64_t kAlignment = 256;

int64_t aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

int heading(Direction direction) { return direction == Direction::kForward ? 1 : -1; }

at::Tensor empty_bytes(int64_t count, const Group& group) {
  return at::empty({count}, at::dtype(at::kByte).device(group.transport().device()));
}

}  // namespace

ReceiveQueue::ReceiveQueue(Group& group, Executor& executor, Direction direction,
                           at::Tensor& memory)
    : group_(group),
      executor_(executor),
      direction_(direction),
      peer_(group.rank() - heading(direction)),
      memory_(memory) {}

bool ReceiveQueue::post_next(bool block) {
  const int64_t message = taken_ + std::ssize(posted_);
  const std::optional<Signature> receives = executor_.receives(direction_, message, block);
  if (!receives) return false;
  int64_t bytes = 0;
  for (const BoundTensor& tensor : *receives) bytes += aligned(byte_count(tensor));
  // A receive that is posted in the old memory keeps that alive.
  if (!memory_.defined() || memory_.numel() < kSlots * bytes) {
    memory_.reset();
    memory_ = empty_bytes(kSlots * bytes, group_);
  }
  int64_t offset = message % kSlots * (memory_.numel() / kSlots);
  Posted& posted = posted_.emplace_back();
  for (const BoundTensor& tensor : *receives) {
    const at::Tensor& place =
        posted.places.emplace_back(memory_.narrow(0, offset, byte_count(tensor)));
    offset += aligned(place.numel());
    if (place.numel() > 0) posted.completions.push_back(group_.receive(place, peer_));
  }
  return true;
}

void ReceiveQueue::post(int64_t count) {
  if (peer_ < 0 || peer_ == group_.size()) return;
  while (taken_ + std::ssize(posted_) < std::min(count, taken_ + kSlots) && post_next(false)) {
  }
}

Tensors ReceiveQueue::take() {
  if (peer_ < 0 || peer_ == group_.size()) return {};
  if (posted_.empty()) post_next(true);
  const Crossing crossing = executor_.arrival(direction_, taken_);
  for (const Completion& wait : posted_.front().completions) wait();
  Tensors tensors;
  for (const BoundTensor& type : crossing.actual.tensors) {
    at::Tensor bytes;
    if (crossing.routes[tensors.size()] == Route::kOutOfBand) {
      std::string data = executor_.take_out_of_band(direction_, taken_);
      bytes = empty_bytes(std::ssize(data), group_);
      bytes.copy_(at::from_blob(data.data(), {std::ssize(data)}, at::kByte));
    } else {
      bytes = posted_.front().places[tensors.size()];
    }
    tensors.push_back(
        typed(bytes, type).requires_grad_(type.gradient && direction_ == Direction::kForward));
  }
  posted_.pop_front();
  ++taken_;
  return tensors;
}

Signature SendQueue::send(const Tensors& message, Signature types) {
  const int64_t microbatch = count_++;
  Crossing crossing = executor_.send(direction_, microbatch, std::move(types));
  for (size_t i = 0; i < message.size(); ++i) {
    if (crossing.routes[i] != Route::kOutOfBand) continue;
    const at::Tensor bytes = bytes_of(message[i].cpu());
    executor_.send_out_of_band(direction_, microbatch,
                               {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  }
  auto& [kept, completions] = sent_.emplace_back();
  for (size_t i = 0; i < crossing.posted.size(); ++i) {
    const int64_t size = byte_count(crossing.posted[i]);
    if (size == 0) continue;
    const Route route = i < message.size() ? crossing.routes[i] : Route::kOutOfBand;
    at::Tensor bytes;
    if (route != Route::kOutOfBand) bytes = bytes_of(message[i].to(group_.transport().device()));
    kept.push_back(route == Route::kAsIs ? bytes : empty_bytes(size, group_).zero_());
    if (route == Route::kPadded) kept.back().narrow(0, 0, bytes.numel()).copy_(bytes);
    completions.push_back(group_.send(kept.back(), group_.rank() + heading(direction_)));
  }
  return std::move(crossing.actual.tensors);
}

void SendQueue::drain(size_t count) {
  for (; sent_.size() > count; sent_.pop_front()) {
    for (const Completion& wait : sent_.front().second) wait();
  }
}

}  // namespace preshape::pp
