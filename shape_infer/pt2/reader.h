#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "shape_infer/graph/graph.h"
#include "shape_infer/pt2/archive.h"

namespace preshape {

/// How to rebuild a parameter, buffer or constant: a view of the bytes of one archive member.
struct StoredTensor {
  /// Empty if the archive has no data for it, as with meta and fake weights.
  std::string member;
  /// Whether the member is a pickle, as for a tensor subclass, and not raw bytes.
  bool pickled = false;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  /// In elements.
  int64_t offset = 0;
  /// When the archive was saved, which may be after the parameter was frozen.
  bool requires_grad = false;
};
/// By InputRole::name.
using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

StoredTensors stored_tensors(const Archive& archive);

/// The text of a .pt2 archive's graph. Throws Error if the archive is of another kind.
std::string program_text(const Archive& archive);

/// Reads an ExportedProgram in PyTorch's JSON schema. Symbols are renamed after the first input
/// and dimension that holds them, such as input_ids_dim1. Graph::inputs has only tensors, and
/// Graph::outputs only the user's outputs: each mutation that a functionalised graph returns
/// becomes a last node, aten.copy_.default, with no result.
Model parse_program(const std::string& text, const StoredTensors& stored);

/// Reads a .pt2 archive, or a TorchScript one if a reader for those is set. Never reads weights.
Model read_model(const Archive& archive);
Model read_model(const std::filesystem::path& path);

/// Whether this is a TorchScript archive and a reader for those is set.
bool reads_as_torchscript(const Archive& archive);
/// For a target that links LibTorch; it may be called from a static initialiser. Returns true.
bool set_torchscript_reader(Model (*read)(const std::filesystem::path& path));

}  // namespace preshape
