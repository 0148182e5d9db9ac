#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace preshape::pp {

/// One direction of the connection between two ranks. Each has a back end of its own, so that a
/// receive that was posted early never holds up a send behind it on a stream.
struct LinkRequest {
  /// A part of the job's Store that only the two ends use.
  const c10::intrusive_ptr<c10d::Store>& store;
  /// 0 at the sending end and 1 at the receiving end.
  int rank = 0;
  std::chrono::milliseconds timeout;
  /// "link from rank 1 to rank 2", for the back end's own messages.
  std::string name;
};

/// A kind of c10d back end, with the device that it serves. The defaults suit a CPU.
class Transport {
 public:
  virtual ~Transport() = default;

  /// A connected back end of two ranks. It may block until the other end calls it too.
  virtual c10::intrusive_ptr<c10d::Backend> open(const LinkRequest& link) = 0;
  virtual c10::Device device() const { return c10::kCPU; }
  /// What a back end has noted in the background, such as "timed out"; empty if all is well.
  virtual std::string fault(c10d::Backend& /*link*/) { return ""; }
  /// Waits for the work queued on the device. Only the first step of a report calls it.
  virtual void synchronize() {}
  /// Nested ranges for a profiler.
  virtual void push_range(const char* /*name*/) {}
  virtual void pop_range() {}
};

/// Gloo, which takes its network interface from GLOO_SOCKET_IFNAME. It makes the process ignore
/// SIGPIPE, unless that has a handler.
std::unique_ptr<Transport> gloo_transport();

}  // namespace preshape::pp
