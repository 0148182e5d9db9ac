#include "pp/protocol/wire.h"

#include <cstring>

#include "shape_infer/support/error.h"

namespace preshape {
namespace {

[[noreturn]] void damaged() { throw Error("a message from a neighbouring rank is damaged"); }

}  // namespace

Writer& Writer::number(int64_t value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  return *this;
}

Writer& Writer::numbers(std::span<const int64_t> values) {
  number(std::ssize(values));
  for (const int64_t value : values) number(value);
  return *this;
}

Writer& Writer::text(std::string_view value) {
  number(std::ssize(value)).bytes += value;
  return *this;
}

Writer& Writer::signature(const Signature& tensors) {
  number(std::ssize(tensors));
  for (const BoundTensor& tensor : tensors) {
    numbers(tensor.shape).number(static_cast<int64_t>(tensor.dtype)).number(tensor.gradient);
    number(tensor.sharding.has_value());
    if (!tensor.sharding) continue;
    numbers(tensor.sharding->mesh_shape);
    for (size_t i = 0; i < tensor.sharding->mesh_shape.size(); ++i) {
      text(tensor.sharding->mesh_names.empty() ? "" : tensor.sharding->mesh_names.at(i));
      text(tensor.sharding->placements.at(i));
    }
  }
  return *this;
}

std::string_view Reader::take(size_t bytes) {
  if (bytes > rest_.size()) damaged();
  const std::string_view taken = rest_.substr(0, bytes);
  rest_.remove_prefix(bytes);
  return taken;
}

int64_t Reader::number() {
  int64_t value = 0;
  const std::string_view word = take(sizeof value);
  std::memcpy(&value, word.data(), word.size());
  return value;
}

size_t Reader::count(size_t bytes) {
  const auto found = static_cast<size_t>(number());
  if (found > rest_.size() / bytes) damaged();
  return found;
}

std::vector<int64_t> Reader::numbers() {
  std::vector<int64_t> values(count());
  for (int64_t& value : values) value = number();
  return values;
}

std::string Reader::text() { return std::string(take(count(1))); }

Signature Reader::signature() {
  Signature tensors(count());
  for (BoundTensor& tensor : tensors) {
    tensor.shape = numbers();
    const int64_t dtype = number();
    if (dtype < 0 || dtype > static_cast<int64_t>(DType::kComplex128)) damaged();
    tensor.dtype = static_cast<DType>(dtype);
    tensor.requires_grad = tensor.gradient = number() != 0;
    if (number() == 0) continue;
    Sharding& sharding = tensor.sharding.emplace(Sharding{.mesh_shape = numbers()});
    for (size_t i = 0; i < sharding.mesh_shape.size(); ++i) {
      sharding.mesh_names.push_back(text());
      sharding.placements.push_back(text());
    }
  }
  return tensors;
}

}  // namespace preshape
