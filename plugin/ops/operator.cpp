#include "plugin/ops/operator.h"

#include <stdexcept>

#include "plugin/ops/stable_abi.h"

namespace preshape::ops {
namespace {

static_assert(std::endian::native == std::endian::little, "a bool is the first byte of its slot");

/// 2.10, whose layout of the stack every later release keeps for us.
constexpr uint64_t kAbiVersion = (uint64_t{2} << 56U) | (uint64_t{10} << 48U);

void check(int32_t status) {
  if (status != 0) throw std::runtime_error("a call to LibTorch's stable ABI failed");
}

template <typename Object>
std::unique_ptr<Object, int32_t (*)(Object*)> own(Slot slot, int32_t (*destroy)(Object*)) {
  return {std::bit_cast<Object*>(slot), destroy};  // NOLINT(bugprone-bitwise-pointer-cast)
}

template <typename Item>
void unbox_list(Slot slot, std::vector<Item>& values) {
  const auto list = own(slot, torch_delete_list);
  size_t size = 0;
  check(torch_list_size(list.get(), &size));
  values.resize(size);
  for (size_t i = 0; i < size; ++i) {
    Slot item = 0;
    check(torch_list_get_item(list.get(), i, &item));
    unbox(item, values[i]);
  }
}

}  // namespace

std::span<char> ByteTensor::memory() const {
  void* data = nullptr;
  int64_t size = 0;
  check(aoti_torch_get_data_ptr(tensor_.get(), &data));
  check(aoti_torch_get_numel(tensor_.get(), &size));
  return {static_cast<char*>(data), static_cast<size_t>(size)};
}

void unbox(Slot slot, std::string& value) {
  const auto text = own(slot, torch_delete_string);
  const char* data = nullptr;
  size_t size = 0;
  check(torch_string_c_str(text.get(), &data));
  check(torch_string_length(text.get(), &size));
  value.assign(data, size);
}

void unbox(Slot slot, std::vector<int64_t>& values) { unbox_list(slot, values); }
void unbox(Slot slot, std::vector<std::string>& values) { unbox_list(slot, values); }

void unbox(Slot slot, ByteTensor& value) {
  value.tensor_ = own(slot, aoti_torch_delete_tensor_object);
}

void box(Slot* stack, const std::string& value) {
  StringOpaque* text = nullptr;
  check(torch_new_string_handle(value.data(), value.size(), &text));
  *stack = reinterpret_cast<Slot>(text);
}

void box(Slot* stack, const std::vector<int64_t>& values) {
  StableListOpaque* list = nullptr;
  check(torch_new_list_reserve_size(values.size(), &list));
  for (const int64_t value : values) check(torch_list_push_back(list, static_cast<Slot>(value)));
  *stack = reinterpret_cast<Slot>(list);
}

// Both libraries stay for as long as the process.
bool define(const char* name, const char* signature, void (*function)(Slot*, uint64_t, uint64_t)) {
  TorchLibraryOpaque* library = nullptr;
  check(aoti_torch_library_init_fragment("preshape", __FILE__, __LINE__, &library));
  check(aoti_torch_library_def(library, (std::string(name) + signature).c_str()));
  check(aoti_torch_library_init_impl("preshape", "CompositeExplicitAutograd", __FILE__, __LINE__,
                                     &library));
  check(torch_library_impl(library, name, function, kAbiVersion));
  return true;
}

}  // namespace preshape::ops
