#pragma once

#include <map>
#include <memory>
#include <set>

#include "pp/protocol/preparer.h"
#include "pp/protocol/shadow.h"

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
  /// The step has been learnt from, and is over.
  kFinished,
};

/// Every decision about the steps of one schedule on one rank, for Python and C++ trainers. It
/// never touches a tensor and, except in pursue(), never blocks. An executor runs a step so:
///
///     machine.begin(step);
///     reach(Goal::kReady);
///     // For each microbatch, wherever the schedule likes:
///     reach(Goal::kReceives, hop);   post(machine.receives(hop));
///     reach(Goal::kArrival, hop);    use(machine.arrival(hop));
///     transmit(machine.send(hop, outputs));
///     reach(Goal::kFinished);
///
/// where reach() performs each action that pursue() returns, until there is none. An Error from any
/// method has stopped the job on all ranks, unless it is a Refusal. Use it from one thread at a
/// time.
class StepMachine {
 public:
  StepMachine(std::shared_ptr<ControlLinks> links, Setup setup);
  StepMachine(const StepMachine&) = delete;
  StepMachine& operator=(const StepMachine&) = delete;

  /// Promises the shapes of stage 0's tensors in the next step.
  void bind(std::vector<Shapes> shapes) { bound_ = std::move(shapes); }
  void begin(Step step);
  /// After an exception in the step. If it had moved no tensor, the next begin() takes it up again,
  /// since the other ranks are still in it.
  void abandon();

  /// What must happen next for `goal` to be reached; nothing once it is.
  std::optional<Action> next(Goal goal, const Hop& hop = {});
  /// The same, but it sits out each Wait, and throws Error after the time-out. It returns a Wait
  /// every tenth of a second, so that the caller can notice signals.
  std::optional<Action> pursue(Goal goal, const Hop& hop = {});
  void set_timeout(double seconds) { setup_.timeout_seconds = seconds; }

  /// Where the answers to Describe, Trace and Collect go.
  Forecaster& stage(int64_t index) { return stages_.at(index).forecaster; }
  Preparer& preparer(int64_t index) { return *stages_.at(index).preparer; }
  /// Null for the last stage.
  const Boundary* downstream(int64_t index) const {
    const std::optional<Boundary>& found = stages_.at(index).downstream;
    return found ? &*found : nullptr;
  }
  /// In shadow mode: how long the warm-up round took here, and how much of that this rank worked.
  void probed(double seconds, double own_seconds) { shadow_.probed(seconds, own_seconds); }

  StepMode mode() const { return rules_.terms.mode; }
  /// Whether preshape carries this step's tensors. Otherwise the warm-up round's own transfers do,
  /// and in shadow mode the executor still reports each forward's arrival and outputs.
  bool carries() const { return carries_; }

  const Signature& receives(const Hop& hop);
  /// Whether that holds for all the step's microbatches, so that the executor need not ask again.
  bool receives_alike(const Hop& hop);
  const Crossing& arrival(const Hop& hop);
  std::string take_parcel(const Hop& hop);
  /// Checks the promise or sends the note, and says how the tensors must travel.
  const Crossing& send(const Hop& hop, Payload payload);
  void send_parcel(const Hop& hop, std::string_view bytes);

  /// How the outputs of this rank's stages have fared in the last step.
  std::vector<BoundaryRecord> boundaries() const;
  /// After a finished step. `measured` holds the executor's times and counts; its `own_seconds` is
  /// all the time in preshape, of which the machine takes off the waiting.
  StepRecord complete(StepRecord measured);

  /// The plan that was given, or one joined from the formulas of the last step. Like checkpoint(),
  /// it first gives slower ranks some seconds to end that step.
  Plan plan();
  Checkpoint checkpoint();
  void restore(const Checkpoint& checkpoint) { shelf_.restore(checkpoint.entries); }

 private:
  struct Local {
    Forecaster forecaster;
    std::optional<Boundary> upstream;
    std::optional<Boundary> downstream;
    std::optional<Preparer> preparer;
    bool assessed = false;
    bool forecast = false;
  };
  /// How far a step's start has come.
  enum class Phase : uint8_t { kForecast, kShadowRound, kConnect, kPrime, kRun, kFinish, kIdle };

  template <typename Work>
  auto stopping_on_error(const Work& work);
  std::optional<Action> decide(Goal goal, const Hop& hop);
  std::optional<Action> join();
  std::optional<Action> pass_guess_on(Local& local);
  std::optional<Action> forecast(Local& local);
  std::optional<Action> pass_forecasts_on(size_t awaited);
  std::optional<Action> prime();
  std::optional<Action> start();
  std::optional<Action> finish();
  void end_step();
  bool has_patience(const action::Wait& wait, double waited);
  Boundary& boundary(const Hop& hop, bool sending);
  void open_span(const Action& action, Goal goal);
  void close_span();

  void send_summary(const std::vector<std::string>& unprimed);
  std::optional<Action> log_summary();
  void catch_up();
  std::string formula_key(int64_t stage, bool training) const;
  Plan joined_plan(bool training) const;
  void save_plan();
  bool leads() const { return stages_.contains(0); }

  std::shared_ptr<ControlLinks> links_;
  Setup setup_;
  Shelf shelf_;
  StepRules rules_;
  std::map<int64_t, Local> stages_;
  std::optional<Joining> joining_;
  /// This schedule's number in its group, once the ranks have joined.
  int64_t schedule_ = 0;
  std::optional<std::vector<Shapes>> bound_;
  std::set<bool> opened_;
  bool connected_ = false;

  Phase phase_ = Phase::kIdle;
  std::string step_name_;
  int64_t steps_ = 0;
  bool carries_ = false;
  /// Whether the first stage has a new kind of shape in this step.
  bool compiles_ = false;
  Shadow shadow_;
  std::optional<Round> round_;
  std::vector<std::string> summaries_;
  /// ControlLinks::notices() when the plan was last saved, and what came of that.
  int64_t saved_at_ = -1;
  std::string saved_;

  double began_ = 0;
  double start_seconds_ = 0;
  double waited_ = 0;
  std::optional<double> waiting_since_;
  bool excused_self_ = false;
  bool excused_peer_ = false;
  std::vector<Span> spans_;
  bool span_open_ = false;
};

}  // namespace preshape
