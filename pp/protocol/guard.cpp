#include "pp/protocol/guard.h"

#include "shape_infer/support/text.h"

namespace preshape {

std::string describe(const BoundTensor& tensor) {
  std::string text = cat(dtype_name(tensor.dtype), ' ', shape_text(tensor.shape));
  if (tensor.sharding) {
    text += cat(" as ", shape_text(tensor.sharding->placements), " on mesh ",
                shape_text(tensor.sharding->mesh_shape));
  }
  return text;
}

std::optional<std::string> check_outputs(int64_t stage, const Signature& planned,
                                         const Signature& actual) {
  const auto where = [stage] {
    return cat("boundary ", stage, " (stage ", stage, " to stage ", stage + 1, ")");
  };
  if (planned.size() != actual.size()) {
    return cat(where(), ": the plan lists ", planned.size(), " tensors, but the stage returned ",
               actual.size());
  }
  for (size_t i = 0; i < planned.size(); ++i) {
    const BoundTensor& wanted = planned[i];
    const BoundTensor& found = actual[i];
    const auto which = [&] {
      return cat(where(), ", tensor ", i, wanted.name.empty() ? "" : " ", printable(wanted.name));
    };
    if (wanted.shape != found.shape || wanted.dtype != found.dtype ||
        wanted.sharding != found.sharding) {
      return cat(which(), ": the plan says ", describe(wanted), ", but the stage returned ",
                 describe(found));
    }
    if (found.requires_grad && !wanted.gradient) {
      return cat(which(), ": it requires a gradient, but the plan sends none back");
    }
  }
  return std::nullopt;
}

}  // namespace preshape
