// Reads a plan, writes and reads it again, and evaluates it.
#include "shape_infer/plan/json.h"
#include "shape_infer/plan/show.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"

namespace preshape {

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    const Plan plan = parse_plan({data, size});
    parse_plan(plan_text(plan));
    std::vector<std::vector<int64_t>> shapes;
    for (const PlanInput& input : plan.inputs) {
      auto& shape = shapes.emplace_back();
      for (const Expr& dim : input.tensor.shape) shape.push_back(dim.constant().value_or(8));
    }
    plan_table(plan, plan.try_bind(shapes));
    bound_plan_json(plan, plan.bind(shapes));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}

}  // namespace preshape
