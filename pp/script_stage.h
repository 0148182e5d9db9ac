#pragma once

#include <filesystem>

#include "pp/stage.h"

namespace torch::jit {
struct Module;
}

namespace preshape::pp {

/// A stage that runs a TorchScript module and shares its parameters. `forward` gets the received
/// tensors, then as many of the microbatch's inputs as it has further arguments. It returns a
/// tensor, or a tuple or list of them.
Stage script_stage(const torch::jit::Module& module);

/// Loads the module onto `device` first. Throws Error, naming the file, if it cannot.
Stage script_stage(const std::filesystem::path& file, c10::Device device = c10::kCPU);

}  // namespace preshape::pp
