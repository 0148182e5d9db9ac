#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pp/protocol/routing.h"
#include "pp/protocol/settings.h"
#include "pp/protocol/stage_book.h"

namespace preshape {

struct Pipeline {
  /// For each stage, the rank in the group that holds it.
  std::vector<int64_t> stage_ranks;
  /// This process's rank in the group.
  int64_t rank = 0;
  /// The group's global ranks, for messages.
  std::vector<int64_t> members;
  Settings settings;
  /// With neither this nor settings.plan, each stage is traced when its cache entry falls short.
  std::optional<Plan> plan;
  /// Something wrong on this rank alone. Every rank then throws it from the first round.
  std::string error;
};

struct StageStep {
  int64_t index = 0;
  /// What the trainer hands to this stage, for each microbatch; or one call for all of them.
  std::vector<Call> given;
  /// Needed when it differs from the last step's, except with a plan and on the last stage.
  std::optional<CacheKey> key;
  /// Why this stage cannot be planned, if it cannot.
  std::string refusal;
};

struct Step {
  bool training = true;
  int64_t microbatches = 1;
  /// This rank's stages.
  std::vector<StageStep> stages;
  /// Whether a stage here runs collectives with ranks of other pipelines.
  bool shared = false;
  /// Whether a stage here would be primed.
  bool primes = false;
};

struct TraceRequest {
  int64_t stage = 0;
  Call call;
  /// For each tensor of the call, the dimensions to trace as symbols.
  std::vector<std::vector<int64_t>> symbolic;
};

/// What all ranks concluded about a step.
struct Verdict {
  /// False once the pipeline has fallen back to the warm-up round, which is for good.
  bool planned = true;
  bool shadow = false;
  /// Whether this is the first step of its kind, training or evaluation.
  bool first = false;
  /// Whether any stage was given other shapes than in the last step.
  bool changed = false;
  /// Step::shared and Step::primes, over all ranks.
  bool shared = false;
  bool primes = false;
  /// "hit", "miss" or "plan".
  std::string cache;
};

/// Brings the ranks of one pipeline to one verdict and one signature for each boundary and
/// microbatch. Each rank announces its stages' arguments and publishes their entries once; all then
/// hold the same state, from which each derives the same result. The caller does the I/O:
///
///     agreement.begin(step);
///     for (Action action; (action = agreement.next()) != Action::kDone;) {
///       if (action == Action::kExchange) agreement.absorb(round(agreement.message()));
///       else agreement.traced(trace(agreement.request()));
///     }
///
/// absorb() and next() throw the same Error on every rank, so no peer needs telling. begin()
/// throws on this rank alone, if its arguments break a promise of fixed or bound shapes.
class Agreement {
 public:
  enum class Action { kExchange, kTrace, kDone };
  /// For each microbatch, or one for all: the shapes of stage 0's tensor arguments, in order.
  using Shapes = std::vector<std::vector<std::vector<int64_t>>>;

  explicit Agreement(Pipeline pipeline);

  /// Declares, on every rank, the shapes of the next step, which then needs no announcement.
  void bind(Shapes shapes) { bound_ = std::move(shapes); }

  void begin(Step step);
  Action next();
  std::string message();
  void absorb(const std::vector<std::string>& texts);
  const TraceRequest& request() const { return request_; }
  /// Takes what make_case does. If that throws, the request stands.
  void traced(const Json& findings);
  void trace_failed(const std::string& reason);

  /// Gives the plan up, with one warning. All ranks must call it, or none.
  void fall_back(const std::string& reason, bool warn);

  const Verdict& verdict() const { return verdict_; }
  /// The outputs of `stage`. In an evaluation step no gradient travels.
  const Signature& boundary(int64_t stage, int64_t microbatch) const;
  /// The start-up line: hit or miss, and what changed.
  std::string summary() const;
  /// Forgets every stage's entries, after the guard has shown one to be wrong.
  void evict();

  /// The plan that was given, or one joined from the cases that the last step used.
  Plan plan() const;
  /// All that is known, for a checkpoint (docs/formats.md).
  Json save() const;
  /// Makes a checkpoint's entries hits. Throws Error on a damaged or newer one.
  static void restore(const Json& state, const Settings& settings);

 private:
  /// For each stage, the calls of StageStep::given.
  using Announcements = std::vector<std::vector<Call>>;

  bool reuse_announcements();
  void announce();
  Json terms() const;
  void check_terms(const std::vector<Json>& messages, size_t rank);
  void adopt_terms(const std::vector<Json>& messages);
  void absorb_stage(const Json& stage);
  bool compose(bool may_trace);
  void conclude();
  bool is_local(size_t stage) const { return pipeline_.stage_ranks[stage] == pipeline_.rank; }
  std::string rank_name(size_t rank) const;

  Pipeline pipeline_;
  std::string plan_digest_;
  std::vector<StageBook> books_;
  std::map<int64_t, CacheKey> keys_;
  Step step_;
  Verdict verdict_;
  std::optional<Shapes> bound_;
  bool fixed_ = false;
  bool strict_ = false;

  Announcements given_;
  Announcements previous_;
  /// The last agreed announcements and keys, by Step::training.
  std::map<bool, std::pair<Announcements, std::vector<std::string>>> agreed_;
  std::vector<std::shared_ptr<const Route>> routes_;

  int64_t rounds_ = 0;
  bool done_ = true;
  /// Whether this rank knows something that the others do not yet.
  bool news_ = false;
  bool plans_differ_ = false;
  std::map<int64_t, std::string> failures_;
  TraceRequest request_;
};

}  // namespace preshape
