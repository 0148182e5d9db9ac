// Evaluates boundary 0 of a plan file at ever new sizes.
#include <benchmark/benchmark.h>

#include <cstdio>
#include <exception>

#include "shape_infer/plan/plan.h"

namespace {

preshape::Plan plan;

void evaluate_boundary(benchmark::State& state) {
  preshape::Bindings values;
  for (const preshape::PlanSymbol& symbol : plan.symbols) values[symbol.name] = 4;
  int64_t step = 0;
  for ([[maybe_unused]] auto iteration : state) {
    if (!values.empty()) values.rbegin()->second = 2 + ++step % 8192;
    benchmark::DoNotOptimize(plan.evaluate(0, values));
  }
}
BENCHMARK(evaluate_boundary);

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  plan = preshape::load_plan(argc == 2 ? argv[1] : "plan.json");
  benchmark::RunSpecifiedBenchmarks();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
