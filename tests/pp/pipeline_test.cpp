#include "pp/pipeline.h"

#include <thread>

#include "pp/protocol/report/record.h"
#include "tests/pp/ranks.h"
#include "tests/pp/toy_model.h"

namespace preshape::pp {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

const Settings kOn{.activation = Activation::kOn};
const Settings kOff;
const Launch kImpatient{.timeout = std::chrono::seconds(3)};

Stage own_stage(const Group& group) {
  return toy::stage(group.rank(), group.size(), group.transport().device());
}

void train(Group& group, Stage stage, const Settings& settings = kOn) {
  Pipeline pipeline(group, std::move(stage), Schedule::k1F1B, settings);
  for (int step = 0; step < 2; ++step) {
    pipeline.step(toy::batch({4, 4, 4}, group.transport().device()), toy::loss);
  }
}

/// Accumulates gradients over steps of changing shapes, with an evaluation after each.
void expect_one_process_results(
    Group& group, Schedule schedule, const Settings& settings,
    const std::function<void(Stage&)>& change = [](Stage&) {}) {
  const c10::Device device = group.transport().device();
  toy::Reference reference(group.size(), device);
  std::ranges::for_each(reference.stages, change);
  Stage stage = own_stage(group);
  change(stage);
  const bool last = group.rank() + 1 == group.size();
  Pipeline pipeline(group, stage, schedule, settings);
  for (const auto& lengths :
       std::vector<std::vector<int64_t>>{{3, 9, 1, 4, 4, 7, 2}, {12}, {5, 5}}) {
    const std::vector<Microbatch> batch = toy::batch(lengths, device);
    const Tensors losses = pipeline.step(batch, toy::loss);
    const std::vector<Tensors> outputs = pipeline.evaluate(batch);
    ASSERT_EQ(losses.size(), last ? batch.size() : 0);
    for (size_t m = 0; m < batch.size(); ++m) {
      const Tensors expected = reference.forward(batch[m]);
      const at::Tensor loss = toy::loss(expected, batch[m].target);
      (loss / std::ssize(batch)).backward();
      if (last) {
        EXPECT_TRUE(losses[m].allclose(loss, 1e-10) && outputs[m][0].allclose(expected[0], 1e-10));
      }
    }
    for (const auto& [name, parameter] : stage.parameters) {
      const at::Tensor expected = stage.plan
                                      ? reference.gradient(group.rank(), name)
                                      : reference.stages[group.rank()].parameters[name].grad();
      EXPECT_TRUE(parameter.grad().allclose(expected, 1e-10)) << name;
    }
  }
}

class Training : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && !has_gpu()) GTEST_SKIP() << "no GPU for NCCL";
  }
  static Launch ranks(int size) { return {size, GetParam()}; }
};
INSTANTIATE_TEST_SUITE_P(Gloo, Training, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Nccl, Training, ::testing::Values(true));

TEST_P(Training, MatchesOneProcessUnderBothSchedulesOnAndOff) {
  for (const int size : {2, 4}) {
    const auto body = [](Group& group) {
      for (const Schedule schedule : {Schedule::kGPipe, Schedule::k1F1B}) {
        for (const Activation mode : {Activation::kOn, Activation::kOff}) {
          expect_one_process_results(group, schedule, {.activation = mode});
        }
      }
    };
    EXPECT_THAT(run_ranks(ranks(size), body), Each(IsEmpty()));
  }
}

/// Takes the plan away, and makes the stage pass on one more tensor, whose size depends on values.
void add_selection(Stage& stage) {
  stage.plan.reset();
  stage.forward = [inner = stage.forward](const Tensors& received, const Tensors& inputs) {
    Tensors outputs = inner(received, inputs);
    if (!received.empty()) outputs[0] = outputs[0] + received.back().sum();
    if (outputs.size() > 1) outputs.push_back(outputs[0].masked_select(outputs[0].sin() > 0.1));
    return outputs;
  };
}

TEST_P(Training, StagesWithNoPlanAndSizesThatDependOnValuesNeedNoRound) {
  const auto body = [](Group& group) {
    const auto folder =
        std::filesystem::temp_directory_path() / cat("preshape-learnt-", ::getpid());
    for (const Schedule schedule : {Schedule::kGPipe, Schedule::k1F1B}) {
      expect_one_process_results(group, schedule, {.activation = Activation::kOn, .report = folder},
                                 add_selection);
    }
    EXPECT_EQ(read_reports(folder).size(), 12);
    for (const StepRecord& step : read_reports(folder)) {
      EXPECT_EQ(step.probe_forwards + step.warmup_messages, 0);
    }
    std::filesystem::remove_all(folder);
  };
  EXPECT_THAT(run_ranks(ranks(3), body), Each(IsEmpty()));
}

TEST_P(Training, TheFirstMessageIsAnActivationOnlyWithTheFlag) {
  const auto body = [](Group& group) {
    const auto before_first_activation = [&](const Settings& settings) {
      std::vector<int64_t>& sizes = transfer_sizes(group);
      sizes.clear();
      train(group, own_stage(group), settings);
      const int64_t hidden_bytes = toy::kWidth * 4 * 2 * 8;
      return std::pair(std::ranges::find(sizes, hidden_bytes) - sizes.begin(), std::ssize(sizes));
    };
    const auto [on, all_on] = before_first_activation(kOn);
    const auto [off, all_off] = before_first_activation(kOff);
    EXPECT_EQ(on, 0);
    EXPECT_EQ(off, group.rank() == 1 ? 4 : 2);
    EXPECT_EQ(all_off - all_on, off);
  };
  EXPECT_THAT(run_ranks(ranks(3), body), Each(IsEmpty()));
}

TEST_P(Training, BuffersFollowTheLargestMessageAndNotTheNumberOfMicrobatches) {
  const auto body = [](Group& group) {
    const c10::Device device = group.transport().device();
    Pipeline pipeline(group, own_stage(group), Schedule::kGPipe, kOn);
    pipeline.step(toy::batch({40}, device), toy::loss);
    const int64_t bytes = pipeline.buffer_bytes();
    // The hidden state and the scale, and the mask if it is forward; each rounded up to 256.
    EXPECT_EQ(bytes, 2 * (group.rank() == 0 ? 3840 + 256 : 3840 + 512));
    for (int64_t length = 1; length <= 40; length += 13) {
      pipeline.step(toy::batch(std::vector<int64_t>(9, length), device), toy::loss);
    }
    EXPECT_EQ(pipeline.buffer_bytes(), bytes);
  };
  EXPECT_THAT(run_ranks(ranks(2), body), Each(IsEmpty()));
}

TEST_P(Training, PrimingChangesNoResult) {
  const auto body = [](Group& group) {
    const auto calls = [&](Priming policy, bool repeatable) {
      int count = 0;
      Stage stage = own_stage(group);
      const at::Tensor noise = at::zeros({1});
      stage.buffers = {noise};
      stage.forward = [&, inner = stage.forward](const Tensors& got, const Tensors& inputs) {
        ++count;
        noise.add_(1);
        return inner(got, inputs);
      };
      stage.slow_calls = 2;
      stage.repeatable = repeatable;
      train(group, stage, {.activation = Activation::kOn, .prime = policy});
      EXPECT_EQ(noise.item<float>(), 6);
      return count - 6;
    };
    const bool last = group.rank() + 1 == group.size();
    EXPECT_EQ(calls(Priming::kAuto, true), 2);
    EXPECT_EQ(calls(Priming::kAuto, false), last ? 0 : 1);
    EXPECT_EQ(calls(Priming::kAlways, false), 1);
    EXPECT_EQ(calls(Priming::kNever, true), 0);
    expect_one_process_results(group, Schedule::k1F1B,
                               {.activation = Activation::kOn, .prime = Priming::kAlways});
  };
  EXPECT_THAT(run_ranks(ranks(3), body), Each(IsEmpty()));
}

// A stand-in for a GPU that loads a kernel, and so first waits for every transfer that has begun.
TEST(Pipeline, EveryRankMaySynchroniseInEveryForwardAndBackward) {
  const auto body = [](Group& group) {
    const auto synchronise = [] {
      for (const auto& work : std::exchange(*transfers_under_way, {})) work->wait();
    };
    transfers_under_way.emplace();
    for (const Schedule schedule : {Schedule::kGPipe, Schedule::k1F1B}) {
      Stage stage = own_stage(group);
      stage.parameters.at("mix").register_hook([&](const at::Tensor&) { synchronise(); });
      stage.forward = [&, inner = stage.forward](const Tensors& got, const Tensors& inputs) {
        synchronise();
        return inner(got, inputs);
      };
      Pipeline pipeline(group, stage, schedule, kOn);
      const std::vector<Microbatch> batch = toy::batch({3, 9, 1, 4, 4, 7, 2}, c10::kCPU);
      pipeline.step(batch, toy::loss);
      pipeline.evaluate(batch);
    }
  };
  for (const int size : {2, 3, 5}) {
    EXPECT_THAT(run_ranks({.size = size, .timeout = std::chrono::seconds(20)}, body),
                Each(IsEmpty()));
  }
}

TEST(Pipeline, TheRoundKeepsBuffersAndRandomState) {
  const auto body = [](Group& group) {
    const auto outcome = [&](bool planned) {
      at::manual_seed(1);
      Stage stage = own_stage(group);
      const at::Tensor noise = at::zeros({1});
      stage.buffers = {noise};
      stage.forward = [noise, inner = stage.forward](const Tensors& got, const Tensors& inputs) {
        noise.add_(at::rand({1}));
        return inner(got, inputs);
      };
      transfer_sizes(group).clear();
      train(group, stage, planned ? kOn : kOff);
      EXPECT_EQ(transfer_sizes(group)[0] == sizeof(int64_t), !planned);
      return noise.item<float>();
    };
    EXPECT_EQ(outcome(true), outcome(false));
  };
  EXPECT_THAT(run_ranks({}, body), Each(IsEmpty()));
}

TEST(Pipeline, ShadowModeTrainsRightAndReportsWhetherThePlanWas) {
  const auto body = [](Group& group) {
    const auto folder =
        std::filesystem::temp_directory_path() / cat("preshape-shadow-", ::getpid());
    const Settings settings{.activation = Activation::kShadow, .report = folder};
    expect_one_process_results(group, Schedule::k1F1B, settings);
    Stage stage = own_stage(group);
    stage.plan->boundaries[0][0].shape[2] = 7;
    train(group, stage, settings);
    int seen = 0;
    for (const StepRecord& step : read_reports(folder)) {
      EXPECT_EQ(step.shadow->agrees, ++seen <= 6 || group.rank() == 1);
    }
    EXPECT_EQ(read_reports(folder).size(), 8);
    std::filesystem::remove_all(folder);
  };
  EXPECT_THAT(run_ranks({.size = 2}, body), Each(IsEmpty()));
}

TEST(Pipeline, BoundShapesAreHeldToTheirPromise) {
  const auto body = [](Group& group) {
    Pipeline pipeline(group, own_stage(group), Schedule::k1F1B, kOn);
    pipeline.step(toy::batch({4}, at::kCPU), toy::loss);
    for (const int64_t length : {7, 8}) {
      pipeline.bind({{{2, 7}}});
      pipeline.step(toy::batch({length}, at::kCPU), toy::loss);
    }
  };
  EXPECT_THAT(run_ranks(kImpatient, body), Each(HasSubstr("[2, 8] in microbatch 0, but bind()")));
}

/// Trains after `spoil` has had its way with each rank's stage and settings.
std::vector<std::string> endings(const std::function<void(int, Stage&, Settings&)>& spoil) {
  return run_ranks(kImpatient, [&](Group& group) {
    Stage stage = own_stage(group);
    Settings settings = kOn;
    spoil(group.rank(), stage, settings);
    train(group, stage, settings);
  });
}

TEST(BadInput, AWrongPlanIsStoppedAtItsBoundary) {
  EXPECT_THAT(endings([](int, Stage& stage, Settings&) {
                stage.plan->boundaries[1][0].dtype = DType::kFloat32;
              }),
              Each(HasSubstr("boundary 1 (stage 1 to stage 2), tensor 0 hidden: the plan says")));
}

TEST(BadInput, PlansThatDiffer) {
  EXPECT_THAT(endings([](int rank, Stage& stage, Settings&) {
                if (rank == 2) stage.plan->boundaries[1][0].shape[2] = 7;
              }),
              Each(HasSubstr("rank 0 and rank 2 have different plans: boundary 1")));
}

TEST(BadInput, TheWrongNumberOfRanks) {
  EXPECT_THAT(endings([](int, Stage& stage, Settings&) { stage.plan = toy::plan(4); }),
              Each(HasSubstr("the plan has 4 stages, but the job has 3 ranks")));
}

TEST(BadInput, ABatchOutsideThePlan) {
  EXPECT_THAT(endings([](int, Stage& stage, Settings&) { stage.plan->symbols[1].range.max = 3; }),
              Each(AllOf(HasSubstr("length"), HasSubstr("3"))));
}

TEST(BadInput, TheFlagOnOneRankOnly) {
  EXPECT_THAT(endings([](int rank, Stage&, Settings& settings) {
                if (rank == 1) settings = kOff;
              }),
              Each(HasSubstr("but rank 1 runs 1F1B on 3 stages with preshape off")));
}

TEST(BadInput, ATiedWeightFrozenOnOneRankOnly) {
  EXPECT_THAT(endings([](int rank, Stage& stage, Settings&) {
                if (rank == 2) stage.parameters["table"].requires_grad_(false);
              }),
              Each(HasSubstr("table, trainable float64 [11, 6], but rank 2 does not")));
}

TEST(BadInput, NoPlanUnderStrict) {
  EXPECT_THAT(endings([](int, Stage& stage, Settings& settings) {
                stage.plan.reset();
                settings.strict = true;
              }),
              Each(HasSubstr("stage 0 cannot be planned: it has no plan")));
}

/// A stand-in for NCCL at its worst: closing a link blocks until the other end closes it too.
class ClosedFromBothEnds final : public c10d::Backend {
 public:
  explicit ClosedFromBothEnds(const LinkRequest& link)
      : Backend(link.rank, 2), store_(link.store), timeout_(link.timeout) {}

  void abort() override { shutdown(); }
  void shutdown() override {
    store_->set(cat(getRank()), "");
    EXPECT_NO_THROW(store_->wait({cat(1 - getRank())}, timeout_));
  }

  static std::unique_ptr<Transport> transport() {
    struct Opener final : Transport {
      c10::intrusive_ptr<Backend> open(const LinkRequest& link) override {
        return c10::make_intrusive<ClosedFromBothEnds>(link);
      }
    };
    return std::make_unique<Opener>();
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::chrono::milliseconds timeout_;
};

TEST(Group, ClosesLinksThatWaitForTheirPeers) {
  const Launch launch{.timeout = std::chrono::seconds(20), .on_cpu = ClosedFromBothEnds::transport};
  for (const bool aborts : {false, true}) {
    const auto body = [aborts](Group& group) {
      group.connect(connection_order(one_stage_each(group.size()), group.rank()));
      if (aborts) group.abort("the test stops");
    };
    EXPECT_THAT(run_ranks(launch, body), Each(IsEmpty()));
  }
}

TEST(BadPeer, ALateOneIsNamed) {
  const auto named = HasSubstr("rank 1 did not reach the agreement");
  EXPECT_THAT(endings([](int rank, Stage&, Settings&) {
                if (rank == 1) std::raise(SIGKILL);
              }),
              ElementsAre(named, "signal 9", named));
}

std::vector<std::string> endings_if_rank_1(const std::function<void()>& forward) {
  return endings([&](int rank, Stage& stage, Settings&) {
    if (rank != 1) return;
    stage.forward = [&, inner = stage.forward](const Tensors& got, const Tensors& inputs) {
      forward();
      return inner(got, inputs);
    };
  });
}

TEST(BadPeer, ADeadOneIsNamed) {
  const auto named = HasSubstr("rank 1, which is dead");
  EXPECT_THAT(endings_if_rank_1([] { std::raise(SIGKILL); }),
              ElementsAre(named, "signal 9", named));
}

TEST(BadPeer, AStalledOneIsNamed) {
  EXPECT_THAT(endings_if_rank_1([] { std::this_thread::sleep_for(kImpatient.timeout * 1.3); }),
              Each(HasSubstr("rank 1, which is dead or stalled")));
}

TEST(BadPeer, ItsExceptionReachesEveryRank) {
  const auto told = "rank 1 stopped: out of cheese";
  EXPECT_THAT(endings_if_rank_1([] { throw std::runtime_error("out of cheese"); }),
              ElementsAre(told, "out of cheese", told));
}

}  // namespace
}  // namespace preshape::pp
