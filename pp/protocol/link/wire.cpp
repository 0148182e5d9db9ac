#include "pp/protocol/link/wire.h"

#include <cstring>

#include "shape_infer/support/error.h"

namespace preshape {

Writer& Writer::number(int64_t value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  return *this;
}

Writer& Writer::text(std::string_view value) {
  number(std::ssize(value)).bytes += value;
  return *this;
}

std::string_view Reader::take(size_t bytes) {
  if (bytes > rest_.size()) throw Error("a message from a neighbouring rank is damaged");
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

std::string Reader::text() { return std::string(take(static_cast<size_t>(number()))); }

}  // namespace preshape
