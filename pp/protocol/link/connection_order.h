#pragma once

#include <cstdint>
#include <vector>

namespace preshape {

/// One direction of the link between two ranks of a pipeline's group, as one of them sees it.
struct Transfer {
  int64_t peer = 0;
  bool send = false;

  bool operator==(const Transfer&) const = default;
};

/// The layout in which stage i lives on rank i.
std::vector<int64_t> one_stage_each(int64_t ranks);

/// The transfers with which `rank` connects both directions of each of its links, where stage i
/// lives on `stage_ranks[i]`. If every rank performs its list in order, none can deadlock even when
/// each transfer blocks until its peer takes part, and the number of serial steps does not grow
/// with the depth of the pipeline.
std::vector<Transfer> connection_order(const std::vector<int64_t>& stage_ranks, int64_t rank);

}  // namespace preshape
