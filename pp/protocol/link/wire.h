#pragma once

#include <cstdint>
#include <string>
#include <string_view>

/// The bytes of a control message: 64-bit words, and text after its length. Both ends run one
/// version of preshape, so the layout may change in any release. Nothing in a message is ever
/// executed.
namespace preshape {

class Writer {
 public:
  Writer& number(int64_t value);
  Writer& text(std::string_view value);

  std::string bytes;
};

/// Each method throws Error if the message ends too soon.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t number();
  std::string text();
  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(size_t bytes);

  std::string_view rest_;
};

}  // namespace preshape
