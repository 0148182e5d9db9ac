#pragma once

#include <optional>
#include <string>

#include "pp/protocol/control_links.h"
#include "pp/protocol/report.h"
#include "pp/protocol/step.h"

namespace preshape {

/// What holds for all ranks of a schedule.
struct Terms {
  StepMode mode = StepMode::kStock;
  bool strict = false;
  bool fixed_shapes = false;
  /// Setup::primes and Setup::compiles, over all ranks.
  bool primes = false;
  bool compiles = false;
};

/// The round with which a schedule's first step begins. It shows that the ranks run one job.
class Joining {
 public:
  Joining(ControlLinks& links, const Setup& setup);

  /// The first rank that has not been heard yet, if there is one. Throws the same Refusal on every
  /// rank if their set-ups do not fit together.
  std::optional<int64_t> missing();
  const Terms& terms() const { return terms_; }

 private:
  void check(const std::vector<Json>& all) const;
  void adopt(const std::vector<Json>& all);

  ControlLinks* links_;
  const Setup* setup_;
  Round round_;
  /// Only digests travel, unless the plans differ: one more round then finds the boundary.
  bool comparing_plans_ = false;
  Terms terms_;
};

}  // namespace preshape
