#include "pp/protocol/agreement.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <random>

#include "pp/protocol/guard.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

using ::testing::ElementsAre;

BoundTensor tensor(std::vector<int64_t> shape, std::string name = "") {
  return {std::move(name), std::move(shape), DType::kFloat32};
}

/// A stand-in for a tracer: the stage doubles the length of its one input.
Json doubling(const TraceRequest& request) {
  const int64_t length = request.call.tensors[0].shape[0];
  const bool symbolic = !request.symbolic[0].empty();
  return Json::parse(cat(R"({"ranges":{"n":[2,null]},"conditions":[],"inputs":[[)",
                         symbolic ? "\"n\"" : cat(length),
                         R"(]],"outputs":[{"dtype":"float32","requires_grad":true,"shape":[)",
                         symbolic ? "\"2*n\"" : cat(2 * length), "]}]}"));
}

/// The ranks of one pipeline, stepped together in one thread.
class Job {
 public:
  Job(std::vector<int64_t> stage_ranks, const std::vector<std::filesystem::path>& caches)
      : stage_ranks_(std::move(stage_ranks)) {
    Settings settings;
    for (const auto& cache : caches) {
      settings.cache_dir = cache;
      ranks.emplace_back(Pipeline{stage_ranks_, static_cast<int64_t>(ranks.size()), {}, settings});
    }
  }

  void step(const std::vector<int64_t>& lengths) {
    rounds = traces = 0;
    for (size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].begin(step_of(rank, lengths));
    while (true) {
      std::vector<std::string> messages;
      for (Agreement& rank : ranks) {
        if (advance(rank) == Agreement::Action::kExchange) messages.push_back(rank.message());
      }
      if (messages.empty()) return;
      ASSERT_EQ(messages.size(), ranks.size()) << "some ranks would wait for ever";
      ASSERT_LE(++rounds, std::ssize(stage_ranks_));
      for (Agreement& rank : ranks) rank.absorb(messages);
    }
  }

  std::vector<Agreement> ranks;
  int64_t untraceable = -1;
  int64_t rounds = 0;
  int64_t traces = 0;

 private:
  Step step_of(size_t rank, const std::vector<int64_t>& lengths) const {
    Step step{true, std::ssize(lengths)};
    for (int64_t i = 0; i < std::ssize(stage_ranks_); ++i) {
      if (std::cmp_not_equal(stage_ranks_[i], rank)) continue;
      StageStep& stage = step.stages.emplace_back(StageStep{i, {}, CacheKey{cat("stage ", i), {}}});
      for (const int64_t length : lengths) {
        stage.given.push_back(i == 0 ? Call{{tensor({length}, "x")}} : Call{});
      }
    }
    return step;
  }

  Agreement::Action advance(Agreement& rank) {
    Agreement::Action action = rank.next();
    for (; action == Agreement::Action::kTrace; action = rank.next()) {
      ++traces;
      if (rank.request().stage == untraceable) {
        rank.trace_failed("it branches");
      } else {
        rank.traced(doubling(rank.request()));
      }
    }
    return action;
  }

  std::vector<int64_t> stage_ranks_;
};

class AgreementTest : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }
  std::filesystem::path fresh() { return root_ / cat(++folders_); }

 private:
  static inline int folders_ = 0;
  std::filesystem::path root_ = cat(::testing::TempDir(), "preshape-agreement-", getpid());
};

TEST_F(AgreementTest, AWarmStartTakesOneRoundAndNoTrace) {
  const std::vector caches(4, fresh());
  Job({0, 1, 2, 3}, caches).step({5});
  Job warm({0, 1, 2, 3}, caches);
  warm.step({5});
  EXPECT_EQ(warm.rounds, 1);
  EXPECT_EQ(warm.traces, 0);
  EXPECT_EQ(warm.ranks[3].verdict().cache, "hit");
  EXPECT_THAT(warm.ranks[3].boundary(2, 0)[0].shape, ElementsAre(40));
}

TEST_F(AgreementTest, AnyMixOfHitsMissesAndFailuresEndsAlikeOnAllRanks) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  const std::vector<std::vector<int64_t>> layouts = {
      {0, 1, 2}, {0, 1, 2, 0, 1, 2}, {0, 1, 2, 2, 1, 0}};
  const std::filesystem::path shared = fresh();
  int fallbacks = 0;
  for (int trial = 0; trial < 60; ++trial) {
    const auto& layout = layouts[trial % 3];
    std::vector<std::filesystem::path> caches(3);
    for (auto& cache : caches) cache = random() % 2 == 0 ? shared : fresh();
    Job job(layout, caches);
    for (int step = 0; step < 3; ++step) {
      job.untraceable = static_cast<int64_t>(random() % 12);
      std::vector<int64_t> lengths(2);
      for (int64_t& length : lengths) length = 1 + static_cast<int64_t>(random() % 6);
      job.step(lengths);
      const bool planned = job.ranks[0].verdict().planned;
      fallbacks += planned ? 0 : 1;
      for (const Agreement& rank : job.ranks) {
        ASSERT_EQ(rank.verdict().planned, planned);
        for (int64_t i = 0; planned && i + 1 < std::ssize(layout); ++i) {
          EXPECT_THAT(rank.boundary(i, 1)[0].shape,
                      ElementsAre(lengths[1] * std::llround(std::exp2(i + 1))));
        }
      }
    }
  }
  EXPECT_GT(fallbacks, 10);
  EXPECT_LT(fallbacks, 150);
}

TEST_F(AgreementTest, BoundShapesNeedNoRoundOnceTheyAreCovered) {
  Job job({0, 1, 2}, {fresh(), fresh(), fresh()});
  job.step({4});
  for (const int64_t length : {5, 9}) {
    for (Agreement& rank : job.ranks) rank.bind({{{length}}});
    job.step({length});
    EXPECT_EQ(job.rounds == 0, length == 9);
  }
  for (Agreement& rank : job.ranks) rank.bind({{{6}}});
  EXPECT_ERROR(job.step({7}), "was given [7] in microbatch 0, but bind() promised [6]");
}

TEST_F(AgreementTest, JoinsItsCasesIntoAPlan) {
  Job job({0, 1, 2}, {fresh(), fresh(), fresh()});
  job.step({4});
  job.step({5});
  const Plan plan = plan_from_json(to_json(job.ranks[2].plan()));
  EXPECT_THAT(plan.evaluate(1, plan.bind({{100}}))[0].shape, ElementsAre(400));
  EXPECT_FALSE(plan.try_bind({{1}}));
}

TEST_F(AgreementTest, ReadsAVersionOneCheckpointAndRefusesANewerOne) {
  Json state =
      Json::parse(read_file(PRESHAPE_TESTS_DIR "/pp/protocol/checkpoint_v1.json", 1U << 20U));
  Settings settings;
  settings.cache_dir = fresh();
  Agreement::restore(state, settings);
  Job job({0, 1}, {settings.cache_dir, settings.cache_dir});
  job.step({11});
  EXPECT_EQ(job.traces, 0);
  EXPECT_THAT(job.ranks[1].boundary(0, 0)[0].shape, ElementsAre(22));
  EXPECT_ERROR(Agreement::restore(state.set("version", 2), settings), "format version 2");
}

TEST(Guard, NamesTheBoundaryTheTensorAndBothTypes) {
  const Signature planned = {tensor({2, 3}, "hidden")};
  EXPECT_FALSE(check_outputs(1, planned, {tensor({2, 3})}));
  EXPECT_EQ(check_outputs(1, planned, {tensor({3, 2})}),
            "boundary 1 (stage 1 to stage 2), tensor 0 hidden: the plan says float32 [2, 3], but "
            "the stage returned float32 [3, 2]");
  EXPECT_THAT(*check_outputs(1, planned, {}), ::testing::HasSubstr("lists 1 tensors"));
  Signature trained = planned;
  trained[0].requires_grad = true;
  EXPECT_THAT(*check_outputs(1, planned, trained), ::testing::HasSubstr("sends none back"));
}

}  // namespace
}  // namespace preshape
