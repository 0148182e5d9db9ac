#pragma once

#include "pp/protocol/link/control_links.h"
#include "pp/protocol/predict/entry_store.h"
#include "pp/protocol/step.h"

namespace preshape {

/// Shares what each stage has learnt with the other ranks, through the notices of the control
/// links, so that any rank can give the whole pipeline's plan or checkpoint.
class PlanBoard {
 public:
  PlanBoard(ControlLinks& links, const Setup& setup) : links_(&links), setup_(&setup) {}
  PlanBoard(const PlanBoard&) = delete;
  PlanBoard& operator=(const PlanBoard&) = delete;
  ~PlanBoard();

  /// Takes the schedule's number, which keeps its formulas apart from other schedules' in the
  /// group.
  void open(int64_t schedule);
  void post_entry(const CacheKey& key, const StageEntry& entry);
  /// `formula` is a Case, or a string that says why the stage has none.
  void post_formula(int64_t stage, bool training, const Json& formula, bool urgent);

  /// These two block for some seconds if a rank is still in the step.
  Plan plan(bool training);
  Checkpoint checkpoint(std::map<std::string, std::string> restored);
  /// Writes PRESHAPE_SAVE_PLAN if it may have changed. Returns a Wait while a rank is in the step.
  std::optional<Action> save_plan(bool training);

 private:
  void catch_up();
  std::string key(int64_t stage, bool training) const;
  Plan joined(bool training) const;

  ControlLinks* links_;
  const Setup* setup_;
  std::string prefix_;
  /// ControlLinks::notices() when the plan was last saved, and the text or the error of that time.
  int64_t saved_at_ = -1;
  std::string saved_;
  std::optional<double> waiting_since_;
};

}  // namespace preshape
