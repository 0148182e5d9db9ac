#pragma once

#include <deque>

#include "pp/protocol/prime/dynamic_dims.h"

/// Priming runs each stage once before a step, on all ranks at the same time, so that the stages
/// compile together.
///
/// No analysis can show that an extra run of a user's code is harmless. But a trainer that works
/// without preshape already tolerates one such run: the probe of the warm-up round. So by default
/// priming takes the place of that probe and of nothing else, on every stage or on none.
/// With PRESHAPE_PRIME=1 the user vouches that other runs are harmless too.
namespace preshape {

/// What decides whether a step is primed. Each fact holds for the job if it holds on any rank.
struct PrimeFacts {
  /// PRESHAPE_PRIME is 0.
  bool forbidden = false;
  /// PRESHAPE_PRIME is not 1.
  bool unforced = false;
  /// A stage has not run in this mode yet.
  bool first_call = false;
  /// Such a stage is slow on its first call.
  bool wanted = false;
  bool stock_probes = false;
  /// The trainer was told that a probe is coming, and may rely on it.
  bool expected = false;
  /// The trainer was told that none is coming.
  bool unexpected = false;
  /// Step::prime_obstacle.
  std::string obstacle;

  /// The facts on one rank.
  static PrimeFacts of(const Step& step, Priming setting);
  /// The answer for a trainer that asks about the probe. It cannot depend on which stages are slow,
  /// since other ranks may be asked too, and all must give the same answer.
  bool promises_priming() const { return !forbidden && first_call && (stock_probes || !unforced); }
  /// Whether a replica of this pipeline could be primed. If not, the replicas need not be asked.
  bool may_prime() const {
    return (stock_probes && expected) || (first_call && (stock_probes || !unforced));
  }
  /// Whether every stage is primed in this step.
  bool primes() const {
    if (stock_probes && expected) return true;
    if (forbidden || unexpected || !obstacle.empty()) return false;
    return first_call && (!unforced || (stock_probes && wanted));
  }
};

/// For a trainer that has no probe: the line that tells the user what PRESHAPE_PRIME=1 would save.
/// It takes the times of the first two steps on the first of `ranks` pipeline ranks.
std::string priming_advice(double first_seconds, double second_seconds, int64_t ranks,
                           const std::string& obstacle);

/// Decides with the other ranks whether a step is primed, and hands out this rank's Prime actions.
class PrimePolicy {
 public:
  PrimePolicy(ControlLinks& links, const Setup& setup) : links_(&links), setup_(&setup) {}

  /// Call these in this order in each step. Repeat decide() and next() until they return no action.
  void begin(const Step& step, const StepContext& context);
  std::optional<Action> decide();
  /// Whether every stage of the job is primed in this step.
  bool primes_all() const { return primes_all_; }
  /// False if the stages are primed only because the trainer expects a probe.
  bool saves_time() const { return facts_.wanted || forced_; }
  /// Call this in a step that compiles. Returns whether the step primes any stage.
  bool meet_new_shape(const DynamicDims& dims);
  /// Call this for each local stage, in rising order, if the step primes any.
  void add(const StageStep& step, const DynamicDims& dims);
  std::optional<Action> next();

  /// The host's answer to a Compare action.
  void compared(std::vector<std::string> texts) { replicas_ = std::move(texts); }
  /// During the first stage's Prime action, for Setup::late_inputs: what every stage probably
  /// sends. The later stages are then primed on that, without waiting for this one.
  void guess(const Payload& outputs) { send(0, outputs, {}, true); }
  /// The host's answer to a Prime action: what the forward returned, or nullopt if it failed, and
  /// the least value of each returned tensor that holds integers.
  void primed(const std::optional<Payload>& outputs, const std::vector<int64_t>& integers);
  /// The host's answer to FinishPriming: whether the state has changed, and whether this rank and
  /// its replicas could restore all of it.
  void examined(bool changed, bool restorable) { state_ = {changed, restorable}; }

  /// Why a later run of the job will not prime its first step; empty if it will.
  std::string why_not() const;

 private:
  /// One stage's part in a priming of all stages.
  struct Turn {
    action::Prime prime;
    std::optional<Signature> sample;
    /// Whether `prime` holds forecast inputs. Otherwise the stage waits for the one before it.
    bool on_forecast = false;
  };
  struct State {
    bool changed = false;
    bool restorable = true;
    /// How many ranks have said that they can restore theirs; absent until this one has spoken.
    std::optional<int64_t> heard;
  };

  std::optional<Action> compare_forecasts();
  std::optional<Action> take_turn(Turn& turn);
  std::optional<Action> restore();
  std::optional<Json> hear(int64_t rank, Topic topic);
  void send(int64_t stage, const std::optional<Payload>& outputs,
            const std::vector<int64_t>& integers, bool is_guess);

  ControlLinks* links_;
  const Setup* setup_;
  PrimeFacts facts_;
  /// Whether the ranks have yet to agree on this step's facts.
  bool deciding_ = false;
  bool asks_replicas_ = false;
  std::optional<std::vector<std::string>> replicas_;
  std::optional<Round> round_;
  bool captured_ = false;
  bool opening_ = false;
  bool primes_all_ = false;
  /// Whether every rank has PRESHAPE_PRIME=1.
  bool forced_ = false;
  bool has_advised_ = false;

  Shapes first_inputs_;
  bool compares_forecasts_ = false;
  std::deque<Turn> turns_;
  /// The actions that follow the turns, and that need nothing from other ranks.
  std::deque<Action> remaining_;
  /// From FinishPriming until it is known whether to restore.
  std::optional<State> state_;
  /// Whether the state is restored on all stages or on none, so that the job ends up either as
  /// after the probe or as with no probe.
  bool restores_alike_ = false;
};

}  // namespace preshape
