#pragma once

#include <map>

#include "pp/probe.h"
#include "pp/protocol/step_machine.h"
#include "pp/recorder.h"
#include "pp/schedule.h"
#include "pp/tied.h"

namespace preshape::pp {

/// Performs the step machine's actions for a C++ trainer. When preshape does not carry a step, it
/// runs the warm-up round, and answers from that.
class Executor {
 public:
  /// A fault in the plan is kept, and thrown on all ranks by join().
  Executor(Group& group, const Stage& stage, Schedule schedule, const Settings& settings);

  void bind(std::vector<Shapes> shapes) { bound_ = std::move(shapes); }
  TiedWeights& tied() { return tied_; }

  void join(Recorder& recorder);
  void begin(const std::vector<Microbatch>& batch, bool training, Recorder& recorder);
  /// The step's record, unless the machine has dropped out of it.
  std::optional<StepRecord> finish(Recorder& recorder);

  /// What to post. Unless it may `block`, nothing while that is not known.
  std::optional<Signature> receives(Direction direction, int64_t microbatch, bool block);
  /// What the stage is about to be called with.
  void look_at(const Tensors& received, int64_t microbatch);
  Crossing arrival(Direction direction, int64_t microbatch);
  std::string take_out_of_band(Direction direction, int64_t microbatch);
  Crossing send(Direction direction, int64_t microbatch, Signature tensors);
  void send_out_of_band(Direction direction, int64_t microbatch, std::string_view bytes);

 private:
  bool reach(Goal goal, const Hop& hop = {}, bool block = true);
  void perform(const Action& action);
  void prime(const action::Prime& action);
  void probe(const std::vector<Microbatch>& batch, const Step& step, Recorder& recorder);
  Crossing probed(Direction direction, int64_t microbatch, bool sending) const;
  Hop hop(Direction direction, int64_t microbatch) const {
    return {group_.rank(), direction, microbatch};
  }

  Group& group_;
  const Stage& stage_;
  Setup setup_;
  TiedWeights tied_;
  std::optional<StepMachine> machine_;
  std::optional<std::vector<Shapes>> bound_;
  std::optional<CacheKey> key_;
  std::shared_ptr<CompileHistory> history_ = std::make_shared<CompileHistory>();
  /// While a step starts.
  const std::vector<Microbatch>* batch_ = nullptr;
  bool reads_ranges_ = false;
  /// Whether the machine is in this step. In shadow mode it drops out of one that it cannot plan.
  bool follows_ = false;
  double own_seconds_ = 0;
  /// The warm-up round's results: for this step's microbatches, and by a digest of all inputs.
  std::vector<Boundaries> probed_;
  std::map<std::string, Boundaries> known_;
};

}  // namespace preshape::pp
