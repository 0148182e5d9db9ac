#include "pp/control/control_network.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Twice this must be below the 8 MiB that a TCPStore takes.
constexpr size_t kChunkBytes = size_t{1} << 20U;
/// A Store is frozen if one call takes this much longer than the time-out.
constexpr Seconds kStoreGrace(2);

/// Two letters for each byte, since Python takes the Store's values as text.
std::string spell(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    text += {static_cast<char>('a' + byte / 16), static_cast<char>('a' + byte % 16)};
  }
  return text;
}

std::string unspell(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i + 1 < text.size(); i += 2) {
    bytes += static_cast<char>((text[i] - 'a') * 16 + (text[i + 1] - 'a'));
  }
  return bytes;
}

}  // namespace

ControlNetwork::ControlNetwork(std::vector<int64_t> members, int64_t rank, double timeout_seconds)
    : links_(members, rank,
             [this](int64_t peer, const std::string& frame) { transmit(peer, frame); }),
      rounds_(std::move(members), rank, timeout_seconds),
      timeout_seconds_(timeout_seconds),
      sockets_(
          caller(), [this](int64_t peer, std::string_view bytes) { receive(peer, bytes); },
          [this](int64_t peer) {
            std::unique_lock lock(mutex_);
            // The neighbour may be up, and gone again, before this rank has heard how they connect.
            changed_.wait(lock, [this] {
              return phase_ != Phase::kReachability || closed_ || !failure_.empty();
            });
            if (phase_ != Phase::kUp || detours_.contains(peer)) return;
            lock.unlock();
            links_.lose(peer);
          }) {
  for (const int64_t peer : links_.neighbours()) partial_[peer];
}

int64_t ControlNetwork::callee(int64_t rank) const {
  return links_.size() > 2 || rank + 1 < links_.size() ? (rank + 1) % links_.size() : -1;
}

int64_t ControlNetwork::caller() const {
  const int64_t before = (links_.rank() + links_.size() - 1) % links_.size();
  return callee(before) == links_.rank() ? before : -1;
}

void ControlNetwork::transmit(int64_t peer, const std::string& frame) {
  const std::string bytes = std::move(Writer().text(frame).bytes);
  const std::scoped_lock lock(mutex_);
  if (const auto detour = detours_.find(peer); detour != detours_.end()) {
    detour->second.unsent += bytes;
    changed_.notify_all();
  } else {
    sockets_.write(peer, bytes);
  }
}

void ControlNetwork::receive(int64_t peer, std::string_view bytes) {
  {
    // A frame may have to be passed on, which needs to know how.
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return phase_ == Phase::kUp || closed_ || !failure_.empty(); });
  }
  std::string& partial = partial_.at(peer);
  std::string_view rest = partial += bytes;
  while (rest.size() >= sizeof(int64_t)) {
    const auto size = static_cast<size_t>(Reader(rest).number());
    if (rest.size() - sizeof(int64_t) < size) break;
    links_.deliver(peer, rest.substr(sizeof(int64_t), size));
    rest.remove_prefix(sizeof(int64_t) + size);
  }
  if (rest.size() < partial.size()) partial = std::string(rest);
}

std::optional<StoreCall> ControlNetwork::set_up(const StoreReply& reply) {
  const auto enter = [this](Phase phase) {
    const std::scoped_lock lock(mutex_);
    phase_ = phase;
  };
  if (phase_ == Phase::kNew) {
    enter(Phase::kAddresses);
    rounds_.begin(sockets_.address(), "agreement");
  }
  if (auto call = rounds_.next(reply)) return call;
  const int64_t called = callee(links_.rank());
  if (phase_ == Phase::kAddresses) {
    {
      const std::scoped_lock lock(mutex_);
      last_reply_ = Clock::now() + std::chrono::minutes(1);
    }
    const bool reached = called < 0 || sockets_.call(called, rounds_.messages()[called]);
    enter(Phase::kReachability);
    rounds_.begin(reached ? "direct" : "detour", "agreement");
    return set_up(std::nullopt);
  }
  sockets_.stop_listening();
  const std::vector<std::string>& answers = rounds_.messages();
  if (std::ranges::find(answers, "detour") - answers.begin() == links_.rank()) {
    log::warn(cat(links_.name(links_.rank()), " cannot reach ", links_.name(called),
                  " directly, so control messages between such neighbours go through the Store, "
                  "which is slower; set GLOO_SOCKET_IFNAME to an interface that the hosts share"));
  }
  const std::scoped_lock lock(mutex_);
  if (answers[links_.rank()] == "detour") detours_[called];
  if (caller() >= 0 && answers[caller()] == "detour") detours_[caller()];
  phase_ = Phase::kUp;
  changed_.notify_all();
  return std::nullopt;
}

std::optional<StoreCall> ControlNetwork::carry(const StoreReply& reply) {
  const auto key = [this](int64_t from, int64_t to, int64_t number) {
    return cat(rounds_.private_prefix(), from, '>', to, '/', number);
  };
  if (const auto peer = std::exchange(peeking_, std::nullopt); peer && reply) {
    idle_turns_ = 0;
    receive(*peer, unspell(*reply));
    return StoreCall{StoreCall::Op::kDelete, key(*peer, links_.rank(), detours_.at(*peer).read++)};
  }
  std::unique_lock lock(mutex_);
  writing_ = false;
  changed_.notify_all();
  if (detours_.empty()) return std::nullopt;
  const auto has_unsent = [](const auto& item) { return !item.second.unsent.empty(); };
  const std::chrono::microseconds pause(std::min<int64_t>(50 * idle_turns_++, 10'000));
  changed_.wait_for(lock, pause,
                    [&] { return closed_ || std::ranges::any_of(detours_, has_unsent); });
  last_reply_ = Clock::now();
  if (const auto found = std::ranges::find_if(detours_, has_unsent); found != detours_.end()) {
    auto& [peer, detour] = *found;
    const std::string chunk = spell(std::string_view(detour.unsent).substr(0, kChunkBytes));
    detour.unsent.erase(0, kChunkBytes);
    idle_turns_ = 0;
    writing_ = true;
    return StoreCall{StoreCall::Op::kSet, key(links_.rank(), peer, detour.sent++), chunk};
  }
  if (closed_) return std::nullopt;
  const auto next = detours_.upper_bound(turn_);
  peeking_ = turn_ = (next == detours_.end() ? detours_.begin() : next)->first;
  return StoreCall{StoreCall::Op::kPeek, key(turn_, links_.rank(), detours_.at(turn_).read)};
}

std::optional<StoreCall> ControlNetwork::next_call(const StoreReply& reply) {
  try {
    if (phase_ == Phase::kUp) return carry(reply);
    std::optional<StoreCall> call = set_up(reply);
    if (!call) return carry(std::nullopt);
    const std::scoped_lock lock(mutex_);
    last_reply_ = Clock::now();
    return closed_ ? std::nullopt : call;
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    failure_ = error.what();
    changed_.notify_all();
    return std::nullopt;
  }
}

void ControlNetwork::lose_store(const std::string& cause) {
  std::unique_lock lock(mutex_);
  failure_ = cat("the job's Store stopped answering (", cause,
                 "); its host is rank 0, unless the launcher holds it");
  changed_.notify_all();
  std::vector<int64_t> peers;
  peers.reserve(detours_.size());
  for (const auto& [peer, detour] : detours_) peers.push_back(peer);
  lock.unlock();
  for (const int64_t peer : peers) links_.lose(peer);
}

bool ControlNetwork::await_links(Seconds patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [this] { return phase_ == Phase::kUp || !failure_.empty(); });
  if (phase_ == Phase::kUp) return true;
  if (failure_.empty() && Clock::now() - last_reply_ > Seconds(timeout_seconds_) + kStoreGrace) {
    failure_ = cat("the job's Store did not answer within ", std::llround(timeout_seconds_),
                   " s; its host, rank 0 unless the launcher holds it, is frozen");
    changed_.notify_all();
  }
  if (!failure_.empty()) throw Error(failure_);
  return false;
}

void ControlNetwork::flush() {
  const auto deadline = Clock::now() + Seconds(timeout_seconds_);
  const auto empty = [](const auto& item) { return item.second.unsent.empty(); };
  std::unique_lock lock(mutex_);
  while (failure_.empty() && Clock::now() < deadline &&
         (writing_ || !std::ranges::all_of(detours_, empty) || !sockets_.flushed())) {
    changed_.wait_for(lock, std::chrono::milliseconds(1));
  }
}

void ControlNetwork::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace preshape
