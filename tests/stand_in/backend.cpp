// A STAND-IN for ProcessGroupNCCL, whose bytes travel through the Store. It keeps NCCL's rules:
//   - Tags mean nothing. Transfers are matched in order, and a send ends only with its receive.
//   - A communicator does one thing at a time. A batch and a collective use the group's, and a lone
//     transfer one of two ranks. Making it blocks the host until all of its ranks have come.
//   - The first use of a link blocks the host until the peer uses it too.
//   - Only a group that has its communicator can be split.
// Unlike NCCL, it notices a transfer of the wrong size, and waiting for one blocks the host.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/minimum.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "tests/stand_in/device.h"

namespace stand_in {
namespace {

using Bytes = std::vector<uint8_t>;
using Pending = std::shared_future<void>;

/// Each communicator and link that this process has set up, in order.
std::vector<std::string> connections;

Bytes bytes_of(const at::Tensor& tensor) {
  const auto* const data = static_cast<const uint8_t*>(tensor.data_ptr());
  return {data, data + tensor.nbytes()};
}

struct Work final : c10d::Work {
  explicit Work(Pending pending) : pending(std::move(pending)) {}

  bool wait(std::chrono::milliseconds) override { return pending.get(), true; }
  bool isCompleted() override {
    return pending.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  Pending pending;
};

class Backend final : public c10d::Backend {
 public:
  using Result = c10::intrusive_ptr<c10d::Work>;

  Backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
          std::chrono::milliseconds timeout, std::string name)
      : c10d::Backend(rank, size),
        store_(store->clone()),
        options_(c10::make_intrusive<Options>("standin", timeout)),
        name_(std::move(name)) {}

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "standin"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  uint64_t getSequenceNumberForGroup() override { return counts_["collective"]; }
  bool supportsCoalescing() const override { return true; }
  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>&) override {
    TORCH_CHECK(queues_.contains("group"), "the parent has made no call, so it cannot be split");
    meet(next("split"), size_);
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return {};
    const auto child =
        c10::make_intrusive<Backend>(store, static_cast<int>(own - ranks.begin()), ranks.size(),
                                     options_->timeout, c10::str("child ", ranks));
    child->open("group", child->size_);
    child->is_child_ = true;
    return child;
  }

  Result send(std::vector<at::Tensor>& tensors, int peer, int /*tag*/) override {
    return add({tensors.at(0), peer, true});
  }
  Result recv(std::vector<at::Tensor>& tensors, int peer, int /*tag*/) override {
    return add({tensors.at(0), peer, false});
  }
  void startCoalescing() override { batch_.emplace(); }
  Result endCoalescing() override {
    open("group", size_);
    return start("group", *std::exchange(batch_, std::nullopt));
  }

  Result allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& how) override {
    const bool least = how.reduceOp == c10d::ReduceOp::MIN;
    TORCH_CHECK(least || how.reduceOp == c10d::ReduceOp::SUM, "only SUM and MIN are stood in for");
    open("group", size_);
    return enqueue("group", [this, least, key = next("collective"), tensor = tensors.at(0)] {
      store_->set(c10::str(key, '/', rank_), bytes_of(tensor));
      meet(key, size_);
      const at::Tensor total = on_host(tensor);
      for (int other = 0; other < size_; ++other) {
        Bytes bytes = store_->get(c10::str(key, '/', other));
        const at::Tensor part = at::from_blob(bytes.data(), total.sizes(), total.options());
        total.copy_(other == 0 ? part : least ? at::minimum(total, part) : total.add(part));
      }
    });
  }

 private:
  struct Transfer {
    at::Tensor tensor;
    int peer = 0;
    bool sends = false;
    std::string key;
  };

  std::string next(const std::string& kind) { return c10::str(kind, '#', counts_[kind]++); }

  void await(const std::string& what, const std::function<bool()>& is_done) const {
    const auto deadline = std::chrono::steady_clock::now() + options_->timeout;
    while (!is_done()) {
      TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "deadlock at ", name_, ": ", what);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  void meet(const std::string& key, int count) const {
    store_->add(key, 1);
    await(key, [&] { return store_->add(key, 0) == count; });
  }

  void open(const std::string& communicator, int ranks) {
    if (!queues_.try_emplace(communicator).second) return;
    meet(communicator, ranks);
    connections.push_back(c10::str("communicator: ", name_, ", ", communicator));
  }

  Result add(const Transfer& transfer) {
    TORCH_CHECK(transfer.tensor.is_non_overlapping_and_dense(), "the tensor is not dense");
    if (batch_) {
      batch_->push_back(transfer);
      return {};
    }
    // A child has its communicator from the start, and then uses no other.
    if (is_child_) return start("group", {transfer});
    const auto pair = c10::str(std::min(rank_, transfer.peer), '+', std::max(rank_, transfer.peer));
    open(pair, 2);
    return start(pair, {transfer});
  }

  Result start(const std::string& communicator, std::vector<Transfer> transfers) {
    std::vector<std::string> fresh;
    for (Transfer& each : transfers) {
      const auto link = each.sends ? c10::str(communicator, ' ', rank_, '>', each.peer)
                                   : c10::str(communicator, ' ', each.peer, '>', rank_);
      if (!counts_.contains(link)) store_->add(fresh.emplace_back(link), 1);
      each.key = next(link);
    }
    for (const std::string& link : fresh) {
      await(link, [&] { return store_->add(link, 0) == 2; });
      connections.push_back(c10::str("link: ", name_, ", ", link));
    }
    return enqueue(communicator, [this, transfers = std::move(transfers)]() mutable {
      for (const Transfer& each : transfers) {
        if (each.sends) store_->set(each.key, bytes_of(each.tensor));
      }
      await(transfers.empty() ? "" : transfers[0].key, [&] {
        std::erase_if(transfers, [&](const Transfer& each) { return has_ended(each); });
        return transfers.empty();
      });
    });
  }

  bool has_ended(const Transfer& transfer) const {
    if (transfer.sends) return store_->check({transfer.key + " taken"});
    if (!store_->check({transfer.key})) return false;
    const Bytes bytes = store_->get(transfer.key);
    TORCH_CHECK(bytes.size() == transfer.tensor.nbytes(), transfer.key, ": ", bytes.size(),
                " bytes were sent to a receive of ", transfer.tensor.nbytes());
    std::ranges::copy(bytes, static_cast<uint8_t*>(transfer.tensor.data_ptr()));
    store_->add(transfer.key + " taken", 1);
    return true;
  }

  Result enqueue(const std::string& communicator, std::function<void()> job) {
    Pending& last = queues_.at(communicator);
    last = std::async(std::launch::async, [before = last, job = std::move(job)]() mutable {
      if (before.valid()) std::exchange(before, {}).get();
      job();
    });
    return c10::make_intrusive<Work>(last);
  }

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<Options> options_;
  std::string name_;
  bool is_child_ = false;
  std::map<std::string, uint64_t> counts_;
  std::optional<std::vector<Transfer>> batch_;
  /// For each communicator, its last job.
  std::map<std::string, Pending> queues_;
};

}  // namespace

PYBIND11_MODULE(preshape_stand_in, module) {
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                       std::chrono::milliseconds timeout) {
        return c10::make_intrusive<Backend>(store, rank, size, timeout, "parent");
      }))
      .def_property_readonly("options", &Backend::getBackendOptions);
  module.def("connections", [] { return connections; });
  module.def("host_reads", [] { return host_reads.load(); });
  module.def("is_capturing", [] { return capturing.load(); });
  module.def("set_capturing", [](bool value) { capturing = value; });
}

}  // namespace stand_in
