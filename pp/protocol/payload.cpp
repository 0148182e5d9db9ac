#include "pp/protocol/payload.h"

#include <algorithm>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr int64_t kMaxTensorBytes = 100'000'000'000'000;

bool alike(const BoundTensor& left, const BoundTensor& right) {
  return left.shape.size() == right.shape.size() && left.dtype == right.dtype &&
         left.gradient == right.gradient && left.sharding == right.sharding;
}

}  // namespace

bool same_but_sizes(const Payload& left, const Payload& right) {
  return left.nesting == right.nesting && std::ranges::equal(left.tensors, right.tensors, alike);
}

bool same_types(const Payload& left, const Payload& right) {
  return same_but_sizes(left, right) &&
         std::ranges::equal(left.tensors, right.tensors, {}, &BoundTensor::shape,
                            &BoundTensor::shape);
}

Shapes StageInputs::shapes() const {
  Shapes found;
  for (int64_t i = 0; i < std::ssize(tensors) - integers; ++i) found.push_back(tensors[i].shape);
  return found;
}

std::string StageInputs::family() const {
  std::string text = context;
  for (const BoundTensor& tensor : tensors) {
    text += cat('|', tensor.name, ' ', dtype_name(tensor.dtype), tensor.requires_grad ? '+' : '-',
                tensor.shape.size());
    if (tensor.sharding) text += join(tensor.sharding->placements);
  }
  return text;
}

StageInputs all_inputs(const Payload& received, const StageInputs& given) {
  StageInputs inputs{received.tensors, given.context, given.integers};
  if (!received.nesting.empty()) inputs.context += digest(received.nesting);
  for (BoundTensor& tensor : inputs.tensors) {
    tensor.name.clear();
    tensor.requires_grad = tensor.gradient;
    tensor.gradient = false;
  }
  inputs.tensors.insert(inputs.tensors.end(), given.tensors.begin(), given.tensors.end());
  return inputs;
}

int64_t byte_count(const BoundTensor& tensor) {
  int64_t bytes = dtype_bytes(tensor.dtype);
  for (const int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes > kMaxTensorBytes) {
      throw Error(cat("no buffer can hold the tensor ", describe(tensor)));
    }
  }
  return bytes;
}

std::string describe(const BoundTensor& tensor) {
  std::string text = cat(dtype_name(tensor.dtype), ' ', shape_text(tensor.shape));
  if (tensor.sharding) {
    text += cat(" as ", shape_text(tensor.sharding->placements), " on mesh ",
                shape_text(tensor.sharding->mesh_shape));
  }
  return text;
}

std::optional<std::string> check_outputs(int64_t stage, std::string_view source,
                                         const Payload& expected, const Payload& actual) {
  const auto where = [stage] {
    return cat("boundary ", stage, " (stage ", stage, " to stage ", stage + 1, ")");
  };
  if (expected.tensors.size() != actual.tensors.size()) {
    return cat(where(), ": ", source, ' ', expected.tensors.size(),
               " tensors, but the stage returned ", actual.tensors.size());
  }
  if (expected.nesting != actual.nesting) {
    return cat(where(), ": ", source, ' ', expected.nesting.empty() ? "tensors" : expected.nesting,
               ", but the stage returned ", actual.nesting.empty() ? "tensors" : actual.nesting);
  }
  for (size_t i = 0; i < expected.tensors.size(); ++i) {
    const BoundTensor& wanted = expected.tensors[i];
    const BoundTensor& found = actual.tensors[i];
    const auto which = [&] {
      return cat(where(), ", tensor ", i, wanted.name.empty() ? "" : " ", printable(wanted.name));
    };
    if (wanted.shape != found.shape || wanted.dtype != found.dtype ||
        wanted.sharding != found.sharding) {
      return cat(which(), ": ", source, ' ', describe(wanted), ", but the stage returned ",
                 describe(found));
    }
    if (found.gradient && !wanted.gradient) {
      return cat(which(), ": it requires a gradient, but ", source, " that none travels back");
    }
  }
  return std::nullopt;
}

}  // namespace preshape
