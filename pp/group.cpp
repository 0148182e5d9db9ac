#include "pp/group.h"

#include <charconv>
#include <cstdlib>
#include <future>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "pp/control/control_network.h"
#include "pp/protocol/link/connection_order.h"
#include "pp/tensors.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

using std::chrono::milliseconds;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kLinger(2);
constexpr const char* kDepartures = "preshape/departures";

/// How long a failed transfer waits for the reason that its peer may have left.
constexpr milliseconds kReasonDelay(200);

/// A call to a frozen Store never returns, so each is made on a thread that can be left behind.
template <typename Work>
std::future<void> in_background(Work work) {
  std::packaged_task<void()> task(std::move(work));
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

std::string launch_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value != nullptr && *value != '\0') return value;
  throw Error(cat(name, " is not set; start the trainer with torchrun --no-python"));
}

int launch_number(const char* name, int min, int max) {
  const std::string text = launch_variable(name);
  int value = 0;
  const auto [end, code] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (code == std::errc() && *end == '\0' && value >= min && value <= max) return value;
  throw Error(cat(name, " must be from ", min, " to ", max, ", but is \"", printable(text), '"'));
}

StoreReply perform(c10d::Store& store, const StoreCall& call) {
  using Op = StoreCall::Op;
  const std::vector<uint8_t> value(call.value.begin(), call.value.end());
  switch (call.op) {
    case Op::kSet:
      store.set(call.key, value);
      return std::nullopt;
    case Op::kAppend:
      store.append(call.key, value);
      return std::nullopt;
    case Op::kIncrement:
      return cat(store.add(call.key, 1));
    case Op::kDelete:
      store.deleteKey(call.key);
      return std::nullopt;
    case Op::kPeek:
      if (!store.check({call.key})) return std::nullopt;
  }
  const std::vector<uint8_t> found = store.get(call.key);
  return std::string(found.begin(), found.end());
}

}  // namespace

struct Group::State {
  State(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
        std::unique_ptr<Transport> transport, milliseconds timeout)
      : store(std::move(store)),
        rank(rank),
        size(size),
        transport(std::move(transport)),
        timeout(timeout) {}

  Completion start(const at::Tensor& bytes, int peer, bool send) {
    const auto failure = [this, peer, send](const std::exception& error) {
      network->links().failure(kReasonDelay);
      return Error(cat(send ? "cannot send to rank " : "cannot receive from rank ", peer,
                       ", which is dead or stalled: ", message_of(error)));
    };
    c10d::Backend& link = *links.at({peer, send});
    std::vector<at::Tensor> tensors = {bytes};
    ++transfers;
    try {
      return [failure, work = send ? link.send(tensors, 1, 0) : link.recv(tensors, 0, 0)] {
        try {
          // The back end has the time-out. Passing one here would make NCCL block the host.
          if (!work->wait()) throw Error("the transfer was aborted");
        } catch (const std::exception& error) {
          throw failure(error);
        }
      };
    } catch (const std::exception& error) {
      throw failure(error);
    }
  }

  /// NCCL may block in closing one link until the peer closes it too, or until another link of this
  /// rank is aborted, so no link waits for its turn.
  void close_links(void (c10d::Backend::*close)()) {
    std::vector<std::future<void>> closing;
    closing.reserve(links.size());
    for (const auto& link : links) {
      closing.push_back(std::async(std::launch::async, close, link.second.get()));
    }
    for (std::future<void>& each : closing) each.get();
  }

  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  int size;
  std::unique_ptr<Transport> transport;
  milliseconds timeout;
  std::shared_ptr<ControlNetwork> network;
  std::future<void> store_calls;
  /// Whether the Store ends with rank 0's process.
  bool on_first_rank = false;
  std::map<std::pair<int64_t, bool>, c10::intrusive_ptr<c10d::Backend>> links;
  int64_t transfers = 0;
  std::string failure;
};

Group::Group(std::unique_ptr<Transport> transport, milliseconds timeout) {
  const int size = launch_number("WORLD_SIZE", 1, 1'000'000);
  const int rank = launch_number("RANK", 0, size - 1);
  const std::string host = launch_variable("MASTER_ADDR");
  const char* agent = std::getenv("TORCHELASTIC_USE_AGENT_STORE");
  const bool on_first_rank = agent == nullptr || std::string_view(agent) != "True";
  c10d::TCPStoreOptions options;
  options.port = launch_number("MASTER_PORT", 1, 65535);
  options.isServer = on_first_rank && rank == 0;
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = timeout;
  try {
    state_ = std::make_unique<State>(c10::make_intrusive<c10d::TCPStore>(host, options), rank, size,
                                     std::move(transport), timeout);
  } catch (const std::exception& error) {
    throw Error(cat("cannot open the Store of ", on_first_rank ? "rank 0" : "the launcher", " at ",
                    printable(host), ':', options.port, ": ", message_of(error)));
  }
  state_->on_first_rank = on_first_rank;
}

Group::Group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
             std::unique_ptr<Transport> transport, milliseconds timeout)
    : state_(std::make_unique<State>(store, rank, size, std::move(transport), timeout)) {}

// Rank 0 keeps the Store up for a moment, since its peers may not yet have read the last of it.
Group::~Group() {
  try {
    state_->close_links(&c10d::Backend::shutdown);
    if (state_->network) {
      state_->network->close();
      state_->store_calls.wait_for(kLinger);
    }
    if (!state_->on_first_rank) return;
    in_background([store = state_->store, stays = rank() == 0, size = size()] {
      const auto deadline = Clock::now() + kLinger;
      int64_t departed = store->add(kDepartures, 1);
      for (; stays && departed < size && Clock::now() < deadline;
           departed = store->add(kDepartures, 0)) {
        std::this_thread::sleep_for(milliseconds(5));
      }
    }).wait_for(2 * kLinger);
  } catch (const std::exception& error) {
    log::debug(error.what());
  }
}

int Group::rank() const { return state_->rank; }
int Group::size() const { return state_->size; }
Transport& Group::transport() const { return *state_->transport; }
int64_t Group::transfers() const { return state_->transfers; }

double Group::timeout_seconds() const {
  return std::chrono::duration<double>(state_->timeout).count();
}

std::shared_ptr<ControlLinks> Group::control() {
  std::shared_ptr<ControlNetwork>& network = state_->network;
  if (!network) {
    network = std::make_shared<ControlNetwork>(one_stage_each(size()), rank(), timeout_seconds());
    state_->store_calls = in_background([weak = std::weak_ptr(network), store = state_->store] {
      const std::shared_ptr<ControlNetwork> served = weak.lock();
      try {
        StoreReply reply;
        while (const auto call = served ? served->next_call(reply) : std::nullopt) {
          reply = perform(*store, *call);
        }
      } catch (const std::exception& error) {
        served->lose_store(message_of(error));
      }
    });
  }
  while (!network->await_links(milliseconds(100))) {
  }
  return {network, &network->links()};
}

std::vector<std::string> Group::exchange(const std::string& message, const std::string& phase) {
  return preshape::exchange(*control(), message, phase, timeout_seconds());
}

void Group::flush() {
  if (state_->network) state_->network->flush();
}

void Group::connect(const std::vector<Transfer>& links) {
  control();
  for (const auto& [peer, send] : links) {
    if (state_->links.contains({peer, send})) continue;
    const std::string name =
        cat("link from rank ", send ? rank() : peer, " to rank ", send ? peer : rank());
    const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::PrefixStore>(
        state_->network->store_prefix() + name, state_->store);
    try {
      state_->links.emplace(std::pair(peer, send),
                            transport().open({store, send ? 0 : 1, state_->timeout, name}));
    } catch (const std::exception& error) {
      throw Error(cat("cannot connect to rank ", peer, ": ", message_of(error)));
    }
  }
}

Completion Group::send(const at::Tensor& bytes, int peer) {
  return state_->start(bytes, peer, true);
}

Completion Group::receive(const at::Tensor& bytes, int peer) {
  return state_->start(bytes, peer, false);
}

void Group::check_links() const {
  if (!state_->failure.empty()) throw Error(state_->failure);
  for (const auto& [link, backend] : state_->links) {
    if (const std::string fault = transport().fault(*backend); !fault.empty()) {
      throw Error(cat("the link ", link.second ? "to" : "from", " rank ", link.first, ' ', fault));
    }
  }
}

std::string Group::abort(const std::string& reason) {
  if (!state_->failure.empty()) return state_->failure;
  state_->failure = reason;
  try {
    const std::shared_ptr<ControlLinks> links = control();
    links->abort(reason);
    if (const std::string first = links->failure(); !first.ends_with(reason))
      state_->failure = first;
    flush();
  } catch (const Error& error) {
    log::debug(error.what());
  }
  state_->close_links(&c10d::Backend::abort);
  state_->links.clear();
  return state_->failure;
}

}  // namespace preshape::pp
