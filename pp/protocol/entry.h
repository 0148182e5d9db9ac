#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shape_infer/plan/plan.h"

namespace preshape {

/// The arguments of one call of a stage.
struct Call {
  /// Received tensors have no name. An integer argument is a tensor whose one size is its value.
  Signature tensors;
  /// A description of the arguments that are not tensors, compared as text.
  std::string context;

  bool operator==(const Call&) const = default;
};

Json to_json(const Call& call);
Call call_from_json(const Json& json);
Json to_json(const Signature& signature);
Signature signature_from_json(const Json& json);

/// What one trace of a stage established: a plan whose only boundary is the stage's outputs.
struct Case {
  std::string context;
  Plan plan;
};

Json to_json(const Case& traced);
Case case_from_json(const Json& json);

/// Builds a case from a tracer's findings: {"inputs": one list of sizes for each tensor of the
/// call, "outputs": tensors, "ranges": {symbol: [min, max]}, "conditions": texts}. Throws Error if
/// they cannot be read, or do not cover the call itself.
Case make_case(const Call& call, const Json& findings);

/// All that is known of one stage under one cache key: a map from its inputs to its outputs.
class Entry {
 public:
  const Case* find(const Call& call) const;
  std::optional<Signature> outputs(const Call& call) const;

  /// For each tensor of `call`, the dimensions that have been seen with another size. Those are the
  /// ones worth tracing as symbols.
  std::vector<std::vector<int64_t>> varying(const Call& call) const;

  /// Returns false if the entry has this case already.
  bool add(Case traced);
  /// Drops the oldest cases beyond a limit, for stages that can only be traced one size at a time.
  void trim();
  const std::vector<Case>& cases() const { return cases_; }

 private:
  std::vector<Case> cases_;
  std::vector<std::string> digests_;
};

Json to_json(const Entry& entry);
/// Throws Error if any case cannot be read.
Entry entry_from_json(const Json& json);

}  // namespace preshape
