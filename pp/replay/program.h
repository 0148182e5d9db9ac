#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <vector>

#include "shape_infer/graph/graph.h"

namespace preshape::pp {

/// Where a graph runs: what it names as the `traced` kind of device becomes `device`.
struct Placement {
  std::string traced;
  c10::Device device;
};

/// Nodes of a graph, replayed through LibTorch's dispatcher, so that autograd records them.
class Program {
 public:
  /// One for each of Graph::values.
  using Values = std::vector<c10::IValue>;

  /// Looks every operator up now, and throws Error on one that this process lacks.
  Program(const Graph& graph, const std::vector<uint32_t>& nodes,
          const std::vector<Argument>& results, const Placement& placement);

  /// `values` holds what the nodes read but do not compute. Each is dropped after its last use.
  std::vector<c10::IValue> run(Values values) const;

 private:
  struct Instruction {
    std::function<std::vector<c10::IValue>(const Values&)> call;
    std::vector<ValueId> outputs;
    std::vector<ValueId> last_uses;
    std::string where;
  };

  std::vector<Instruction> instructions_;
  std::vector<std::function<c10::IValue(const Values&)>> results_;
};

}  // namespace preshape::pp
