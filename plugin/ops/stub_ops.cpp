// One operator for each method of a rehearsed stage's StubNeighbours. All texts are JSON.
#include "plugin/ops/machine_ops.h"
#include "plugin/ops/operator.h"
#include "shape_infer/support/json.h"

namespace preshape::ops {
namespace {

void stub_hear(int64_t handle, const std::string& forecast) {
  Locked(handle)->neighbours.value().hear(parse_json(forecast));
}

void stub_receive(int64_t handle, const std::string& outputs) {
  Locked(handle)->neighbours.value().receive(parse_json(outputs));
}

std::string stub_forecast(int64_t handle, bool over) {
  return one_line(Locked(handle)->neighbours.value().forecast(over));
}

std::string stub_outputs(int64_t handle) {
  return one_line(Locked(handle)->neighbours.value().outputs());
}

std::string stub_findings(int64_t handle) {
  return one_line(Locked(handle)->neighbours.value().findings());
}

}  // namespace

PRESHAPE_OP(stub_hear, "(int machine, str forecast) -> ()")
PRESHAPE_OP(stub_receive, "(int machine, str outputs) -> ()")
PRESHAPE_OP(stub_forecast, "(int machine, bool over) -> str")
PRESHAPE_OP(stub_outputs, "(int machine) -> str")
PRESHAPE_OP(stub_findings, "(int machine) -> str")

}  // namespace preshape::ops
