#pragma once

#include "plugin/ops/link_ops.h"
#include "pp/protocol/stub_neighbours.h"

namespace preshape::ops {

/// A step machine that Python holds by a handle.
struct OpenMachine {
  OpenMachine(std::shared_ptr<ControlNetwork> network, Setup setup)
      : network(std::move(network)),
        machine({this->network, &this->network->links()}, std::move(setup)) {}

  std::shared_ptr<ControlNetwork> network;
  /// A schedule may run a backward on a second thread.
  std::mutex mutex;
  StepMachine machine;
  /// Only a rehearsal has these.
  std::optional<StubNeighbours> neighbours;
  /// The last of each with its text. Steady steps repeat them, and so parse and encode nothing.
  std::pair<std::string, Step> step;
  std::pair<std::string, Payload> sent;
  std::pair<std::string, Signature> receives;
};

/// Gives one caller the use of a machine until the end of the statement, or of the variable.
class Locked {
 public:
  explicit Locked(int64_t handle);
  OpenMachine* operator->() const { return open_.get(); }

 private:
  std::shared_ptr<OpenMachine> open_;
  std::scoped_lock<std::mutex> lock_;
};

}  // namespace preshape::ops
