#pragma once

#include <filesystem>

#include "pp/stage.h"

namespace preshape::pp {

/// Stage `index` of the exported model in a .pt2 archive, as `plan` cuts it. Only that stage's
/// weights are read. Stage 0 takes the model's tensor inputs, and the last returns its tensor
/// outputs. It starts in the mode that it was exported in.
///
/// Throws Error if the plan is for another model or has no such stage, or if the archive has no
/// weights or uses an operator that this process lacks.
Stage archive_stage(const std::filesystem::path& archive, const Plan& plan, int index,
                    c10::Device device = c10::kCPU);

}  // namespace preshape::pp
