#include "shape_infer/plan/plan.h"

#include "shape_infer/plan/json.h"
#include "shape_infer/plan/show.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/json.h"
#include "tests/errors.h"

namespace preshape {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Every later release must open this file, so it is never edited.
const std::filesystem::path kFrozen = PRESHAPE_TESTS_DIR "/shape_infer/plan/version_1.json";

Plan edited(const std::string& from, const std::string& to) {
  std::string text = read_file(kFrozen, 1U << 20U);
  return parse_plan(text.replace(text.find(from), from.size(), to));
}

TEST(Plan, OpensVersion1) {
  const Plan plan = load_plan(kFrozen);
  const Bindings values = plan.bind({{3, 200}, {3, 202}});
  EXPECT_EQ(values, (Bindings{{"batch", 3}, {"half", 100}}));
  EXPECT_THAT(plan.evaluate(0, values),
              ElementsAre(BoundTensor{"hidden", {3, 200, 64}, DType::kBFloat16, false, true},
                          BoundTensor{"chosen", {100, 34}, DType::kInt32}));
  EXPECT_THAT(
      plan.evaluate(1, values),
      ElementsAre(BoundTensor{
          "sharded", {600, 64}, DType::kFloat32, true, true, Sharding{{"tp"}, {2}, {"shard(1)"}}}));
  EXPECT_EQ(one_line(plan), one_line(parse_json(read_file(kFrozen, 1U << 20U))));
}

TEST(Plan, NeedsFewFieldsWhenWrittenByHand) {
  const Plan plan = parse_plan(R"({"format": "preshape-plan", "version": 1,
      "inputs": [{"shape": [2.0], "dtype": "int64"}],
      "boundaries": [[{"shape": [2, "4*4"], "dtype": "float16", "requires_grad": true}]]})");
  EXPECT_EQ(plan.stages.size(), 2);
  EXPECT_THAT(plan.evaluate(0, plan.bind({{2}})),
              ElementsAre(BoundTensor{"", {2, 16}, DType::kFloat16, true, true}));
}

TEST(Plan, RefusesShapesOutsideItsConditions) {
  const Plan plan = load_plan(kFrozen);
  const std::vector<std::pair<std::vector<std::vector<int64_t>>, std::string>> cases = {
      {{{2, 8}}, "has 2 inputs"},
      {{{2, 9}, {2, 11}}, "input 0 (ids) has shape [2, 9]"},
      {{{2, 8}, {3, 10}}, "where batch is 2"},
      {{{2, 8}, {2, 10, 1}}, "input 1 (mask)"},
      {{{0, 8}, {0, 10}}, "only if batch >= 1, but batch is 0"},
      {{{2, 8192}, {2, 8194}}, "only if half <= 2048"},
      {{{2, 6}, {2, 8}}, "half % 2 == 0 or batch == 1, but batch is 2, half is 3"}};
  for (const auto& item : cases) {
    EXPECT_ERROR(plan.bind(item.first), item.second);
    EXPECT_FALSE(plan.try_bind(item.first));
  }
  EXPECT_TRUE(plan.try_bind({{1, 6}, {1, 8}}));
}

TEST(Plan, RefusesSizesThatAreNegativeOrOverflow) {
  EXPECT_ERROR(edited("(half + 2)//3", "half - 9").evaluate(0, {{"batch", 1}, {"half", 4}}),
               "is negative");
  EXPECT_ERROR(load_plan(kFrozen).evaluate(1, {{"batch", INT64_MAX / 256}, {"half", 4}}),
               "boundary 1, sharded [2*batch*half, 64]: a size overflows");
}

TEST(Plan, RefusesANewerVersionBeforeItsFields) {
  EXPECT_ERROR(edited(R"("version": 1)", R"("novel": 0, "version": 2)"),
               "format version 2, but this release reads up to 1; upgrade preshape");
}

TEST(Plan, NamesTheFieldThatIsWrong) {
  EXPECT_ERROR(edited("preshape-plan", "other"), "not a plan");
  EXPECT_ERROR(edited("64]", "-64]"), "boundaries[0][0].shape[2]: -64 is negative");
  EXPECT_ERROR(edited("[0, 2]", "7"), "tied[0].stages: expected a list, but found 7");
  EXPECT_ERROR(edited("\"version\": 1,", "\"version\": 1"), "at line 4,");
  EXPECT_ERROR(edited("64]", "64.5]"), "shape[2]: expected an integer");
  EXPECT_ERROR(edited("2*batch*half", "2*batch*"), "boundaries[1][0].shape[0]: cannot read");
  EXPECT_ERROR(edited("2*batch*half", "seq"), "seq is not among the plan's symbols");
  EXPECT_ERROR(edited("bfloat16", "bfloat"), "boundaries[0][0].dtype: \"bfloat\" is not a dtype");
  EXPECT_ERROR(edited("bfloat16", "int8"), "cannot have a gradient");
  EXPECT_ERROR(edited("\"gradient\": true", "\"gradeint\": true"), "the nearest is \"gradient\"");
  EXPECT_ERROR(edited("\"stage\": 1", "\"stage\": 3"), "inputs[1].stage: the plan has no stage 3");
  EXPECT_ERROR(edited("\"name\": \"half\"", "\"name\": \"batch\""), "batch is declared twice");
  EXPECT_ERROR(edited("[0, 2]", "[2, 2]"), "tied[0]");
  EXPECT_ERROR(edited("[2]", "[2, 2]"), "one item for each dimension of the mesh");
  EXPECT_ERROR(edited("half % 2 == 0", "half % 2"), "conditions[0]");
}

TEST(Plan, ShowsFormulasAndBytes) {
  const Plan plan = load_plan(kFrozen);
  EXPECT_THAT(plan_table(plan), HasSubstr("Boundary 1: 512*batch*half bytes = 4.0 KiB"));
  EXPECT_THAT(plan_table(plan, plan.bind({{4, 2048}, {4, 2050}})), HasSubstr("2.0 MiB"));
}

TEST(Plan, ReadsShapesAsPeopleTypeThem) {
  for (const char* text : {"4x2048", "4,2048", "[4, 2048]", " (4, 2048,) ", "4 2048", "4\u00d72048",
                           "torch.Size([4, 2048])"}) {
    EXPECT_THAT(parse_shape(text), ElementsAre(4, 2048)) << text;
  }
  EXPECT_THAT(parse_shape("[]"), ElementsAre());
  for (const char* text : {"", "4x", "x4", "4,,8", "[4, 8", "4x-8", "4.0", "4k"}) {
    EXPECT_ERROR(parse_shape(text), "is not a shape") << text;
  }
}

}  // namespace
}  // namespace preshape
