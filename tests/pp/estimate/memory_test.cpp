#include <gtest/gtest.h>

#include "pp/estimate/growth.h"
#include "tests/pp/estimate/pipelines.h"

namespace preshape::estimate {
namespace {

TEST(Memory, ARankHoldsTheMicrobatchesThatAreInFlight) {
  const std::vector<Memory> ranks = peak_memory(one_f_one_b(4, 8).measurements());
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(ranks[rank].weights, 1000);
    EXPECT_EQ(ranks[rank].gradients, 1000);
    EXPECT_EQ(ranks[rank].optimizer, 2000);
    EXPECT_EQ(ranks[rank].activations, ((4 - rank) * 1000) + 100);
    EXPECT_EQ(ranks[rank].peak, 4000 + ranks[rank].activations);
  }
}

TEST(Memory, TheStagesOfARankCountTogether) {
  // Rank 0 runs 4 forwards ahead, over both of its stages, and then one more.
  EXPECT_EQ(peak_memory(interleaved(2, 8, 2).measurements())[0].peak, (2 * 4000) + 5000 + 100);
}

TEST(Memory, ThePeakMayComeBeforeAnyGradientOrInTheOptimizer) {
  MadeUp pipeline = gpipe(1, 3);
  pipeline.lengths = {100};
  Measurements measured = pipeline.measurements();
  EXPECT_EQ(peak_memory(measured)[0].gradients, 0);
  EXPECT_EQ(peak_memory(measured)[0].activations, 40'000);
  measured.ranks[0].optimizer.temporaries = 50'000;
  EXPECT_EQ(peak_memory(measured)[0].optimizer, 52'000);
  EXPECT_EQ(peak_memory(measured)[0].activations, 0);
}

TEST(Growth, IsExactAtOtherLengthsEvenWhereThePeakMoves) {
  MadeUp pipeline = gpipe(2, 4);
  pipeline.lengths = {8, 4, 16, 12};
  const Growth growth = growth_of(pipeline.measurements(), 0).value();
  // Up to a length of 31 the peak is in the first backward, and then in the last forward.
  for (const int64_t length : {1, 6, 31, 32, 5000}) {
    pipeline.lengths = {length};
    const double peak = peak_memory(pipeline.measurements())[0].peak;
    EXPECT_NEAR(growth.at(length), peak, 1e-9 * peak);
    EXPECT_EQ(growth.longest_within(peak + 1), length);
    EXPECT_EQ(growth.longest_within(peak - 1), length - 1);
  }
}

TEST(Growth, NeedsTwoLengths) {
  MadeUp pipeline = gpipe(1, 4);
  EXPECT_FALSE(growth_of(pipeline.measurements(), 0));
  pipeline.lengths = {4, 8};
  EXPECT_EQ(growth_of(pipeline.measurements(), 0)->at(6), 4000 + (4 * 600));
}

TEST(Growth, MeasuresBothEndsAndTheMiddle) {
  EXPECT_EQ(lengths_to_measure({128, 256, 512, 1024, 2048}),
            (std::vector<int64_t>{128, 1024, 2048}));
  EXPECT_TRUE(lengths_to_measure({}).empty());
}

}  // namespace
}  // namespace preshape::estimate
