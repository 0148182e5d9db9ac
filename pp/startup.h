#pragma once

#include <map>

#include "pp/recorder.h"
#include "pp/schedule.h"
#include "pp/tied.h"
#include "pp/warmup.h"

namespace preshape::pp {

/// What precedes a step's first transfer: the ranks agree, connect, and learn their boundaries,
/// from the plan or else from the warm-up round.
class Startup {
 public:
  /// A fault in the plan is kept, and thrown on all ranks by the first prepare().
  Startup(Group& group, const Stage& stage, Schedule schedule, const Settings& settings);

  /// One result for each microbatch. The step is a training step if `recorder` says so.
  std::vector<Boundaries> prepare(const std::vector<Microbatch>& batch, Recorder& recorder);
  void bind(Agreement::Shapes shapes);
  /// Forgets the cache entries, after the guard has shown one to be wrong.
  void evict();
  TiedWeights& tied() { return tied_; }

 private:
  std::vector<std::string> exchange(const std::string& message, Recorder& recorder);
  void agree(std::vector<Call> calls, Recorder& recorder);
  std::vector<Boundaries> planned(size_t microbatches) const;
  std::vector<Boundaries> probed(const std::vector<Microbatch>& batch, Recorder& recorder);

  Group& group_;
  const Stage& stage_;
  Schedule schedule_;
  Settings settings_;
  bool on_;
  TiedWeights tied_;
  /// Absent when preshape is off, and after a fallback.
  std::optional<Agreement> agreement_;
  std::string error_;
  /// What this rank says in this step, beside the agreement's own messages.
  Json terms_;
  /// For each microbatch, a digest of all ranks' inputs; empty until this step's first exchange.
  std::vector<std::string> kinds_;
  /// The results of warm-up rounds, by such a digest.
  std::map<std::string, Boundaries> known_;
};

}  // namespace preshape::pp
