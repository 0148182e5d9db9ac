#include "pp/control/sockets.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <asio/io_context.hpp>
#include <asio/ip/host_name.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/post.hpp>
#include <asio/read.hpp>
#include <asio/steady_timer.hpp>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <random>

#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using asio::ip::tcp;
using Endpoints = std::vector<std::pair<std::string, uint16_t>>;

constexpr std::chrono::seconds kCallTimeout(3);
constexpr std::chrono::seconds kLinger(2);
constexpr size_t kSecretBytes = 32;
constexpr size_t kStackBytes = size_t{1} << 20U;
/// A caller that has not shown the secret is dropped once this many later ones have come.
constexpr size_t kMaxCallers = 8;
/// So a neighbour can be dropped among a crowd of strangers, and then calls again.
constexpr int kCallAttempts = 4;

std::vector<asio::ip::address> own_addresses() {
  const char* variable = std::getenv("GLOO_SOCKET_IFNAME");
  const std::string chosen = variable && *variable ? cat(',', variable, ',') : "";
  std::vector<asio::ip::address> found;
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) return found;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (each->ifa_flags & IFF_RUNNING) == 0) continue;
    if (!chosen.empty() && chosen.find(cat(',', each->ifa_name, ',')) == std::string::npos)
      continue;
    tcp::endpoint endpoint;
    std::memcpy(endpoint.data(), each->ifa_addr,
                family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    if (family == AF_INET || !endpoint.address().to_v6().is_link_local()) {
      found.push_back(endpoint.address());
    }
  }
  ::freeifaddrs(list);
  return found;
}

/// Some networks forget a flow that is idle for a few minutes. The count is the largest that Linux
/// takes, so that an outage which the job's time-out allows does not end the link.
void keep_alive(int descriptor) {
  const auto set = [descriptor](int level, int option, int value) {
    ::setsockopt(descriptor, level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 60);
  set(IPPROTO_TCP, TCP_KEEPCNT, 127);
}

struct Stream {
  tcp::socket socket;
  std::array<char, size_t{1} << 16U> buffer{};
  /// What the socket has not taken yet, from `sent` on.
  std::string backlog;
  size_t sent = 0;
  bool open = true;
  bool adopted = false;
};
using StreamPointer = std::shared_ptr<Stream>;

/// On the sockets' thread. A stream that has become a link stays open.
void drop(const std::weak_ptr<Stream>& weak) {
  std::error_code ignored;
  if (const auto stream = weak.lock(); stream && !stream->adopted) stream->socket.close(ignored);
}

}  // namespace

struct Sockets::State {
  template <typename Work>
  void after(std::chrono::milliseconds delay, const Work& work) {
    const auto timer = std::make_shared<asio::steady_timer>(context, delay);
    timer->async_wait([timer, work](std::error_code) { work(); });
  }

  void accept(tcp::acceptor& acceptor, int64_t caller) {
    if (!acceptor.is_open()) return;
    acceptor.async_accept([this, &acceptor, caller](std::error_code error, tcp::socket socket) {
      const auto again = [this, &acceptor, caller] { accept(acceptor, caller); };
      // The process may be out of descriptors for a moment.
      if (error) return after(std::chrono::milliseconds(50), again);
      const auto stream = std::make_shared<Stream>(Stream{std::move(socket)});
      after(kCallTimeout, [weak = callers.emplace_back(stream)] { drop(weak); });
      if (callers.size() > kMaxCallers) {
        drop(callers.front());
        callers.pop_front();
      }
      asio::async_read(stream->socket, asio::buffer(stream->buffer, kSecretBytes),
                       [this, stream, caller](std::error_code, size_t bytes) {
                         const std::string_view shown(stream->buffer.data(), bytes);
                         if (shown == secret && stream->socket.is_open())
                           adopt(caller, stream, "+");
                       });
      again();
    });
  }

  /// Replaces a stream that its caller has given up on.
  void adopt(int64_t peer, const StreamPointer& stream, const char* greeting) {
    std::error_code ignored;
    stream->socket.set_option(tcp::no_delay(true), ignored);
    stream->socket.non_blocking(true, ignored);
    ::fcntl(stream->socket.native_handle(), F_SETFD, FD_CLOEXEC);
    keep_alive(stream->socket.native_handle());
    const std::scoped_lock lock(mutex);
    stream->adopted = true;
    stream->backlog = greeting;
    streams[peer] = stream;
    drain(stream);
    read(peer, stream);
  }

  void read(int64_t peer, const StreamPointer& stream) {
    const auto handle = [this, peer, stream](std::error_code error, size_t bytes) {
      if (!error) received(peer, {stream->buffer.data(), bytes});
      std::unique_lock lock(mutex);
      if (!error) return read(peer, stream);
      stream->open = false;
      stream->backlog.clear();
      stream->socket.close(error);
      const bool current = streams[peer] == stream;
      lock.unlock();
      changed.notify_all();
      if (current) closed(peer);
    };
    stream->socket.async_read_some(asio::buffer(stream->buffer), handle);
  }

  /// With the mutex held.
  void drain(const StreamPointer& stream) {
    std::error_code error;
    while (!error && stream->sent < stream->backlog.size()) {
      stream->sent += stream->socket.send(asio::buffer(stream->backlog) + stream->sent, 0, error);
    }
    if (error != asio::error::would_block) {
      stream->backlog.clear();
      stream->backlog.shrink_to_fit();
      stream->sent = 0;
      return;
    }
    stream->socket.async_wait(tcp::socket::wait_write, [this, stream](std::error_code) {
      const std::scoped_lock lock(mutex);
      if (stream->open) drain(stream);
    });
  }

  void call(int64_t peer, const tcp::endpoint& endpoint, const std::string& shown, int attempts,
            const std::shared_ptr<std::promise<bool>>& answer) {
    const auto stream = std::make_shared<Stream>(Stream{tcp::socket(context)});
    after(kCallTimeout, [weak = std::weak_ptr(stream)] { drop(weak); });
    const auto answered = [=, this](std::error_code error, size_t) {
      const bool in_time = stream->socket.is_open();
      if (in_time && error && attempts > 1)
        return call(peer, endpoint, shown, attempts - 1, answer);
      if (in_time && stream->buffer[0] == '+') adopt(peer, stream, "");
      answer->set_value(stream->adopted);
    };
    stream->socket.async_connect(endpoint, [=](std::error_code error) {
      if (error) return answer->set_value(false);
      stream->socket.send(asio::buffer(shown), 0, error);
      asio::async_read(stream->socket, asio::buffer(stream->buffer, 1), answered);
    });
  }

  Received received;
  Closed closed;
  std::string secret;
  std::string address;
  asio::io_context context;
  std::list<tcp::acceptor> acceptors;
  /// The latest connections that were accepted.
  std::deque<std::weak_ptr<Stream>> callers;
  /// Guards `streams`, and every call on an adopted socket.
  mutable std::mutex mutex;
  std::condition_variable changed;
  std::map<int64_t, StreamPointer> streams;
  pthread_t thread{};
};

Sockets::Sockets(int64_t caller, Received received, Closed closed)
    : state_(std::make_unique<State>()) {
  state_->received = std::move(received);
  state_->closed = std::move(closed);
  std::random_device random;
  state_->secret = digest(cat(random(), ' ', random(), ' ', random(), ' ', random()));
  Endpoints endpoints;
  for (const asio::ip::address& each :
       caller < 0 ? std::vector<asio::ip::address>() : own_addresses()) {
    try {
      tcp::acceptor& acceptor =
          state_->acceptors.emplace_back(state_->context, tcp::endpoint(each, 0));
      ::fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC);
      state_->accept(acceptor, caller);
      endpoints.emplace_back(each.to_string(), acceptor.local_endpoint().port());
    } catch (const std::system_error& error) {
      log::debug(cat("cannot listen on ", each.to_string(), ": ", error.what()));
    }
  }
  state_->address = one_line({{"host", printable(asio::ip::host_name())},
                              {"secret", state_->secret},
                              {"endpoints", endpoints}});
  // The default stack would take 8 MiB for each group from a job's limit on its address space.
  pthread_attr_t attributes;
  ::pthread_attr_init(&attributes);
  ::pthread_attr_setstacksize(&attributes, kStackBytes);
  const auto read = [](void* argument) -> void* {
    auto& context = *static_cast<asio::io_context*>(argument);
    const auto guard = asio::make_work_guard(context);
    while (!context.stopped()) {
      try {
        context.run();
      } catch (const std::exception& error) {
        log::warn(cat("reading a control link failed: ", error.what()));
      }
    }
    return nullptr;
  };
  const int code = ::pthread_create(&state_->thread, &attributes, read, &state_->context);
  ::pthread_attr_destroy(&attributes);
  if (code != 0) throw std::system_error(code, std::generic_category(), "cannot start a thread");
}

// Closing at once could reset a connection, and lose bytes that the neighbour has not read.
Sockets::~Sockets() {
  std::unique_lock lock(state_->mutex);
  std::error_code ignored;
  for (const auto& [peer, stream] : state_->streams) {
    if (stream->open) stream->socket.shutdown(tcp::socket::shutdown_send, ignored);
  }
  state_->changed.wait_for(lock, kLinger, [this] {
    return std::ranges::none_of(state_->streams,
                                [](const auto& item) { return item.second->open; });
  });
  lock.unlock();
  state_->context.stop();
  ::pthread_join(state_->thread, nullptr);
}

const std::string& Sockets::address() const { return state_->address; }

bool Sockets::call(int64_t peer, const std::string& address) {
  const Json theirs = parse_json(address);
  const bool same_host = theirs.at("host").get<std::string>() == printable(asio::ip::host_name());
  for (const auto& [host, port] : theirs.at("endpoints").get<Endpoints>()) {
    const tcp::endpoint endpoint(asio::ip::make_address(host), port);
    if (endpoint.address().is_loopback() && !same_host) continue;
    const auto answer = std::make_shared<std::promise<bool>>();
    std::future<bool> result = answer->get_future();
    asio::post(state_->context,
               [=, state = state_.get(), secret = theirs.at("secret").get<std::string>()] {
                 state->call(peer, endpoint, secret, kCallAttempts, answer);
               });
    if (result.get()) return true;
  }
  return false;
}

void Sockets::stop_listening() {
  asio::post(state_->context, [state = state_.get()] {
    std::error_code ignored;
    for (tcp::acceptor& acceptor : state->acceptors) acceptor.close(ignored);
    for (const auto& caller : state->callers) drop(caller);
  });
}

void Sockets::write(int64_t peer, std::string_view bytes) {
  const std::scoped_lock lock(state_->mutex);
  const auto found = state_->streams.find(peer);
  if (found == state_->streams.end() || !found->second->open) return;
  const bool idle = found->second->backlog.empty();
  found->second->backlog += bytes;
  if (idle) state_->drain(found->second);
}

bool Sockets::flushed() const {
  const std::scoped_lock lock(state_->mutex);
  return std::ranges::all_of(state_->streams,
                             [](const auto& item) { return item.second->backlog.empty(); });
}

}  // namespace preshape
