// The only file that sees gloo_declarations.h.
#include <csignal>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "pp/transport.h"

namespace preshape::pp {
namespace {

using c10d::ProcessGroupGloo;

class Gloo final : public Transport {
 public:
  c10::intrusive_ptr<c10d::Backend> open(const LinkRequest& link) override {
    const auto options = ProcessGroupGloo::Options::create(link.timeout);
    // A Gloo device is a socket and a thread, which all links can share.
    options->devices = {device_};
    options->threads = 1;
    return c10::make_intrusive<ProcessGroupGloo>(link.store, link.rank, 2, options);
  }

 private:
  std::shared_ptr<gloo::transport::Device> device_ =
      ProcessGroupGloo::Options::create_default()->devices.front();
};

}  // namespace

std::unique_ptr<Transport> gloo_transport() {
  // Gloo writes to a dead peer's socket with no MSG_NOSIGNAL. A handler of the trainer's stays.
  struct sigaction current = {};
  ::sigaction(SIGPIPE, nullptr, &current);
  if (current.sa_handler == SIG_DFL) std::signal(SIGPIPE, SIG_IGN);
  return std::make_unique<Gloo>();
}

}  // namespace preshape::pp
