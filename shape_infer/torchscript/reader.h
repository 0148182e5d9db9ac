#pragma once

#include <filesystem>
#include <vector>

#include "shape_infer/graph/graph.h"

namespace c10 {
struct IValue;
}
namespace torch::jit {
struct Module;
}

namespace preshape {

/// Reads the forward method of a module made by torch.jit.trace, without running it.
/// `example_inputs` are tensors, or tuples or lists of them, and may be on the meta device. Each
/// of their dimensions becomes a symbol, such as x_dim0, whose traced value is the example's.
/// A trace records no types for intermediate values, so only rules can infer them.
/// Throws Error on scripted loops and branches.
Model read_torchscript(const torch::jit::Module& module,
                       const std::vector<c10::IValue>& example_inputs);

/// The same for tensor inputs of the given types, whose sizes are taken as they are. Before
/// infer(), the caller declares any symbols in Model::facts, each with a typical value as its hint.
Model read_torchscript(const torch::jit::Module& module, const std::vector<TensorType>& inputs);

/// Reads an archive, with the example inputs that torch.jit.trace saved in it. LibTorch loads the
/// weights too, and runs any __setstate__ in the archive, so the file must be trusted.
Model read_torchscript(const std::filesystem::path& path);

}  // namespace preshape
