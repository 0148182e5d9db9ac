// One rank of a C++ pipeline whose trace and first forward are SIMULATED by sleeps. Start it with
// torchrun, as `cpp_pipeline.py --depth` does.
#include <ATen/ops/ones.h>

#include <iostream>
#include <thread>
#include <utility>

#include "pp/pipeline.h"
#include "pp/stage_tracer.h"
#include "shape_infer/support/json.h"

namespace {

using namespace preshape;
using namespace std::chrono_literals;

pp::Stage slow_stage() {
  const at::Tensor weight = at::ones({8}).requires_grad_();
  pp::Stage stage{.parameters = {{"weight", weight}}, .slow_calls = 1, .repeatable = true};
  stage.forward = [weight, warm = false](const pp::Tensors& received,
                                         const pp::Tensors& inputs) mutable {
    if (!std::exchange(warm, true)) std::this_thread::sleep_for(1s);
    return pp::Tensors{(received.empty() ? inputs : received).at(0).mul(weight)};
  };
  stage.tracer = std::make_shared<pp::StageTracer>();
  stage.tracer->key = [] { return CacheKey{"slow stage", {}}; };
  stage.tracer->trace = [](const action::Trace& request) {
    std::this_thread::sleep_for(500ms);
    const BoundTensor& input = request.call.tensors.at(0);
    const TensorSpec output{"output", {input.shape.begin(), input.shape.end()}, input.dtype, true};
    return Json{{"inputs", Json::array({input.shape})},
                {"outputs", Json::array({output})},
                {"ranges", Json::object()},
                {"conditions", Json::array()}};
  };
  return stage;
}

}  // namespace

int main() try {
  pp::Group group(pp::gloo_transport());
  pp::Pipeline pipeline(group, slow_stage(), pp::Schedule::kGPipe);
  pp::Microbatch microbatch{.target = at::ones({2, 8})};
  if (group.rank() == 0) microbatch.inputs = {at::ones({2, 8})};
  for (int step = 0; step < 2; ++step) {
    pipeline.step({microbatch, microbatch}, [](const pp::Tensors& outputs, const auto& target) {
      return outputs[0].mul(target).sum();
    });
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
