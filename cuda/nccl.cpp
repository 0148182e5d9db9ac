#include "cuda/nccl.h"

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <nvtx3/nvToolsExt.h>

#include <charconv>
#include <cstdlib>
#include <future>
#include <thread>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

// Newer releases of PyTorch have only the second implementation.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using c10d::nccl2::ProcessGroupNCCL;
#endif

namespace preshape::pp {
namespace {

using Link = c10::intrusive_ptr<c10d::Backend>;

/// NCCL connects a link on its first transfer, so one byte crosses it now.
Link connect(const LinkRequest& request, c10::Device device) {
  c10::cuda::set_device(device.index());
  const auto options = ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = request.timeout;
  // PyTorch's watchdog ends the process after a time-out, and gives this name when it does.
  options->group_name = request.name;
  Link link = c10::make_intrusive<ProcessGroupNCCL>(request.store, request.rank, 2, options);
  link->setGroupUid(request.name);
  link->setGroupDesc(request.name);
  link->setBoundDeviceId(device);
  link->eagerConnectSingleDevice(device);
  std::vector<at::Tensor> byte = {at::zeros({1}, at::dtype(at::kByte).device(device))};
  (request.rank == 0 ? link->send(byte, 1, 0) : link->recv(byte, 0, 0))->wait();
  c10::cuda::getCurrentCUDAStream().synchronize();
  return link;
}

/// ProcessGroupNCCL orders each link's stream with the current one by events, both when a transfer
/// starts and when it is waited for. A step therefore never has to block the host.
class Nccl final : public Transport {
 public:
  explicit Nccl(c10::DeviceIndex index) : device_(c10::kCUDA, index) {
    c10::cuda::set_device(index);
    // It warns that transfers on one communicator run in turn, and each link has its own.
    ::setenv("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0", 0);
  }

  // NCCL's set-up has no time-out, so it runs on a thread that can be left behind.
  Link open(const LinkRequest& link) override {
    std::packaged_task<Link()> task(
        [store = link.store, rank = link.rank, timeout = link.timeout, name = link.name,
         device = device_] { return connect({store, rank, timeout, name}, device); });
    std::future<Link> result = task.get_future();
    std::thread(std::move(task)).detach();
    if (result.wait_for(link.timeout) == std::future_status::timeout) {
      throw Error(cat("NCCL did not set up the ", link.name, " in ", link.timeout.count(), " ms"));
    }
    return result.get();
  }

  c10::Device device() const override { return device_; }

  std::string fault(c10d::Backend& link) override {
    const c10d::ErrorType error = link.getError();
    if (error == c10d::ErrorType::SUCCESS) return "";
    return error == c10d::ErrorType::TIMEOUT ? "timed out" : "failed in NCCL";
  }

  // Not the whole device: that would also wait for the receives that were posted early.
  void synchronize() override { c10::cuda::getCurrentCUDAStream().synchronize(); }
  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }

 private:
  c10::Device device_;
};

}  // namespace

bool nccl_available() { return c10::cuda::device_count() > 0; }

std::unique_ptr<Transport> nccl_transport() {
  if (!nccl_available()) throw Error("NCCL needs a GPU, and this process sees none");
  const char* variable = std::getenv("LOCAL_RANK");
  const std::string text = variable == nullptr ? "0" : variable;
  unsigned local_rank = 0;
  const auto [end, code] = std::from_chars(text.data(), text.data() + text.size(), local_rank);
  if (code != std::errc() || *end != '\0') {
    throw Error(cat("LOCAL_RANK must be a whole number, but is \"", printable(text), '"'));
  }
  return std::make_unique<Nccl>(
      static_cast<c10::DeviceIndex>(local_rank % c10::cuda::device_count()));
}

}  // namespace preshape::pp
