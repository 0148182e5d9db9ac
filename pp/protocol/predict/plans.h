#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pp/protocol/predict/case.h"

/// Splits a pipeline's plan by stage, and joins the stages' cases into a plan.
namespace preshape {

/// What one stage needs of a plan: the inputs of the stages up to it, and its own boundary.
class PlanShare {
 public:
  /// Throws Error if the boundary depends on an input of a later stage.
  PlanShare(const Plan& plan, int64_t stage);

  /// `shapes` holds the inputs of the stages before, and gains this stage's, which are found by
  /// name, else by position. Throws Error if one is absent or outside the plan's conditions.
  Signature evaluate(const StageInputs& given, Shapes& shapes) const;

 private:
  Plan plan_;
  int64_t stage_;
};

/// Joins the cases that consecutive stages use for one microbatch into a plan for the pipeline.
/// Throws Error if one does not take what the one before it gives.
Plan join_cases(const std::vector<Case>& cases);

/// Names the first boundary at which two plans differ, and says how, as "boundary 1 ...".
std::string difference(const Plan& left, const Plan& right);

}  // namespace preshape
