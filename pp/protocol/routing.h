#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pp/protocol/entry.h"

/// How one microbatch's arguments meet plans. `given[i]` is what the trainer hands to stage i.
namespace preshape {

/// The signature of each boundary, in order.
using Route = std::vector<Signature>;

/// The call that a stage gets: what it receives, then what the trainer hands to it.
Call full_call(const Signature& received, const Call& given, bool training);

/// Evaluates a whole pipeline's plan. Its inputs are found by name, else by position. Throws Error
/// if one is absent or outside the plan's conditions.
Route follow(const Plan& plan, const std::vector<const Call*>& given);

/// Joins the cases that consecutive stages use for one microbatch into a plan for the pipeline.
Plan join_cases(const std::vector<const Case*>& cases);

/// Names the first boundary at which two plans part, and says how, as "boundary 1 ...".
std::string difference(const Plan& left, const Plan& right);

}  // namespace preshape
