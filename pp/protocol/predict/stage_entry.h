#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "pp/protocol/predict/fit.h"
#include "pp/protocol/prime/input_profile.h"

namespace preshape {

/// How a boundary's receives are posted. docs/architecture.md has the table.
enum class BoundaryState : uint8_t { kPromised, kInferred, kLearnt, kBounded, kUnknown };

struct Prediction {
  BoundaryState state = BoundaryState::kUnknown;
  Payload payload;

  /// Whether the sizes are meant to be the real ones.
  bool exact() const { return state < BoundaryState::kBounded; }
  /// Whether it says enough to call the next stage: exact sizes, and no numbers or strings.
  bool known() const { return exact() && !payload.has_values(); }
  bool operator==(const Prediction&) const = default;
};

/// All that is known of one stage under one cache key, from traces and from real forwards. Every
/// method that takes inputs wants them as canonical() returns them.
class StageEntry {
 public:
  /// Records a StageInputs::context. After several different ones, contexts are ignored: an
  /// argument that keeps changing is usually a rate or a name, and corrections show if it matters.
  void meet(const std::string& context);
  StageInputs canonical(StageInputs inputs) const;

  /// `exact` is false if `inputs` are only an upper bound.
  Prediction predict(const StageInputs& inputs, bool exact) const;
  /// The traced case that covers `inputs`, else null.
  const Case* traced(const StageInputs& inputs) const;
  /// The traced case, or else the fitted one.
  const Case* formula(const StageInputs& inputs) const;
  bool has_seen(const StageInputs& inputs) const;
  /// Whether a real forward of this run has confirmed the prediction for these inputs.
  bool is_confirmed(const StageInputs& inputs) const;
  /// Why such inputs cannot be traced; empty if they can.
  std::string obstacle(const StageInputs& inputs) const;
  bool varies(const StageInputs& inputs) const;
  bool empty() const { return cases_.empty() && families_.empty() && !profiles_; }
  /// False if the stage is known to take only other families of inputs.
  bool expects(const StageInputs& inputs) const { return families_.empty() || find(inputs); }

  /// False once tracing has failed, has proved useless or has been done often enough.
  bool may_trace(const StageInputs& inputs) const;
  /// For each tensor, the dimensions that have had another size, in the past or among `others`.
  Shapes varying(const StageInputs& inputs, const std::vector<StageInputs>& others) const;
  void add_trace(const StageInputs& inputs, Case traced);
  void add_obstacle(const StageInputs& inputs, const std::string& reason, bool value_dependent);
  /// Learns from a real forward, and forgets whatever that disproves. Returns whether the outputs
  /// were predicted exactly.
  bool observe(const StageInputs& inputs, const Payload& outputs);

  InputProfiles profiles() const { return profiles_.value_or(InputProfiles()); }
  void remember(InputProfiles profiles);

  /// Counts the changes that are worth saving.
  int64_t changes() const { return changes_; }
  /// When something was last disproved, in microseconds since the Unix epoch; else 0.
  int64_t corrected() const { return corrected_; }
  /// Whether the two entries disagree about the outputs for some inputs.
  bool contradicts(const StageEntry& other) const;
  void merge(const StageEntry& other);

  /// The fields of a checkpoint's entry (docs/formats.md), without its label and id.
  Json save() const;
  /// Throws Error if anything cannot be read.
  static StageEntry load(const Json& json);

 private:
  struct Family {
    Samples samples;
    std::string obstacle;
    /// Whether the outputs' sizes do not follow from the inputs'.
    bool varies = false;
    // The rest is not saved.
    std::optional<Case> fitted;
    /// How often this run has seen the same inputs give other outputs.
    int moves = 0;
    /// The most recent input shapes of this run's real forwards.
    std::deque<Shapes> met;
  };
  struct Traced {
    Case found;
    bool confirmed = false;
  };

  const Family* find(const StageInputs& inputs) const;
  Family& family(const StageInputs& inputs);
  const Sample* sample(const StageInputs& inputs) const;
  void forget(const StageInputs& inputs, Family& known);
  bool disproves(const StageEntry& other) const;

  std::vector<Traced> cases_;
  std::map<std::string, Family> families_;
  std::vector<std::string> contexts_;
  std::optional<InputProfiles> profiles_;
  bool ignores_context_ = false;
  int64_t traces_ = 0;
  int64_t changes_ = 0;
  int64_t corrected_ = 0;
};

}  // namespace preshape
