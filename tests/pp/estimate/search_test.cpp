#include "pp/estimate/search.h"

#include <gtest/gtest.h>

#include <utility>

#include "tests/pp/estimate/pipelines.h"

namespace preshape::estimate {
namespace {

MadeUp with_head(MadeUp pipeline, Cut blocks, double head) {
  pipeline.blocks = std::move(blocks);
  pipeline.head = head;
  return pipeline;
}

std::optional<BetterCut> search(const MadeUp& pipeline, std::optional<double> memory = {}) {
  const Measurements measured = pipeline.measurements();
  return better_cut(measured, Simulation(measured, {}), memory);
}

TEST(BlockCosts, EqualThoseOfAPipelineThatIsCutThatWay) {
  for (const MadeUp& schedule : {one_f_one_b(4, 8), interleaved(2, 4, 2), zero_bubble(4, 8)}) {
    const Measurements measured = with_head(schedule, {3, 3, 3, 3}, 1).measurements();
    for (const Cut& cut : {Cut{3, 3, 3, 3}, Cut{6, 1, 5, 0}, Cut{1, 4, 2, 5}}) {
      const Costs moved = BlockCosts(measured, 0).under(cut);
      const Costs expected = measured_costs(with_head(schedule, cut, 1).measurements(), 0);
      for (size_t rank = 0; rank < moved.size(); ++rank) {
        EXPECT_NEAR(moved[rank].peak(), expected[rank].peak(), 1e-6);
        for (size_t i = 0; i < moved[rank].actions.size(); ++i) {
          EXPECT_NEAR(moved[rank].actions[i].seconds, expected[rank].actions[i].seconds, 1e-9);
          EXPECT_NEAR(moved[rank].actions[i].change, expected[rank].actions[i].change, 1e-6);
        }
      }
    }
  }
}

TEST(Search, MakesRoomForTheHead) {
  const BetterCut cut = search(with_head(gpipe(2, 8), {6, 6}, 4)).value();
  EXPECT_EQ(cut.blocks, (Cut{8, 4}));
  EXPECT_DOUBLE_EQ(cut.speedup, (16.0 + (7 * 10)) / (16 + (7 * 8)));
  EXPECT_EQ(search(with_head(gpipe(2, 8), {2, 2}, 9))->blocks, (Cut{4, 0}));
}

TEST(Search, SaysNothingWithinTheNoise) {
  EXPECT_FALSE(search(with_head(one_f_one_b(4, 8), {3, 3, 3, 3}, 0)));
  // With 51 and 49 blocks, the gain would be under 1%.
  EXPECT_FALSE(search(with_head(gpipe(2, 8), {50, 50}, 2)));
}

TEST(Search, AGainMustShowInTheRunsHoweverTheyDiffer) {
  // In each run, the last stage takes so many times as long as the first.
  const auto finds_cut = [](const std::vector<double>& factors) {
    Measurements measured = with_head(gpipe(2, 8), {6, 6}, 0).measurements();
    for (auto& segments : measured.stages[1].batches[0].segments) {
      for (Segment& segment : segments) {
        const double seconds = std::exchange(segment.seconds, factors)[0];
        for (double& each : segment.seconds) each *= seconds;
      }
    }
    return better_cut(measured, Simulation(measured, {}), {}).has_value();
  };
  EXPECT_TRUE(finds_cut({4, 2}));
  EXPECT_FALSE(finds_cut({4, 1}));
  EXPECT_TRUE(finds_cut({2, 1, 2, 2}));
  EXPECT_FALSE(finds_cut({3, 1, 1, 3, 3}));
}

TEST(Search, KeepsWithinTheMemory) {
  const MadeUp pipeline = with_head(one_f_one_b(2, 8), {6, 6}, 4);
  // On rank 0, a block takes 4000 bytes with its state, and keeps two microbatches.
  const BetterCut cut = search(pipeline, (7 * 6000) + 100).value();
  EXPECT_EQ(cut.blocks, (Cut{7, 5}));
  EXPECT_DOUBLE_EQ(cut.peaks[0], (7 * 6000) + 100);
  EXPECT_FALSE(search(pipeline, 30'000));
}

TEST(Search, PrefersASlowerCutThatFitsAtTheLongestLength) {
  MadeUp pipeline = with_head(one_f_one_b(2, 8), {6, 6}, 0);
  pipeline.lengths = {10, 100};
  const BetterCut cut = search(pipeline, 140'000).value();
  EXPECT_EQ(cut.blocks, (Cut{5, 7}));
  EXPECT_LT(cut.speedup, 1);
}

TEST(Search, BalancesAPipelineThatHasTooManyCutsToTry) {
  Cut blocks(16, 4);
  blocks[3] = blocks[9] = 6;
  blocks[4] = blocks[5] = 3;
  blocks[15] = 0;
  Cut even(16, 4);
  even[15] = 2;
  EXPECT_EQ(search(with_head(gpipe(16, 16), blocks, 2))->blocks, even);
}

}  // namespace
}  // namespace preshape::estimate
