// Linked with the objects of the preshape command, this makes preshape-torchscript.

#include "shape_infer/pt2/reader.h"
#include "shape_infer/torchscript/reader.h"

namespace preshape {
namespace {

[[maybe_unused]] const bool kRegistered = set_torchscript_reader(read_torchscript);

}  // namespace
}  // namespace preshape
