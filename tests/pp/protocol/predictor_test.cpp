#include "pp/protocol/predictor.h"

#include <unistd.h>

#include "pp/protocol/shelf.h"
#include "pp/protocol/wire.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

using Extents = std::vector<int64_t>;

StageInputs input(Extents shape) { return {{{"x", std::move(shape)}}}; }
Payload output(Extents shape) { return {{{"", std::move(shape)}}}; }

TEST(Predictor, FitsSumsProductsAndRoundedSizes) {
  const std::vector<std::function<int64_t(int64_t, int64_t)>> laws = {
      [](int64_t, int64_t length) { return length - 1; },
      [](int64_t, int64_t length) { return (3 * length) + 5; },
      [](int64_t rows, int64_t length) { return rows * length; },
      [](int64_t, int64_t length) { return length * length; },
      [](int64_t, int64_t length) { return length / 2; },
      [](int64_t, int64_t length) { return (length + 7) / 8 * 8; }};
  for (const auto& law : laws) {
    Predictor predictor;
    for (const auto& [rows, length] : {std::pair(2, 9), {3, 16}, {2, 35}, {5, 20}, {4, 41}}) {
      predictor.observe(input({rows, length}), output({rows, law(rows, length)}));
    }
    const Prediction found = Predictor::load(predictor.save()).predict(input({7, 1001}), true);
    ASSERT_EQ(found.state, BoundaryState::kLearnt);
    EXPECT_EQ(found.payload.tensors[0].shape, (Extents{7, law(7, 1001)}));
  }
}

TEST(Predictor, OneSampleSaysNothingOfOtherSizes) {
  Predictor predictor;
  predictor.observe(input({4}), output({4}));
  EXPECT_EQ(predictor.predict(input({4}), true).state, BoundaryState::kLearnt);
  EXPECT_EQ(predictor.predict(input({5}), true).state, BoundaryState::kUnknown);
}

TEST(Predictor, ABoundShrinksToTheRealSizeOnceThatStopsVarying) {
  Predictor predictor;
  for (const int64_t size : {8, 20, 12}) predictor.observe(input({30}), output({size}));
  EXPECT_GT(predictor.predict(input({30}), true).payload.tensors[0].shape[0], 20);
  for (int i = 0; i < 64; ++i) predictor.observe(input({30}), output({12}));
  EXPECT_EQ(predictor.predict(input({30}), true).payload.tensors[0].shape[0], 12);
}

TEST(Shelf, ReplicasThatDifferKeepTheirOwnEntries) {
  const auto folder = cat(::testing::TempDir(), "preshape-shelf-", getpid());
  const CacheKey key{"stage 0"};
  for (int run = 0; run < 3; ++run) {
    std::vector<Predictor> replicas = {Shelf(folder, 0).open(key), Shelf(folder, 1).open(key)};
    for (const int64_t rank : {0, 1}) {
      const Prediction found = replicas[rank].predict(input({9}), true);
      EXPECT_EQ(same_types(found.payload, output({4 + rank})), run > 0);
      replicas[rank].observe(input({9}), output({4 + rank}));
      Shelf(folder, rank).save(key, replicas[rank]);
    }
  }
  EXPECT_TRUE(Shelf(folder, 2).open(key).has_seen(input({9})));
  std::filesystem::remove_all(folder);
}

TEST(Wire, ATruncatedOrAlteredMessageIsReadOrRefused) {
  Signature tensors = output({2, 3}).tensors;
  tensors[0].sharding = {{"tp"}, {2}, {"shard(1)"}};
  const std::string bytes = Writer().signature(tensors).bytes;
  EXPECT_EQ(Reader(bytes).signature(), tensors);
  for (size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_ERROR(Reader(std::string_view(bytes).substr(0, i)).signature(), "damaged");
    std::string altered = bytes;
    altered[i] = '\x7f';
    EXPECT_THAT(error_of([&] { Reader(altered).signature(); }),
                ::testing::ContainsRegex("damaged|nothing was thrown"));
  }
}

TEST(Guard, NamesTheBoundaryTheTensorAndBothTypes) {
  const Payload planned = {{{"hidden", {2, 3}}}};
  const auto fault = [&](const Payload& actual) {
    return check_outputs(1, "the plan says", planned, actual).value_or("");
  };
  EXPECT_EQ(fault(output({2, 3})), "");
  EXPECT_EQ(fault(output({3, 2})),
            "boundary 1 (stage 1 to stage 2), tensor 0 hidden: the plan says float32 [2, 3], but "
            "the stage returned float32 [3, 2]");
  EXPECT_THAT(fault({}), ::testing::HasSubstr("says 1 tensors"));
  Payload trained = planned;
  trained.tensors[0].gradient = true;
  EXPECT_THAT(fault(trained), ::testing::HasSubstr("none travels back"));
}

}  // namespace
}  // namespace preshape
