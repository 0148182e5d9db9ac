#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "pp/transport.h"

namespace at {
class Tensor;
}

namespace preshape {
class ControlLinks;
struct Transfer;
}  // namespace preshape

namespace preshape::pp {

/// Waits for one transfer, and throws Error, naming the peer, if it fails or times out. On a GPU it
/// makes the current stream wait, not the host.
using Completion = std::function<void()>;

/// The ranks of one pipeline, where rank i holds stage i: their Store, and the links between them.
/// Use it from one thread. It must outlive its Pipelines.
class Group {
 public:
  static constexpr std::chrono::minutes kDefaultTimeout{10};

  /// Joins the job that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe, as torchrun sets
  /// them. Throws Error if one is missing or the Store cannot be reached.
  explicit Group(std::unique_ptr<Transport> transport,
                 std::chrono::milliseconds timeout = kDefaultTimeout);
  /// For a trainer with a Store of its own. No other pipeline may use the same prefix of it.
  Group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
        std::unique_ptr<Transport> transport, std::chrono::milliseconds timeout = kDefaultTimeout);
  ~Group();

  int rank() const;
  int size() const;
  Transport& transport() const;

  /// Tells the peers why this rank stops, such as a stage that would not load, and closes its
  /// links, so that none waits for the time-out. Before the first step it waits for them to arrive.
  /// Returns the first cause: the reason of a peer that stopped earlier, else `reason`.
  std::string abort(const std::string& reason);

  // The rest serves Pipeline.

  /// Sets the control links up, the first time. Throws Error, naming the ranks that do not come.
  std::shared_ptr<ControlLinks> control();
  /// Every rank's message, which all must send at the same point of the job.
  std::vector<std::string> exchange(const std::string& message, const std::string& phase);
  /// Waits until all control messages have left this process.
  void flush();
  double timeout_seconds() const;
  /// Opens the links that are not yet open, in order.
  void connect(const std::vector<Transfer>& links);
  /// `bytes` is a dense tensor of bytes on the device. Transfers on a link are matched in order.
  Completion send(const at::Tensor& bytes, int peer);
  Completion receive(const at::Tensor& bytes, int peer);
  /// How many sends and receives have been started.
  int64_t transfers() const;
  /// Throws Error, naming the peer, if a back end has noted a failure in the background.
  void check_links() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace preshape::pp
