#include "pp/control/sockets.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "shape_infer/support/json.h"

namespace preshape {
namespace {

using namespace std::chrono_literals;

/// One rank's sockets on loopback, with all that they have heard.
class Side {
 public:
  explicit Side(int64_t caller) {
    ::setenv("GLOO_SOCKET_IFNAME", "lo", 1);
    sockets.emplace(
        caller, [this](int64_t, std::string_view bytes) { change([&] { heard_ += bytes; }); },
        [this](int64_t) { change([&] { closed_ = true; }); });
  }
  ~Side() { sockets.reset(); }

  /// Waits for that many bytes, or for the end of the link.
  std::string heard(size_t bytes = std::string::npos) {
    std::unique_lock lock(mutex_);
    EXPECT_TRUE(changed_.wait_for(lock, 30s, [&] { return closed_ || heard_.size() >= bytes; }));
    return heard_;
  }

  uint16_t port() const {
    return parse_json(sockets->address()).at("endpoints").at(0).at(1).get<uint16_t>();
  }

  std::optional<Sockets> sockets;

 private:
  void change(const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    work();
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string heard_;
  bool closed_ = false;
};

/// A client that is no rank of the job.
struct Stranger {
  Stranger() = default;
  explicit Stranger(const Side& side) { connect(side); }
  Stranger(const Stranger&) = delete;
  ~Stranger() { ::close(descriptor); }

  void connect(const Side& side) const {
    const sockaddr_in address{AF_INET, htons(side.port()), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(::connect(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof address),
              0);
  }

  bool is_dropped_within(std::chrono::milliseconds patience) const {
    pollfd request{descriptor, POLLIN, 0};
    char byte = 0;
    return ::poll(&request, 1, static_cast<int>(patience.count())) == 1 &&
           ::read(descriptor, &byte, 1) <= 0;
  }

  int descriptor = ::socket(AF_INET, SOCK_STREAM, 0);
};

int option(int descriptor, int level, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  ::getsockopt(descriptor, level, name, &value, &size);
  return value;
}

std::vector<int> descriptors() {
  std::vector<int> found;
  for (const auto& item : std::filesystem::directory_iterator("/proc/self/fd")) {
    found.push_back(std::stoi(item.path().filename()));
  }
  return found;
}

class TwoSides : public testing::Test {
 protected:
  bool call() { return first.sockets->call(1, second.sockets->address()); }

  Side first{-1};
  Side second{0};
};

TEST_F(TwoSides, CarryMoreThanASocketHoldsInBothDirectionsAtOnce) {
  ASSERT_TRUE(call());
  std::string all;
  for (char letter = 'a'; letter <= 'z'; ++letter) all.append(400'000, letter);
  const auto write = [&](Side& side, int64_t peer) {
    for (size_t at = 0; at < all.size(); at += 70'001)
      side.sockets->write(peer, all.substr(at, 70'001));
  };
  const std::jthread other([&] { write(second, 0); });
  write(first, 1);
  EXPECT_TRUE(first.heard(all.size()) == all);
  EXPECT_TRUE(second.heard(all.size()) == all);
  EXPECT_TRUE(first.sockets->flushed());
}

TEST_F(TwoSides, TheLastBytesArriveBeforeTheEndOfTheLink) {
  ASSERT_TRUE(call());
  first.sockets->write(1, "last");
  first.sockets.reset();
  EXPECT_EQ(second.heard(), "last");
  second.sockets->write(0, "too late");
  EXPECT_TRUE(second.sockets->flushed());
}

TEST_F(TwoSides, BothEndsKeepAnIdleLinkAlive) {
  ASSERT_TRUE(call());
  const auto probes_in_time = [](int descriptor) {
    return option(descriptor, SOL_SOCKET, SO_KEEPALIVE) != 0 &&
           option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE) < 240;
  };
  // This orders the look at the descriptors after the threads that made them.
  second.sockets->write(0, "x");
  first.heard(1);
  EXPECT_EQ(std::ranges::count_if(descriptors(), probes_in_time), 2);
}

TEST_F(TwoSides, ACallerWithTheWrongSecretIsRefused) {
  Json address = parse_json(second.sockets->address());
  address["secret"] = std::string(32, 'x');
  EXPECT_FALSE(first.sockets->call(1, one_line(address)));
  EXPECT_TRUE(call());
}

TEST_F(TwoSides, ASilentCallerIsDroppedAndTheLinkIsNot) {
  ASSERT_TRUE(call());
  EXPECT_TRUE(Stranger(second).is_dropped_within(30s));
  first.sockets->write(1, "still here");
  EXPECT_EQ(second.heard(10), "still here");
}

TEST_F(TwoSides, SilentCallersHoldFewDescriptorsAndLetTheNeighbourIn) {
  const size_t before = descriptors().size();
  std::list<Stranger> crowd;
  while (crowd.size() < 100) crowd.emplace_back(second);
  ASSERT_TRUE(call());
  EXPECT_LT(descriptors().size(), before + crowd.size() + 16);
  second.sockets->stop_listening();
  for (const Stranger& each : crowd) EXPECT_TRUE(each.is_dropped_within(30s));
}

TEST_F(TwoSides, ListeningGoesOnAfterDescriptorsRanOut) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan needs a free descriptor to check a virtual call";
#endif
  const Stranger stranger;
  rlimit usual{};
  ::getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit none{0, usual.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &none);
  stranger.connect(second);
  std::this_thread::sleep_for(100ms);
  ::setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_TRUE(call());
}

}  // namespace
}  // namespace preshape
