// A zip file goes through the archive reader. Anything else is taken as the graph inside one, which
// mutation cannot reach through the zip's checksum. What is read is then planned, and its
// stages are written as Python.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "shape_infer/cut/flow.h"
#include "shape_infer/cut/partition.h"
#include "shape_infer/cut/planner.h"
#include "shape_infer/modules/python.h"
#include "shape_infer/pt2/reader.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

Model read(const std::string& bytes) {
  if (!bytes.starts_with("PK")) return parse_program(bytes, {});
  static const int file = memfd_create("archive", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), bytes.size(), 0) < 0) std::abort();
  return read_model(cat("/proc/self/fd/", file));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  log::set_level("off");
  try {
    const Model model = read({data, size});
    const Flow flow(model, {});
    const Modes modes(model);
    for (const Segment& stage : partition(flow, make_plan(model, {.stages = 2}))) {
      python_stage(flow, stage, modes);
    }
  } catch (const Error&) {
    return 0;
  }
  return 0;
}

}  // namespace preshape
