#include <unistd.h>

#include "shape_infer/support/files.h"
#include "shape_infer/support/log.h"
#include "tests/errors.h"
#include "tests/pp/protocol/simulation.h"

namespace preshape::simulation {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAreArray;

class StepMachineTest : public ::testing::Test {
 protected:
  void SetUp() override { log::set_level("error"); }
  void TearDown() override { std::filesystem::remove_all(root_); }
  Settings fresh() { return {Activation::kOn, root_ / cat(++folders_)}; }
  Settings strict() {
    Settings settings = fresh();
    settings.strict = true;
    return settings;
  }

 private:
  static inline int folders_ = 0;
  std::filesystem::path root_ = cat(::testing::TempDir(), "preshape-machine-", getpid());
};

std::vector<Batch> steps(const std::vector<int64_t>& lengths, size_t microbatches = 4) {
  std::vector<Batch> batches;
  batches.reserve(lengths.size());
  for (const int64_t length : lengths) batches.push_back({std::vector(microbatches, length)});
  return batches;
}

Model adding(int64_t added, bool traceable) {
  return {[added](const Hop&, int64_t length) { return Signature{vector_of(length + added)}; },
          [=](int64_t) { return traceable ? std::optional(added) : std::nullopt; }};
}

/// Each stage is steady, misleads its trace, cannot be traced, or returns anything at all.
Model unruly(std::mt19937& random) {
  const auto draw = [&random](int64_t count) { return static_cast<int64_t>(random() % count); };
  std::vector<int64_t> habits(32);
  for (int64_t& habit : habits) habit = draw(6);
  const auto forward = [=](const Hop& hop, int64_t length) {
    const int64_t habit = habits[hop.stage];
    Signature outputs = {vector_of(habit < 3 ? length + 1 : draw(habit == 3 ? 9 : 40))};
    if (habit == 4 && draw(3) == 0) outputs[0].dtype = DType::kFloat64;
    if (habit == 4 && draw(3) == 0) outputs[0].gradient = false;
    if (habit == 4 && draw(3) == 0) outputs.push_back(vector_of(draw(5), false, DType::kInt64));
    if (habit == 5)
      outputs[0] = {"", {length}, DType::kFloat32, true, true, {{{"tp"}, {2}, {"replicate"}}}};
    return outputs;
  };
  const auto trace = [=](int64_t stage) {
    return habits[stage] == 2 ? std::nullopt : std::optional(habits[stage] == 1 ? draw(4) : 1);
  };
  const auto placement = [=] {
    return std::array{"replicate", "partial(sum)", "shard(0)"}[draw(3)];
  };
  return {forward, trace, placement};
}

class EverySchedule : public StepMachineTest, public ::testing::WithParamInterface<std::string> {
 protected:
  /// On 3 ranks.
  static int64_t stages() { return std::ssize(make_schedule(GetParam(), 3, 1, true).stage_ranks); }
};
INSTANTIATE_TEST_SUITE_P(Simulated, EverySchedule, ::testing::ValuesIn(kScheduleNames),
                         [](const auto& test) { return test.param; });

TEST_P(EverySchedule, WrongPredictionsAndDelaysCauseNoDeadlockAndNoWrongTransfer) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  Totals sum;
  for (int64_t ranks = 2; ranks <= 16; ++ranks) {
    const Settings settings = fresh();
    // The second start has the cache of another model.
    for (int start = 0; start < (ranks <= 6 ? 2 : 1); ++start) {
      Job job(GetParam(), ranks, settings, random(), std::nullopt, random() % 2 == 0);
      job.model = unruly(random);
      std::vector<Batch> batches(ranks <= 6 ? 6 : 3);
      for (Batch& batch : batches) {
        batch.training = random() % 4 != 0;
        batch.lengths.resize(1 + (random() % (ranks + 2)));
        for (int64_t& length : batch.lengths) length = 1 + static_cast<int64_t>(random() % 4);
      }
      const Totals totals = job.run(batches);
      sum.headers += totals.headers;
      sum.out_of_band += totals.out_of_band;
      sum.paddings += totals.paddings;
      job.catch_up();
      EXPECT_EQ(checkpoint_text(job.machine(0).checkpoint()),
                checkpoint_text(job.machine(ranks - 1).checkpoint()));
    }
  }
  EXPECT_THAT((std::array{sum.headers, sum.out_of_band, sum.paddings}), Each(::testing::Gt(50)));
}

TEST_P(EverySchedule, LateInputsAreForecastOneByOneAndNeverTraced) {
  const Settings settings = strict();
  const auto job = [&] { return Job(GetParam(), 3, settings, 0, std::nullopt, false, true, true); };
  Job cold = job();
  const Totals first = cold.run({{{5, 9, 7, 12}}});
  EXPECT_EQ(first.headers, 4 * (stages() - 1));
  const Totals later = cold.run({{{30, 2, 2, 17}}, {{8, 40, 3}}});
  EXPECT_EQ(first.traces + later.traces + later.headers + later.corrections, 0);
  const Totals warm = job().run({{{6, 50, 11, 4}}});
  EXPECT_EQ(warm.headers, stages() - 1);
  EXPECT_EQ(warm.corrections, 0);
  // After its first wrong forecast, the first stage makes no other in that step.
  cold.model = adding(2, false);
  cold.run({{{5, 9, 7, 12}}});
  EXPECT_EQ(cold.machine(0).boundaries().at(0).corrections, 1);
}

TEST_P(EverySchedule, WrongLateForecastsAndDelaysCauseNoDeadlockAndNoWrongTransfer) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  int64_t corrections = 0;
  for (int64_t ranks = 2; ranks <= 8; ++ranks) {
    Job job(GetParam(), ranks, fresh(), random(), std::nullopt, false, true, true);
    job.model = unruly(random);
    std::vector<Batch> batches(6);
    for (Batch& batch : batches) {
      batch.training = random() % 4 != 0;
      batch.lengths.resize(1 + (random() % (ranks + 2)));
      for (int64_t& length : batch.lengths) length = 1 + static_cast<int64_t>(random() % 4);
    }
    corrections += job.run(batches).corrections;
  }
  EXPECT_GT(corrections, 20);
}

TEST_P(EverySchedule, ByDefaultOnlyAMissedSizeIsTracedAndNoStepWaitsForThat) {
  const Settings settings = fresh();
  Job cold(GetParam(), 3, settings);
  EXPECT_EQ(cold.run(steps({5, 5})).traces, 0);
  EXPECT_EQ(cold.run(steps({9})).traces, stages() - 1);
  const Totals later = cold.run(steps({30, 12}));
  EXPECT_EQ(later.traces + later.headers + later.corrections, 0);
  // The first microbatch of a run checks each boundary's cache entry.
  const Totals warm = Job(GetParam(), 3, settings).run(steps({7, 40}));
  EXPECT_EQ(warm.traces + warm.corrections, 0);
  EXPECT_EQ(warm.headers, stages() - 1);
}

TEST_P(EverySchedule, AStrictJobTakesNewSizesWithNoHeaderAndNoCorrection) {
  const Totals totals = Job(GetParam(), 3, strict()).run(steps({5, 9, 30, 1, 12}));
  EXPECT_EQ(totals.headers + totals.corrections, 0);
}

TEST_P(EverySchedule, AStaleEntryNeverSizesAReceive) {
  const Settings settings = fresh();
  for (const int64_t added : {1000, 1}) {
    Job job(GetParam(), 3, settings);
    job.model = adding(added, true);
    const Totals totals = job.run(steps({5, 5}));
    EXPECT_EQ(totals.paddings + totals.out_of_band, 0);
    EXPECT_EQ(totals.corrections > 0, added == 1);
  }
}

TEST_P(EverySchedule, WhatAnUnknownBoundarySendsTravelsOutOfBandIfHeadersAreForbidden) {
  Job job(GetParam(), 3, fresh(), 0, std::nullopt, false, false);
  const Totals first = job.run(steps({5}));
  EXPECT_EQ(first.headers, 0);
  EXPECT_GT(first.out_of_band, 0);
  EXPECT_EQ(job.run(steps({5})).out_of_band, 0);
}

TEST_P(EverySchedule, ByDefaultEveryStageIsPrimedOnceWhereStockWouldProbe) {
  std::vector<int64_t> all(stages());
  std::iota(all.begin(), all.end(), 0);
  for (const bool traceable : {true, false}) {
    for (const bool probes : {true, false}) {
      Job job(GetParam(), 3, fresh(), 0, std::nullopt, true);
      job.model = adding(1, traceable);
      std::vector<Batch> batches = steps({5, 5, 9, 1});
      for (Batch& batch : batches) batch.stock_probes = probes;
      EXPECT_THAT(job.run(batches).primed,
                  UnorderedElementsAreArray(all.data(), probes ? all.size() : 0));
    }
  }
}

TEST_P(EverySchedule, OnRequestEachStageIsPrimedOnceForEachKindOfShape) {
  Settings settings = fresh();
  settings.prime = Priming::kAlways;
  const auto primings = [&](const std::vector<int64_t>& lengths) {
    Job job(GetParam(), 3, settings, 0, std::nullopt, true);
    job.model = adding(0, true);
    return std::ssize(job.run(steps(lengths)).primed);
  };
  EXPECT_EQ(primings({5, 5, 9, 30, 12}), 2 * stages());
  EXPECT_EQ(primings({7, 4, 21}), stages());
  EXPECT_EQ(primings({7, 1, 21, 1}), 2 * stages());
}

TEST_F(StepMachineTest, AStageThatFailsOnAStaleForecastIsNotRunAgain) {
  const Settings settings = fresh();
  for (const int64_t added : {1, 2}) {
    Job job("1F1B", 2, settings, 0, std::nullopt, true);
    job.model = adding(added, true);
    job.model.accepts = [=](int64_t stage, int64_t length) {
      return length == 5 + (stage * added);
    };
    EXPECT_EQ(std::ranges::count(job.run(steps({5})).primed, 1), 1);
  }
}

TEST_F(StepMachineTest, AFailedPrimingLeavesNoStageWaiting) {
  Job job("Interleaved1F1B", 2, fresh(), 0, std::nullopt, true);
  job.model = adding(1, false);
  job.model.accepts = [](int64_t stage, int64_t) { return stage != 1; };
  EXPECT_THAT(job.run(steps({5, 5})).primed, ElementsAre(0, 1, 2, 3));
}

TEST_F(StepMachineTest, ATraceThatFailsForAnOutsideReasonIsNotCached) {
  for (const bool external : {true, false}) {
    const Settings settings = fresh();
    Job first("GPipe", 2, settings, 0, std::nullopt, true);
    first.model = adding(1, false);
    first.model.failure.external = external;
    EXPECT_EQ(first.run(steps({5, 5})).traces, external ? 3 : 1);
    Settings later = settings;
    later.strict = true;
    const std::string error = error_of([&] { Job("GPipe", 2, later).run(steps({5})); });
    EXPECT_THAT(error, ::testing::HasSubstr(external ? "nothing was thrown" : "it branches"));
  }
}

TEST_F(StepMachineTest, AStageIsTracedOnAGuessBeforeItsForecastAndAgainIfThatWasWrong) {
  const auto traces = [&](int64_t added) {
    Job job("1F1B", 8, strict());
    job.model = adding(added, true);
    return job.run(steps({5})).traces;
  };
  EXPECT_EQ(traces(0), 7);
  EXPECT_GT(traces(1), 7);
}

TEST_F(StepMachineTest, ARanksMessagesInASteadyStepDoNotGrowWithTheDepth) {
  for (const int64_t ranks : {4, 64}) {
    Job job("1F1B", ranks, fresh());
    job.run(steps({5, 6}, 8));
    std::vector<int64_t> frames = job.run(steps({7}, 8)).frames;
    EXPECT_EQ(frames.back(), 0);
    frames.pop_back();
    EXPECT_THAT(frames, Each(1 + 8));
  }
}

TEST_F(StepMachineTest, AnUntraceableStageIsLearntAsAFormulaAndCached) {
  const Settings settings = fresh();
  for (const bool warm : {false, true}) {
    Job job("1F1B", 3, settings);
    job.model = adding(3, false);
    if (!warm) job.run(steps({4, 7}));
    const Totals totals = job.run(steps({warm ? 100 : 50}));
    EXPECT_EQ(totals.traces + totals.corrections, 0);
    EXPECT_EQ(totals.headers, warm ? 2 : 0);
    job.catch_up();
    const Plan plan = job.machine(2).plan();
    EXPECT_THAT(plan.evaluate(1, plan.bind({{1000}}))[0].shape, ElementsAre(1006));
  }
}

TEST_F(StepMachineTest, ASizeThatDependsOnValuesIsBoundedAndHasNoPlan) {
  Job job("GPipe", 2, fresh());
  int64_t calls = 0;
  job.model.forward = [&](const Hop&, int64_t) { return Signature{vector_of(10 + (++calls % 5))}; };
  job.run(steps({20, 20}));
  const Totals totals = job.run(steps({20, 20}));
  EXPECT_EQ(totals.paddings, 8);
  EXPECT_EQ(totals.traces + totals.headers + totals.corrections, 0);
  job.catch_up();
  EXPECT_ERROR(job.machine(0).plan(), "boundary 0 has a size that depends on values");
}

TEST_F(StepMachineTest, AContextThatKeepsChangingIsNotTracedForEver) {
  Job job("GPipe", 2, strict());
  std::vector<Batch> batches = steps(std::vector<int64_t>(20, 5));
  for (Batch& batch : batches) batch.context = cat(&batch - batches.data());
  const Totals totals = job.run(batches);
  EXPECT_EQ(totals.traces, 3);
  EXPECT_EQ(totals.headers + totals.corrections, 0);
}

TEST_F(StepMachineTest, ACorrectionOutlivesTheCheckpointThatWasWrong) {
  Job first("GPipe", 2, fresh());
  first.run(steps({5}));
  first.catch_up();
  const Checkpoint stale = first.machine(1).checkpoint();
  const Settings settings = fresh();
  for (const int64_t corrections : {4, 0}) {
    Job job("GPipe", 2, settings);
    job.model = adding(2, true);
    job.machine(0).restore(stale);
    EXPECT_EQ(job.run(steps({5, 5})).corrections, corrections);
  }
}

TEST_F(StepMachineTest, PromisedShapesNeedNoNotesOnceSeenAndAreHeldTo) {
  for (const bool traceable : {true, false}) {
    Settings settings = fresh();
    settings.fixed_shapes = true;
    Job job("Interleaved1F1B", 2, settings);
    job.model = adding(1, traceable);
    EXPECT_GT(job.run(steps({5})).notes, 0);
    EXPECT_EQ(job.run(steps({5, 5})).notes, 0);
    EXPECT_ERROR(job.run(steps({6})),
                 "given [6] in microbatch 0, but PRESHAPE_FIXED_SHAPES promised [5]");
  }
  Job job("1F1B", 3, fresh());
  job.run(steps({4, 5}));
  EXPECT_EQ(job.run({{{9}, true, "", {{{{9}}}}}}).notes, 0);
  EXPECT_ERROR(job.run({{{7}, true, "", {{{{6}}}}}}),
               "given [7] in microbatch 0, but bind() promised [6]");
}

TEST_F(StepMachineTest, AGivenPlanNeedsNoNotesAndIsGuarded) {
  Job traced("1F1B", 3, fresh());
  traced.run(steps({4, 5}));
  traced.catch_up();
  Job job("1F1B", 3, fresh(), 0, traced.machine(0).plan());
  const Totals totals = job.run(steps({8, 100}));
  EXPECT_EQ(totals.notes + totals.traces, 0);
  job.model = adding(2, true);
  EXPECT_ERROR(
      job.run(steps({8})),
      "boundary 0 (stage 0 to stage 1), tensor 0: the plan says float32 [9], but the stage "
      "returned float32 [10]");
}

Json frozen(const char* name) {
  return parse_json(read_file(cat(PRESHAPE_TESTS_DIR "/pp/protocol/", name), 1U << 20U));
}

TEST_F(StepMachineTest, ReadsEveryVersionOfTheCheckpointAndRefusesANewerOne) {
  for (const char* name : {"checkpoint_v1.json", "checkpoint_v2.json"}) {
    Job job("GPipe", 2, fresh());
    job.model = {[](const Hop&, int64_t length) { return Signature{vector_of(2 * length)}; }};
    job.machine(0).restore(parse_checkpoint(one_line(frozen(name))));
    const Totals totals = job.run(steps({11}));
    EXPECT_EQ(totals.traces + totals.corrections, 0) << name;
    EXPECT_EQ(totals.headers, 1) << name;
  }
  Json newest = frozen("checkpoint_v2.json");
  EXPECT_EQ(checkpoint_text(parse_checkpoint(one_line(newest))), one_line(newest));
  newest["entries"][0]["seen"] = 7;
  EXPECT_ERROR(parse_checkpoint(one_line(newest)), "must be array");
  newest["version"] = 3;
  EXPECT_ERROR(parse_checkpoint(one_line(newest)), "format version 3");
}

}  // namespace
}  // namespace preshape::simulation
