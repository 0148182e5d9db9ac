#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace preshape {

/// Streams of bytes to this rank's neighbours, over TCP, read by one thread of its own.
///
/// A Gloo group cannot serve here: its sends wait for a posted receive, and it cannot be polled.
class Sockets {
 public:
  /// Both are called on the reading thread.
  using Received = std::function<void(int64_t peer, std::string_view bytes)>;
  using Closed = std::function<void(int64_t peer)>;

  /// Listens for `caller`, if that is not negative, on the interfaces that GLOO_SOCKET_IFNAME
  /// names, else on all. A caller that does not soon show the secret is dropped.
  Sockets(int64_t caller, Received received, Closed closed);
  /// Gives the neighbours a moment to read what was written.
  ~Sockets();

  /// How to reach this rank, with the secret that a caller must show. It is one line of JSON.
  const std::string& address() const;
  /// Tries the peer's addresses in turn, and returns whether one answered.
  bool call(int64_t peer, const std::string& address);
  void stop_listening();

  /// Never blocks. Bytes for a peer that has gone are dropped.
  void write(int64_t peer, std::string_view bytes);
  /// Whether the operating system has taken all that was written.
  bool flushed() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace preshape
