#pragma once

#include <optional>
#include <string>

#include "pp/protocol/link/control_links.h"
#include "pp/protocol/step.h"

namespace preshape {

/// The round that begins a schedule's first step. It checks that all ranks run the same job.
class Handshake {
 public:
  Handshake(ControlLinks& links, const Setup& setup);

  /// The first rank that has not been heard yet, if there is one. Throws the same Refusal on every
  /// rank if their set-ups do not fit together.
  std::optional<int64_t> missing();
  const AgreedConfig& config() const { return config_; }

 private:
  void check(const std::vector<Json>& all) const;
  void adopt(const std::vector<Json>& all);

  ControlLinks* links_;
  const Setup* setup_;
  Round round_;
  /// Only digests travel, unless the plans differ: one more round then finds the boundary.
  bool comparing_plans_ = false;
  AgreedConfig config_;
};

}  // namespace preshape
