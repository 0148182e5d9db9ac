#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

/// Defines torch.ops.preshape.<function> with the given arguments and results.
#define PRESHAPE_OP(function, signature) \
  [[maybe_unused]] const bool defines_##function = define(#function, signature, boxed<function>);

struct AtenTensorOpaque;

namespace preshape::ops {

/// One value on the stack of LibTorch's stable ABI. Whoever reads it owns it.
using Slot = uint64_t;

/// A dense tensor of bytes on the host.
class ByteTensor {
 public:
  std::span<char> memory() const;

 private:
  friend void unbox(Slot slot, ByteTensor& value);
  std::shared_ptr<AtenTensorOpaque> tensor_;
};

inline void unbox(Slot slot, int64_t& value) { value = static_cast<int64_t>(slot); }
inline void unbox(Slot slot, bool& value) { value = static_cast<uint8_t>(slot) != 0; }
inline void unbox(Slot slot, double& value) { value = std::bit_cast<double>(slot); }
void unbox(Slot slot, std::string& value);
void unbox(Slot slot, std::vector<int64_t>& values);
void unbox(Slot slot, std::vector<std::string>& values);
void unbox(Slot slot, ByteTensor& value);

inline void box(Slot* stack, int64_t value) { *stack = static_cast<Slot>(value); }
void box(Slot* stack, const std::string& value);
void box(Slot* stack, const std::vector<int64_t>& values);

template <typename... Values>
void box(Slot* stack, const std::tuple<Values...>& values) {
  std::apply([&](const Values&... each) { (box(stack++, each), ...); }, values);
}

/// The results take the place of the arguments.
template <typename Result, typename... Arguments>
void call_on(Slot* stack, Result (*function)(Arguments...)) {
  std::tuple<std::decay_t<Arguments>...> arguments;
  std::apply([next = stack](auto&... each) mutable { (unbox(*next++, each), ...); }, arguments);
  if constexpr (std::is_void_v<Result>) {
    std::apply(function, arguments);
  } else {
    box(stack, std::apply(function, arguments));
  }
}

template <auto Function>
void boxed(Slot* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  call_on(stack, Function);
}

bool define(const char* name, const char* signature, void (*function)(Slot*, uint64_t, uint64_t));

}  // namespace preshape::ops
