#include "shape_infer/pt2/reader.h"

#include <algorithm>

#include "shape_infer/pt2/schema.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using namespace pt2;

constexpr uint64_t kMaxJsonBytes = uint64_t{1} << 30U;

Model (*torchscript_reader)(const std::filesystem::path&) = nullptr;

bool is_torchscript(const Archive& archive) { return archive.find("constants.pkl") != nullptr; }

[[noreturn]] void fail(const Archive& archive, std::string_view cause) {
  throw Error(cat("cannot read ", printable(archive.path().string()), ": ", cause));
}

/// "model", unless the archive was packaged under another name.
std::string program_name(const Archive& archive) {
  if (archive.find("models/model.json") != nullptr) return "model";
  std::vector<std::string> names;
  for (const auto& [name, member] : archive.members()) {
    if (name.starts_with("models/") && name.ends_with(".json")) {
      names.push_back(name.substr(7, name.size() - 12));
    }
  }
  if (names.size() == 1) return names[0];
  if (!names.empty()) fail(archive, "it holds several programs; save each in its own file");
  if (is_torchscript(archive)) {
    fail(archive,
         "it is a TorchScript archive, and this build of preshape reads only torch.export's. "
         "Export the model with torch.export, or build the CMake package (docs/cpp.md) and run "
         "its preshape-torchscript with the same arguments");
  }
  if (archive.find("data.pkl") != nullptr) {
    fail(archive, "it is a checkpoint from torch.save, with no graph; use torch.export.save");
  }
  fail(archive,
       "it holds no exported program; torch.export.save of PyTorch 2.10 or later writes one");
}

std::vector<int64_t> plain_integers(Element list) {
  std::vector<int64_t> values;
  for (const Element item : items(list)) values.push_back(integer_of(choice(item).second));
  return values;
}

void add_stored(const Archive& archive, std::string_view folder, const std::string& text,
                StoredTensors& stored) {
  simdjson::dom::parser parser;
  for (const auto [name, entry] : fields(at(parse_json(parser, text), "config"))) {
    const auto meta = find(entry, "tensor_meta");
    const auto dtype = meta ? dtype_of(at(*meta, "dtype")) : std::nullopt;
    if (!dtype) continue;
    StoredTensor tensor{cat(folder, text_of(at(entry, "path_name"))),
                        boolean_of(at(entry, "use_pickle")),
                        *dtype,
                        plain_integers(at(*meta, "sizes")),
                        plain_integers(at(*meta, "strides")),
                        integer_of(choice(at(*meta, "storage_offset")).second),
                        boolean_of(at(*meta, "requires_grad"))};
    // PyTorch files all the meta or fake weights of one dtype under a single empty member.
    const Archive::Member* member = archive.find(tensor.member);
    if (member == nullptr || member->size == 0) tensor.member.clear();
    stored.emplace(name, std::move(tensor));
  }
}

}  // namespace

StoredTensors stored_tensors(const Archive& archive) {
  StoredTensors stored;
  const std::string program = program_name(archive);
  for (const char* kind : {"weights", "constants"}) {
    const std::string folder = cat("data/", kind, '/');
    const std::string config = cat(folder, program, '_', kind, "_config.json");
    if (archive.find(config) == nullptr) continue;
    const std::string text = archive.read(config, kMaxJsonBytes);
    try {
      add_stored(archive, folder, text, stored);
    } catch (const Error& error) {
      fail(archive, cat(printable(config), ": ", error.what()));
    }
  }
  return stored;
}

std::string program_text(const Archive& archive) {
  return archive.read(cat("models/", program_name(archive), ".json"), kMaxJsonBytes);
}

Model read_model(const Archive& archive) {
  if (reads_as_torchscript(archive)) {
    return torchscript_reader(archive.path());
  }
  const std::string text = program_text(archive);
  const StoredTensors stored = stored_tensors(archive);
  try {
    return parse_program(text, stored);
  } catch (const Error& error) {
    fail(archive, error.what());
  }
}

Model read_model(const std::filesystem::path& path) { return read_model(Archive(path)); }

bool reads_as_torchscript(const Archive& archive) {
  return torchscript_reader != nullptr && is_torchscript(archive);
}

bool set_torchscript_reader(Model (*read)(const std::filesystem::path&)) {
  torchscript_reader = read;
  return true;
}

}  // namespace preshape
