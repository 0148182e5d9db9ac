// Graphs that PyTorch would not write. tests/plugin/planning has those that it does.
#include "shape_infer/pt2/reader.h"

#include "shape_infer/cut/flow.h"
#include "shape_infer/cut/partition.h"
#include "shape_infer/cut/planner.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

/// relu(x) in the module `first`, then neg in `second`.
constexpr std::string_view kProgram = R"json({"schema_version": {"major": 8, "minor": 15},
  "range_constraints": {"s7": {"min_val": 2, "max_val": 64}}, "guards_code": [],
  "graph_module": {
    "signature": {"input_specs": [{"user_input": {"arg": {"as_tensor": {"name": "x"}}}}],
                  "output_specs": [{"user_output": {}}]},
    "graph": {
      "nodes": [
        {"target": "torch.ops.aten.relu.default", "outputs": [{"as_tensor": {"name": "relu"}}],
         "inputs": [{"name": "self", "arg": {"as_tensor": {"name": "x"}}}],
         "metadata": {"nn_module_stack": "L__self__,,M;getattr(L, 'first'),first,ReLU",
           "stack_trace": "File \"/a/net.py\", line 12, in f\n File \"/b/torch/nn/x.py\", line 3"}},
        {"target": "aten.neg.default", "outputs": [{"as_tensor": {"name": "neg"}}],
         "inputs": [{"name": "self", "arg": {"as_tensor": {"name": "relu"}}}],
         "metadata": {"nn_module_stack": "L__self__,,M;key,second,Neg"}}],
      "outputs": [{"as_tensor": {"name": "neg"}}],
      "tensor_values": {"x": {"dtype": 13, "layout": 7, "requires_grad": true,
        "device": {"type": "cpu"},
        "sizes": [{"as_expr": {"expr_str": "Symbol('s7')", "hint": {"as_int": 6}}}]}}}}})json";

Model read_with(const std::string& from = "", const std::string& to = "") {
  std::string text(kProgram);
  return parse_program(text.replace(text.find(from), from.size(), to), {});
}

std::string conditions(const std::string& guard) {
  return join(read_with("[]", "[\"" + guard + "\"]").facts.assumed());
}

TEST(Reader, ReadsNamesScopesAndSources) {
  const Model model = read_with();
  const Node& relu = model.graph.nodes[0];
  EXPECT_EQ(relu.target, "aten.relu.default");
  EXPECT_EQ(relu.source, "net.py:12");
  EXPECT_EQ(model.scopes[relu.scope].module, "first");

  const Plan plan = make_plan(model, {.split = {"second"}, .rules_only = true});
  EXPECT_THAT(plan.evaluate(0, plan.bind({{1}})),
              testing::ElementsAre(BoundTensor{"relu", {1}, DType::kBFloat16, true, true}));
  EXPECT_ERROR(plan.bind({{65}}), "x_dim0 <= 64");
  EXPECT_THAT(partition(Flow(model, {}), plan)[1].nodes, testing::ElementsAre(1));
}

TEST(Reader, FixesTheSizesOfAGuardThatItCannotExpress) {
  EXPECT_EQ(conditions("(L['x'].size()[0] % 3) == 0"), "x_dim0 % 3 == 0");
  EXPECT_EQ(conditions("L['x'].stride()[0] == 1"), "");
  EXPECT_EQ(conditions("math.sqrt(L['x'].size()[0]) < 3"), "x_dim0 == 6");
  EXPECT_EQ(conditions("L['y'].size()[0] < 9"), "x_dim0 == 6");
}

TEST(Reader, RefusesAMalformedGraph) {
  EXPECT_ERROR(read_with("{", ""), "not valid JSON");
  EXPECT_ERROR(read_with("\"nodes\"", "\"knots\""), "\"nodes\" is missing");
  EXPECT_ERROR(read_with("\"relu\"", "\"x\""), "defines x twice");
  EXPECT_ERROR(read_with("\"relu\"", "\"other\""), "uses relu before it defines it");
  EXPECT_ERROR(read_with("13", "99"), "the input x is not a supported tensor");
  EXPECT_ERROR(read_with("\"hint\"", "\"none\""), "has no traced value");
  EXPECT_ERROR(read_with("as_tensor", "as_sym_int"), "dynamic number");
}

TEST(Reader, HasLimits) {
  EXPECT_ERROR(read_with("[]", std::string(300, '[') + std::string(300, ']')), "nests deeper");
  EXPECT_ERROR(read_with("key,", std::string(300, ';')), "modules nest deeper");
  const std::vector<std::string> ones(65, R"({"as_int": 1})");
  EXPECT_ERROR(read_with("{\"as_expr\"", join(ones) + ", {\"as_expr\""), "64 dimensions");
}

}  // namespace
}  // namespace preshape
