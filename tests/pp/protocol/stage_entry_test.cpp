#include "pp/protocol/predict/stage_entry.h"

#include <unistd.h>

#include "pp/protocol/link/wire.h"
#include "pp/protocol/predict/entry_store.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

using Extents = std::vector<int64_t>;

StageInputs input(Extents shape) { return {{{"x", std::move(shape)}}}; }
Payload output(Extents shape) { return {{{"", std::move(shape)}}}; }

TEST(StageEntry, FitsSumsProductsAndRoundedSizes) {
  const std::vector<std::function<int64_t(int64_t, int64_t)>> laws = {
      [](int64_t, int64_t length) { return length - 1; },
      [](int64_t, int64_t length) { return (3 * length) + 5; },
      [](int64_t rows, int64_t length) { return rows * length; },
      [](int64_t, int64_t length) { return length * length; },
      [](int64_t, int64_t length) { return length / 2; },
      [](int64_t, int64_t length) { return (length + 7) / 8 * 8; }};
  for (const auto& law : laws) {
    StageEntry entry;
    for (const auto& [rows, length] : {std::pair(2, 9), {3, 16}, {2, 35}, {5, 20}, {4, 41}}) {
      entry.observe(input({rows, length}), output({rows, law(rows, length)}));
    }
    const Prediction found = StageEntry::load(entry.save()).predict(input({7, 1001}), true);
    ASSERT_EQ(found.state, BoundaryState::kLearnt);
    EXPECT_EQ(found.payload.tensors[0].shape, (Extents{7, law(7, 1001)}));
  }
}

TEST(StageEntry, OneSampleSaysNothingOfOtherSizes) {
  StageEntry entry;
  entry.observe(input({4}), output({4}));
  EXPECT_EQ(entry.predict(input({4}), true).state, BoundaryState::kLearnt);
  EXPECT_EQ(entry.predict(input({5}), true).state, BoundaryState::kUnknown);
}

TEST(StageEntry, ABoundShrinksToTheRealSizeOnceThatStopsVarying) {
  StageEntry entry;
  for (const int64_t size : {8, 20, 12}) entry.observe(input({30}), output({size}));
  EXPECT_GT(entry.predict(input({30}), true).payload.tensors[0].shape[0], 20);
  for (int i = 0; i < 64; ++i) entry.observe(input({30}), output({12}));
  EXPECT_EQ(entry.predict(input({30}), true).payload.tensors[0].shape[0], 12);
}

TEST(EntryStore, ReplicasThatDifferKeepTheirOwnEntries) {
  const auto folder = cat(::testing::TempDir(), "preshape-store-", getpid());
  const CacheKey key{"stage 0"};
  for (int run = 0; run < 3; ++run) {
    std::vector<StageEntry> replicas = {EntryStore(folder, 0).open(key),
                                        EntryStore(folder, 1).open(key)};
    for (const int64_t rank : {0, 1}) {
      const Prediction found = replicas[rank].predict(input({9}), true);
      EXPECT_EQ(same_types(found.payload, output({4 + rank})), run > 0);
      replicas[rank].observe(input({9}), output({4 + rank}));
      EntryStore(folder, rank).save(key, replicas[rank]);
    }
  }
  EXPECT_TRUE(EntryStore(folder, 2).open(key).has_seen(input({9})));
  std::filesystem::remove_all(folder);
}

TEST(Wire, ATruncatedOrAlteredMessageIsRefused) {
  const std::string bytes = Writer().text("a note").bytes;
  EXPECT_EQ(Reader(bytes).text(), "a note");
  for (size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_ERROR(Reader(std::string_view(bytes).substr(0, i)).text(), "damaged");
    std::string altered = bytes;
    altered[i] = '\xff';
    if (i < sizeof(int64_t)) EXPECT_ERROR(Reader(altered).text(), "damaged");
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
