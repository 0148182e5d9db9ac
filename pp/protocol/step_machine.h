#pragma once

#include <map>
#include <memory>
#include <set>

#include "pp/protocol/link/handshake.h"
#include "pp/protocol/predict/plan_board.h"
#include "pp/protocol/prime/prime_policy.h"
#include "pp/protocol/report/shadow.h"
#include "pp/protocol/report/step_reporter.h"

namespace preshape {

/// The tensors of one microbatch that one of this rank's stages sends or receives.
struct Hop {
  int64_t stage = 0;
  Direction direction = Direction::kForward;
  int64_t microbatch = 0;
};

enum class Goal : uint8_t {
  /// The ranks have compared their set-ups, and mode() is known.
  kJoined,
  /// The schedule may start.
  kReady,
  /// receives(hop) is known.
  kReceives,
  /// arrival(hop) is known.
  kArrival,
  /// The machine has learnt from the step, which is now over.
  kFinished,
};

/// Every decision about the steps of one schedule on one rank, for Python and C++ trainers. It
/// never touches a tensor, and it blocks only in pursue(), plan() and checkpoint(). A host runs a
/// step like this:
///
///     machine.begin(step);
///     reach(Goal::kReady);
///     // For each microbatch, wherever the schedule likes:
///     reach(Goal::kReceives, hop);   post(machine.receives(hop));
///     reach(Goal::kArrival, hop);    use(machine.arrival(hop));
///     transmit(machine.send(hop, outputs));
///     reach(Goal::kFinished);
///
/// where reach() performs each action that pursue() returns, until there is none. An exception from
/// any method has stopped the job on all ranks, unless it is a Refusal. Use it from one thread at a
/// time.
class StepMachine {
 public:
  StepMachine(std::shared_ptr<ControlLinks> links, Setup setup);
  StepMachine(const StepMachine&) = delete;
  StepMachine& operator=(const StepMachine&) = delete;

  /// Promises the shapes of stage 0's tensors in the next step.
  void bind(std::vector<Shapes> shapes) { bound_ = std::move(shapes); }
  void begin(const Step& step);
  /// For Setup::late_inputs: the first stage is about to run a microbatch with these arguments.
  /// Without this call the microbatch has a header at the first boundary.
  void give(int64_t microbatch, StageInputs given);
  /// Call this after an exception in the step. If the step had moved no tensor, the next begin()
  /// resumes it, since the other ranks are still in it.
  void abandon();

  /// Returns what must happen next for `goal` to be reached, or nullopt once it is.
  std::optional<Action> next(Goal goal, const Hop& hop = {});
  /// Like next(), but it blocks through each Wait, and throws Error after the time-out. It returns
  /// a Wait every tenth of a second, so that the caller can notice signals.
  std::optional<Action> pursue(Goal goal, const Hop& hop = {});
  void set_timeout(double seconds) { setup_.timeout_seconds = seconds; }

  /// The parts that take the results of actions. Each action's comment names its part.
  Forecaster& forecaster(int64_t stage) { return stages_.at(stage).forecaster; }
  DynamicDims& dynamic_dims(int64_t stage) { return stages_.at(stage).dims; }
  PrimePolicy& priming() { return priming_; }
  Shadow& shadow() { return shadow_; }
  /// Returns null for the last stage.
  const Boundary* downstream(int64_t stage) { return stages_.at(stage).downstream.get(); }

  const Setup& setup() const { return setup_; }
  /// A description of the current step, which is the same on all ranks.
  const std::string& step_name() const { return step_name_; }
  StepMode mode() const { return context_.config.mode; }
  /// Whether preshape moves this step's tensors. Otherwise the trainer's own transfers do, and in
  /// shadow mode the host still reports each forward's arrival and outputs.
  bool carries() const { return carries_; }

  const Signature& receives(const Hop& hop);
  /// Whether receives() is the same for all microbatches, so that the host need not ask again.
  bool receives_alike(const Hop& hop);
  const Crossing& arrival(const Hop& hop);
  /// Checks the promise or sends the note, and returns how the tensors must travel.
  const Crossing& send(const Hop& hop, Payload payload);
  /// The bytes of the next tensor that takes Route::kOutOfBand.
  std::string take_out_of_band(const Hop& hop);
  void send_out_of_band(const Hop& hop, std::string_view bytes);

  /// What happened to the outputs of this rank's stages in the last step.
  std::vector<BoundaryRecord> boundaries() const;
  /// Adds the machine's part to the host's times and counts for a finished step. The host's
  /// `own_seconds` is all its time in preshape, from which the waiting is subtracted here.
  StepRecord complete(StepRecord record);

  /// The plan that was given, or one joined from the formulas of the last step. Like checkpoint(),
  /// it first gives slower ranks some seconds to end that step.
  Plan plan() { return setup_.plan ? *setup_.plan : board_.plan(context_.training); }
  Checkpoint checkpoint() { return board_.checkpoint(store_.restored()); }
  void restore(const Checkpoint& checkpoint) { store_.restore(checkpoint.entries); }

 private:
  struct Local {
    Forecaster forecaster;
    DynamicDims dims;
    std::unique_ptr<Boundary> upstream;
    std::unique_ptr<Boundary> downstream;
    /// Which parts of the step's start are done for this stage.
    bool assessed = false;
    bool forecast = false;
    bool hinted = false;
    /// For Setup::late_inputs: the first microbatch that the stage has yet to hear of.
    int64_t next_late = 0;
  };
  enum class Phase : uint8_t {
    kDecidePriming,
    kForecast,
    kShadowRound,
    kConnect,
    kHint,
    kPrime,
    kRun,
    kLearn,
    kSavePlan,
    kIdle,
  };
  /// The state of one wait in pursue().
  struct Waiting {
    double since = 0;
    bool told_downstream = false;
    bool upstream_waits = false;
  };

  template <typename Work>
  auto stopping_on_error(const Work& work);
  std::optional<Action> decide(Goal goal, const Hop& hop);
  std::optional<Action> join();
  void refuse_step();
  std::optional<Action> pass_guess_on(Local& local);
  std::optional<Action> forecast(Local& local);
  std::optional<Action> pass_forecasts_on(size_t awaited);
  static void forecast_late(Local& local, int64_t microbatch, const Payload& received);
  void pass_late_forecasts_on();
  std::optional<Action> shadow_round();
  std::optional<Action> hint();
  std::optional<Action> start();
  std::optional<Action> learn();
  std::optional<Action> finish();
  void end_step();
  bool keeps_waiting(const action::Wait& wait, double waited);
  Boundary& boundary(const Hop& hop, bool sending);
  bool leads() const { return stages_.contains(0); }

  std::shared_ptr<ControlLinks> links_;
  Setup setup_;
  StepContext context_;
  EntryStore store_;
  PrimePolicy priming_;
  PlanBoard board_;
  StepReporter reporter_;
  Shadow shadow_;
  std::map<int64_t, Local> stages_;
  std::optional<Handshake> handshake_;
  /// This schedule's number in its group, once the ranks have joined.
  int64_t schedule_ = 0;
  std::optional<std::vector<Shapes>> bound_;
  /// The modes, training or not, in which a step has run.
  std::set<bool> opened_;
  bool connected_ = false;

  Phase phase_ = Phase::kIdle;
  std::string step_name_;
  bool carries_ = false;
  /// Step::obstacle, and the last one that the user was told of.
  std::string obstacle_;
  std::string told_obstacle_;
  std::optional<Round> round_;
  std::optional<Waiting> waiting_;
};

}  // namespace preshape
