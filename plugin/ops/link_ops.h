#pragma once

#include "plugin/ops/handles.h"
#include "pp/control/control_network.h"

namespace preshape::ops {

/// Never destroyed: a forked child must not touch them, and a Store thread may outlive main().
Handles<ControlNetwork>& networks();

}  // namespace preshape::ops
