#include "pp/estimate/simulation.h"

#include <gtest/gtest.h>

#include "shape_infer/support/error.h"
#include "tests/pp/estimate/pipelines.h"

namespace preshape::estimate {
namespace {

double step_seconds(const MadeUp& pipeline, std::optional<double> bandwidth = {}) {
  const Measurements measured = pipeline.measurements();
  return Simulation(measured, bandwidth).play(measured_costs(measured, 0)).seconds();
}

TEST(Simulation, GivesTheBubblesThatAreKnownInClosedForm) {
  for (const int p : {1, 2, 4, 8}) {
    for (const int m : {p, 2 * p, 5 * p}) {
      SCOPED_TRACE(testing::Message() << p << " ranks, " << m << " microbatches");
      EXPECT_EQ(step_seconds(gpipe(p, m)), 3 * (m + p - 1));
      EXPECT_EQ(step_seconds(one_f_one_b(p, m)), 3 * (m + p - 1));
      // The bubble of Narayanan et al.: (p - 1) (F + B) of one chunk.
      EXPECT_EQ(step_seconds(interleaved(p, m, 3)), 3 * ((3 * m) + p - 1));
      // The bubble of Qi et al.: (p - 1) (F + I - W).
      EXPECT_EQ(step_seconds(zero_bubble(p, m)), (3 * m) + p - 1);
    }
  }
}

TEST(Simulation, TheSlowestStageSetsThePace) {
  MadeUp pipeline = gpipe(3, 6);
  pipeline.blocks = {1, 4, 2};
  EXPECT_EQ(step_seconds(pipeline), 3 * (7 + (5 * 4)));
  const Measurements measured = pipeline.measurements();
  const Costs costs = measured_costs(measured, 0);
  EXPECT_EQ(limiting_stage(measured, costs), 1);
  EXPECT_EQ(busy_seconds(costs[2]), 6 * 3 * 2);
}

TEST(Simulation, TransfersTakeTheirBytesOverTheBandwidth) {
  EXPECT_EQ(step_seconds(gpipe(4, 8), 2000), (3 * 11) + (2 * 3 * 0.5));
  // A link that is slower than the stages carries one microbatch after another.
  EXPECT_EQ(step_seconds(gpipe(2, 8), 100), (2 * 3) + (2 * 8 * 10));
  // A receive that is posted late cannot overlap with the pass before it.
  MadeUp late = gpipe(2, 8);
  late.posts_early = false;
  EXPECT_EQ(step_seconds(late, 2000), (3 * 9) + (2 * 8 * 0.5));
}

TEST(Simulation, NobodyWaitsForATransferOfNoBytes) {
  Measurements measured = gpipe(2, 4).measurements();
  for (TransferSize& size : measured.transfers[0]) size.backward = 0;
  EXPECT_EQ(Simulation(measured, {}).play(measured_costs(measured, 0)).seconds(), 1 + (3 * 4));
}

TEST(Simulation, TheSlowestOptimizerFollowsTheSchedule) {
  Measurements measured = gpipe(2, 2).measurements();
  measured.ranks[0].optimizer.seconds = 1;
  measured.ranks[1].optimizer.seconds = 5;
  EXPECT_EQ(Simulation(measured, {}).play(measured_costs(measured, 0)).seconds(), 9 + 5);
}

TEST(Simulation, RefusesAScheduleThatWouldHang) {
  MadeUp pipeline = gpipe(2, 2);
  pipeline.orders[0] = one_f_one_b(1, 2).orders[0];
  EXPECT_THROW(step_seconds(pipeline), Error);
}

TEST(Simulation, TheNoiseIsTheSpreadOfTheRuns) {
  Measurements measured = gpipe(1, 2).measurements();
  EXPECT_EQ(noise_of(measured, Simulation(measured, {})), 0);
  for (auto& segments : measured.stages[0].batches[0].segments) {
    for (Segment& segment : segments) segment.seconds.push_back(1.5 * segment.seconds[0]);
  }
  EXPECT_EQ(noise_of(measured, Simulation(measured, {})), 0.5);
}

}  // namespace
}  // namespace preshape::estimate
