#pragma once

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "cuda/nccl.h"
#include "pp/group.h"
#include "pp/protocol/link/connection_order.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {

/// A transfer that may be waited for more than once.
class SharedWork final : public c10d::Work {
 public:
  explicit SharedWork(c10::intrusive_ptr<Work> real) : real_(std::move(real)) {}

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    if (real_) real_->wait(timeout);
    real_.reset();
    return true;
  }

 private:
  c10::intrusive_ptr<Work> real_;
};

/// This rank's transfers, while a test stands in for a GPU's synchronisation.
inline std::optional<std::vector<c10::intrusive_ptr<c10d::Work>>> transfers_under_way;

inline c10::intrusive_ptr<c10d::Work> noted(c10::intrusive_ptr<c10d::Work> work) {
  if (!transfers_under_way) return work;
  return transfers_under_way->emplace_back(c10::make_intrusive<SharedWork>(std::move(work)));
}

/// Passes transfers on to a real back end, and notes the size of each in bytes.
class CountingBackend final : public c10d::Backend {
 public:
  CountingBackend(c10::intrusive_ptr<Backend> real, std::vector<int64_t>& sizes)
      : Backend(real->getRank(), real->getSize()), real_(std::move(real)), sizes_(sizes) {}

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& bytes, int peer, int tag) override {
    sizes_.push_back(bytes[0].numel());
    return noted(real_->send(bytes, peer, tag));
  }
  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& bytes, int peer, int tag) override {
    sizes_.push_back(bytes[0].numel());
    return noted(real_->recv(bytes, peer, tag));
  }
  void abort() override { real_->abort(); }
  void shutdown() override { real_->shutdown(); }
  c10d::ErrorType getError() override { return real_->getError(); }

 private:
  c10::intrusive_ptr<Backend> real_;
  std::vector<int64_t>& sizes_;
};

class CountingTransport final : public Transport {
 public:
  explicit CountingTransport(std::unique_ptr<Transport> real) : real_(std::move(real)) {}

  c10::intrusive_ptr<c10d::Backend> open(const LinkRequest& link) override {
    return c10::make_intrusive<CountingBackend>(real_->open(link), sizes);
  }
  c10::Device device() const override { return real_->device(); }
  void synchronize() override { real_->synchronize(); }
  std::string fault(c10d::Backend& link) override { return real_->fault(link); }

  std::vector<int64_t> sizes;

 private:
  std::unique_ptr<Transport> real_;
};

inline std::vector<int64_t>& transfer_sizes(const Group& group) {
  return dynamic_cast<CountingTransport&>(group.transport()).sizes;
}

/// Asks in a child, since a process that has touched CUDA cannot fork ranks.
inline bool has_gpu() {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(nccl_available() ? 0 : 1);
  int status = 1;
  ::waitpid(child, &status, 0);
  return status == 0;
}

struct Launch {
  int size = 3;
  bool nccl = false;
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// The transport, unless `nccl` is set.
  std::unique_ptr<Transport> (*on_cpu)() = gloo_transport;
};

/// Runs `body` in one process for each rank, and returns how each ended: "" for success, else its
/// exception's message, "expectation failed" or "signal N".
inline std::vector<std::string> run_ranks(const Launch& launch,
                                          const std::function<void(Group&)>& body) {
  const auto folder =
      std::filesystem::temp_directory_path() / cat("preshape-ranks-", std::random_device()());
  std::filesystem::create_directory(folder);
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < launch.size; ++rank) {
    children.push_back(::fork());
    if (children.back() != 0) continue;
    ::alarm(100);
    ::setenv("OMP_NUM_THREADS", "1", 1);
    ::setenv("LOCAL_RANK", cat(rank).c_str(), 1);
    ::setenv("GLOO_SOCKET_IFNAME", "lo", 1);
    ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    // NCCL lets ranks share a GPU if it takes them for different hosts.
    ::setenv("NCCL_HOSTID", cat("rank", rank).c_str(), 1);
    std::string ending;
    try {
      Group group(
          c10::make_intrusive<c10d::FileStore>(folder / "store", -1), rank, launch.size,
          std::make_unique<CountingTransport>(launch.nccl ? nccl_transport() : launch.on_cpu()),
          launch.timeout);
      body(group);
    } catch (const std::exception& error) {
      ending = error.what();
    }
    write_file(folder / cat(rank), ::testing::Test::HasFailure() ? "expectation failed" : ending);
    std::fflush(nullptr);
    ::_exit(0);
  }
  std::vector<std::string> endings;
  for (const pid_t child : children) {
    int status = 0;
    ::waitpid(child, &status, 0);
    endings.push_back(WIFSIGNALED(status) ? cat("signal ", WTERMSIG(status))
                                          : read_file(folder / cat(endings.size()), 1'000'000));
  }
  std::filesystem::remove_all(folder);
  return endings;
}

}  // namespace preshape::pp
