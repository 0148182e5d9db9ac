#pragma once

#include <set>
#include <tuple>

#include "pp/protocol/prime/input_profile.h"

namespace preshape {

/// A place in a StageInputs: a tensor and one of its dimensions.
using Dimension = std::pair<size_t, size_t>;
using Dimensions = std::set<Dimension>;
/// Sizes are identified by value, since a mark is lost in the eager code between compiled blocks.
using Sizes = std::set<int64_t>;

/// How the compiler treats a size other than 0 and 1, which are always static.
enum class Dynamism : uint8_t {
  /// Static until it has had two values, unless it is told that the size varies.
  kHinted,
  /// The same, but it cannot be told.
  kAutomatic,
  /// The user's `dynamic=False`, and `dynamic=True`.
  kNever,
  kAlways,
};

/// The inputs that a stage is assumed to have been compiled for.
class Compilations {
 public:
  /// `setting` stands for all else that a compiled graph depends on, such as the mode.
  bool covers(int64_t setting, const StageInputs& inputs) const;
  /// `hinted` are the sizes that the compiler is told to treat as dynamic.
  void add(int64_t setting, const StageInputs& inputs, const Sizes& hinted);

  Dynamism dynamism = Dynamism::kHinted;

 private:
  struct Pattern {
    int64_t setting = 0;
    std::string layout;
    Shapes shapes;
    Dimensions dynamic;
  };

  std::vector<Pattern> patterns_;
};

/// The inputs that one module has had in this process. It outlives schedules, which some trainers
/// rebuild for each batch.
class CompileHistory {
 public:
  bool has_run(bool training) const { return modes_.contains(training); }
  bool has_run() const { return !modes_.empty(); }
  void note_run(bool training) { modes_.insert(training); }

  /// Adopts the profiles that an earlier run has cached.
  void inherit(bool training, const InputProfiles& profiles);
  /// The dimensions that have varied lately, or have another size than they last had.
  Dimensions varying(bool training, const StageInputs& inputs) const;
  /// Null unless some integers are known to be valid for these inputs.
  const InputProfile* valid_values(const StageInputs& inputs, const Signature& received) const;

  /// Call these after a step, with the real inputs of its microbatches.
  void observe(bool training, const std::vector<StageInputs>& microbatches);
  void observe(bool training, const StageInputs& inputs, const Signature& received,
               const std::vector<ValueRange>& ranges);
  InputProfiles profiles(bool training) const;
  /// Counts the changes to profiles().
  int64_t changes() const { return changes_; }

  Compilations compilations;

 private:
  struct History {
    Shapes last;
    /// For each dimension that has varied, the steps of one size after which it is forgotten.
    std::map<Dimension, int64_t> varied;
    InputProfile values;
  };

  std::set<bool> modes_;
  /// By mode and layout.
  std::map<std::pair<bool, std::string>, History> histories_;
  int64_t changes_ = 0;
};

/// The dimensions in which two lists of shapes of one layout differ; none if either is empty.
Dimensions differences(const Shapes& left, const Shapes& right);

}  // namespace preshape
