#include "pp/protocol/prime/input_profile.h"

namespace preshape {

// Integers that could have been positions within the tensors may lie beyond smaller ones.
bool InputProfile::is_valid_for(const Signature& received) const {
  if (ranges.size() != received.size() || shapes.size() != received.size()) return false;
  for (size_t i = 0; i < received.size(); ++i) {
    const std::vector<int64_t>& shape = received[i].shape;
    if (shape.size() != shapes[i].size()) return false;
    double elements = 1;
    for (size_t d = 0; d < shape.size(); ++d) {
      elements *= static_cast<double>(shapes[i][d]);
      for (const auto& [least, greatest] : ranges) {
        const bool outside = least > 0 ? least >= shape[d] : least < -shape[d];
        const bool position =
            static_cast<double>(greatest) <= elements && static_cast<double>(least) >= -elements;
        if (shape[d] < shapes[i][d] && outside && position) return false;
      }
    }
  }
  return true;
}

std::string layout_of(const StageInputs& inputs) {
  std::string text;
  for (int64_t i = 0; i < std::ssize(inputs.tensors) - inputs.integers; ++i) {
    const BoundTensor& tensor = inputs.tensors[i];
    text.append("|").append(tensor.name).append(" ").append(dtype_name(tensor.dtype));
    text.append("/").append(std::to_string(tensor.shape.size()));
  }
  return text;
}

bool holds_integers(const BoundTensor& tensor) {
  return !is_differentiable(tensor.dtype) && tensor.dtype != DType::kBool;
}

}  // namespace preshape
