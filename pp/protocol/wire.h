#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "pp/protocol/payload.h"

/// The bytes of a control message: 64-bit words and counted text. Both ends run one version of
/// preshape, so this is no format. Nothing in a message is ever executed.
namespace preshape {

class Writer {
 public:
  Writer& number(int64_t value);
  Writer& numbers(std::span<const int64_t> values);
  Writer& text(std::string_view value);
  /// Leaves the names out.
  Writer& signature(const Signature& tensors);

  std::string bytes;
};

/// Each method throws Error if the message ends too soon.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t number();
  std::vector<int64_t> numbers();
  std::string text();
  Signature signature();
  /// A number of items that each take at least `bytes` of what remains.
  size_t count(size_t bytes = sizeof(int64_t));
  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(size_t bytes);

  std::string_view rest_;
};

}  // namespace preshape
