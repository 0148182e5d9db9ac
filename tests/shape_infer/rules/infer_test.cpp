#include "shape_infer/rules/infer.h"

#include <string>
#include <utility>
#include <vector>

#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

Argument number(int64_t value) { return {value}; }

Argument numbers(const std::vector<int64_t>& values) {
  Argument::List list;
  for (const int64_t value : values) list.push_back({value});
  return {list};
}

class Infer : public ::testing::Test {
 protected:
  Infer() {
    model.facts.declare("batch", {.min = 1}, 2);
    model.facts.declare("seq", {.min = 1}, 12);
  }

  ValueId define(Type recorded) {
    model.graph.values.push_back({"", std::move(recorded)});
    return {static_cast<uint32_t>(model.graph.values.size() - 1)};
  }

  Argument input(Shape shape, bool requires_grad = false, DType dtype = DType::kFloat32) {
    model.graph.inputs.push_back(define(TensorType{std::move(shape), dtype, requires_grad}));
    return {model.graph.inputs.back()};
  }

  Argument call(std::string target, std::vector<NamedArgument> arguments, Type recorded = {}) {
    const ValueId output = define(std::move(recorded));
    model.graph.nodes.push_back({std::move(target), std::move(arguments), {output}});
    return {output};
  }

  Type type(const Argument& value) {
    return infer(model).types[std::get<ValueId>(value.value).index];
  }

  std::string shape(const Argument& value) {
    return shape_text(std::get<TensorType>(type(value)).shape);
  }

  /// Whether the conditions of the rules let these sizes through.
  bool admits(int64_t batch_size, int64_t length) {
    return all_of(infer(model).facts.assumed()).evaluate({{"batch", batch_size}, {"seq", length}});
  }

  Model model;
  Expr batch = Expr::symbol("batch");
  Expr seq = Expr::symbol("seq");
};

TEST_F(Infer, AnErrorNamesTheModuleTheLineAndTheShapes) {
  call("aten.linear.default",
       {{"input", input({batch, seq, 11008})}, {"weight", input({4096, 14336})}});
  model.scopes.push_back({"layers.17.down_proj", 0});
  model.graph.nodes[0].scope = 1;
  model.graph.nodes[0].source = "modeling_llama.py:184";
  EXPECT_EQ(error_of([&] { infer(model); }),
            "layers.17.down_proj (modeling_llama.py:184): aten.linear needs the input's last size "
            "to equal the weight's, but got float32 [batch, seq, 11008] and float32 [4096, 14336]");
}

TEST_F(Infer, AnErrorInANestedGraphIsPlacedOnce) {
  const Argument x = input({3});
  call("aten.transpose.int", {{"self", x}, {"dim0", number(0)}, {"dim1", number(1)}});
  model.graph.nodes[0].source = "inner.py:1";
  const auto nested = std::make_shared<const Graph>(model.graph);
  model.graph.nodes.clear();
  call("higher_order.wrap_with_set_grad_enabled", {{"", {false}}, {"", {nested}}, {"", x}});
  model.graph.nodes[0].source = "outer.py:2";
  EXPECT_EQ(error_of([&] { infer(model); }),
            "inner.py:1: aten.transpose needs a dimension from -1 to 0, but got float32 [3], "
            "dim0=0 and dim1=1");
}

TEST_F(Infer, ReshapingAndSlicingAssumeNothing) {
  const Argument flat = call("aten.view.default",
                             {{"self", input({batch, seq, 64})}, {"size", numbers({-1, 4, 16})}});
  const Argument tail =
      call("aten.slice.Tensor",
           {{"self", flat}, {"dim", number(0)}, {"start", number(1)}, {"end", number(INT64_MAX)}});
  EXPECT_TRUE(std::get<TensorType>(type(tail)).shape[0].same(batch * seq - 1)) << shape(tail);
  EXPECT_THAT(infer(model).facts.assumed(), IsEmpty());
}

TEST_F(Infer, AnOpenComparisonBecomesACondition) {
  const Argument grouped =
      call("aten.view.default", {{"self", input({seq})}, {"size", numbers({-1, 4})}});
  const Argument squeezed =
      call("aten.squeeze.dim", {{"self", input({batch, 3})}, {"dim", number(0)}});
  EXPECT_EQ(shape(grouped), shape_text(Shape{floor_div(seq, 4), 4}));
  EXPECT_EQ(shape(squeezed), "[batch, 3]");
  EXPECT_TRUE(admits(5, 40));
  EXPECT_FALSE(admits(5, 41));
  EXPECT_FALSE(admits(1, 40));
}

TEST_F(Infer, BroadcastingFollowsTheTrace) {
  model.facts.declare("batch", {.min = 1}, 1);
  EXPECT_EQ(shape(call("aten.add.Tensor", {{"self", input({batch})}, {"other", input({seq})}})),
            "[seq]");
  EXPECT_TRUE(admits(1, 7));
  EXPECT_TRUE(admits(1, 1));
  EXPECT_FALSE(admits(3, 7));
}

TEST_F(Infer, WhatFailsAtTheTracedSizesIsRejected) {
  call("aten.add.Tensor", {{"self", input({batch})}, {"other", input({seq})}});
  EXPECT_ERROR(infer(model), "aten.add needs shapes that broadcast");
}

TEST_F(Infer, AnUnknownValueKeepsTheOperatorThatItCameFrom) {
  const Argument odd = call("custom.odd.default", {{"x", input({seq})}});
  const Argument later = call("aten.relu.default", {{"self", odd}});
  EXPECT_THAT(std::get<Unknown>(type(later)).reason, HasSubstr("custom.odd"));
  EXPECT_ERROR(infer(model, {.rules_only = true}), "custom.odd.default cannot be inferred");
}

TEST_F(Infer, ARecordedTypeIsNotTrustedForRequiresGrad) {
  const TensorType recorded{{seq, 2}, DType::kFloat32, false};
  const Argument odd = call("custom.odd.default", {{"x", input({seq}, true)}}, recorded);
  EXPECT_EQ(shape(odd), "[seq, 2]");
  EXPECT_TRUE(std::get<TensorType>(type(odd)).requires_grad);
}

TEST_F(Infer, ADataDependentSizeHasAnOriginAndNoConditions) {
  const Argument x = call("aten.relu.default", {{"self", input({seq})}});
  const Argument rows = call("aten.nonzero.default", {{"self", x}});
  const Argument squeezed = call("aten.squeeze.default", {{"self", rows}});
  const Inference inference = infer(model);
  const Expr count = std::get<TensorType>(type(rows)).shape[0];
  EXPECT_EQ(inference.facts.hint(count), std::nullopt);
  EXPECT_EQ(inference.origins.at(count.str()), 1);
  EXPECT_THAT(inference.facts.assumed(), IsEmpty());
  EXPECT_THAT(std::get<Unknown>(type(squeezed)).reason, HasSubstr("depends on data"));
}

TEST_F(Infer, AWriteInPlaceReachesTheBase) {
  const Argument base = call("aten.zeros.default", {{"size", numbers({3, 4})}});
  const Argument copy = call("aten.clone.default", {{"self", base}});
  const Argument row =
      call("aten.select.int", {{"self", base}, {"dim", number(0)}, {"index", number(1)}});
  call("aten.add_.Tensor", {{"self", row}, {"other", input({4}, true)}});
  EXPECT_TRUE(std::get<TensorType>(type(base)).requires_grad);
  EXPECT_FALSE(std::get<TensorType>(type(copy)).requires_grad);
  EXPECT_EQ(infer(model).requires_grad_after.at(std::get<ValueId>(base.value).index), 3);
}

TEST_F(Infer, AWriteInPlaceMustFit) {
  call("aten.add_.Tensor", {{"self", input({4}, false, DType::kInt64)}, {"other", input({4})}});
  EXPECT_ERROR(infer(model), "fits the dtype it overwrites");
}

TEST_F(Infer, ProductsCostMoreThanPointwiseOperatorsAndViewsNothing) {
  const Argument y =
      call("aten.linear.default", {{"input", input({batch, seq, 8})}, {"weight", input({5, 8})}});
  call("aten.relu.default", {{"self", y}});
  call("aten.flatten.using_ints", {{"self", y}});
  EXPECT_THAT(infer(model).costs, ElementsAre(2 * 12 * 5 * 8 * 2, 2 * 12 * 5, 0));
}

TEST_F(Infer, OverflowIsAnError) {
  call("aten.flatten.using_ints", {{"self", input({INT64_MAX, 4})}});
  EXPECT_ERROR(infer(model), "aten.flatten: ");
}

}  // namespace
}  // namespace preshape
