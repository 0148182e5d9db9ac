#include "pp/mail.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>

#include "pp/protocol/guard.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kMaxTensorBytes = 100'000'000'000'000;

int64_t byte_count(const BoundTensor& tensor) {
  int64_t bytes = dtype_bytes(tensor.dtype);
  for (const int64_t size : tensor.shape) {
    if (c10::mul_overflows(bytes, size, &bytes) || bytes > kMaxTensorBytes) {
      throw Error(cat("no buffer can hold the planned tensor ", describe(tensor)));
    }
  }
  return bytes;
}

int64_t aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

Inbox::Inbox(Group& group, int peer, std::vector<Signature> messages)
    : group_(group), peer_(peer), messages_(std::move(messages)) {
  for (const Signature& message : messages_) {
    int64_t bytes = 0;
    for (const BoundTensor& tensor : message) bytes += aligned(byte_count(tensor));
    slot_bytes_ = std::max(slot_bytes_, bytes);
  }
}

Tensors Inbox::places(int64_t message) const {
  Tensors places;
  int64_t offset = message % kSlots * slot_bytes_;
  for (const BoundTensor& tensor : messages_[message]) {
    places.push_back(memory_.narrow(0, offset, byte_count(tensor)));
    offset += aligned(byte_count(tensor));
  }
  return places;
}

void Inbox::post(int64_t count) {
  count = std::min({count, taken_ + kSlots, static_cast<int64_t>(messages_.size())});
  for (int64_t message = taken_ + std::ssize(posted_); message < count; ++message) {
    std::vector<Completion>& completions = posted_.emplace_back();
    for (const at::Tensor& place : places(message)) {
      if (place.numel() > 0) completions.push_back(group_.receive(place, peer_));
    }
  }
}

Tensors Inbox::take() {
  for (const Completion& wait : posted_.at(0)) wait();
  posted_.pop_front();
  Tensors tensors = places(taken_);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const BoundTensor& planned = messages_[taken_][i];
    tensors[i] = tensors[i].view(scalar_type(planned.dtype)).view(planned.shape).detach();
  }
  ++taken_;
  return tensors;
}

void Outbox::send(const Tensors& message) {
  auto& [kept, completions] = sent_.emplace_back();
  for (const at::Tensor& tensor : message) {
    if (tensor.numel() == 0) continue;
    kept.push_back(bytes_of(tensor.to(group_.transport().device())));
    completions.push_back(group_.send(kept.back(), peer_));
  }
}

void Outbox::drain(size_t count) {
  for (; sent_.size() > count; sent_.pop_front()) {
    for (const Completion& wait : sent_.front().second) wait();
  }
}

}  // namespace preshape::pp
