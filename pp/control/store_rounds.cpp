#include "pp/control/store_rounds.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <random>
#include <thread>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using Op = StoreCall::Op;

std::string nonce() {
  std::random_device random;
  return cat(random(), '-', random());
}

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos;) {
    lines.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  return lines;
}

/// Splits a round's log, whose lines are "<rank> <message>".
std::vector<StoreReply> by_rank(std::string_view log, size_t size) {
  std::vector<StoreReply> messages(size);
  for (const std::string_view line : lines_of(log)) {
    size_t rank = size;
    const size_t space = line.find(' ');
    std::from_chars(line.data(), line.data() + line.size(), rank);
    if (rank < size && space != std::string_view::npos) messages[rank] = line.substr(space + 1);
  }
  return messages;
}

}  // namespace

StoreRounds::StoreRounds(std::vector<int64_t> members, int64_t rank, double timeout_seconds)
    : members_(std::move(members)),
      rank_(rank),
      timeout_seconds_(timeout_seconds),
      // Sibling groups can share a Store prefix.
      prefix_(cat("preshape/2/", digest(join(members_)).substr(0, 12), '/')) {}

void StoreRounds::queue(Op op, std::string key, std::string value, Handler handler) {
  calls_.emplace_back(StoreCall{op, std::move(key), std::move(value)}, std::move(handler));
}

std::string StoreRounds::key(std::string_view name, int64_t round) const {
  return cat(prefix_, epoch_, '/', round, '/', name);
}

// Returns false after the time-out. Polling makes a wait about 1% longer.
bool StoreRounds::pause() {
  using std::chrono::microseconds;
  const auto waited = std::chrono::steady_clock::now() - began_;
  if (waited > std::chrono::duration<double>(timeout_seconds_)) return false;
  std::this_thread::sleep_for(
      std::clamp<decltype(waited / 100)>(waited / 100, microseconds(200), microseconds(50'000)));
  return true;
}

// The handler gets the value, or nothing if the key is still absent after the time-out.
void StoreRounds::poll(const std::string& key, Handler handler) {
  queue(Op::kPeek, key, "", [this, key, handler = std::move(handler)](const StoreReply& value) {
    value || !pause() ? handler(value) : poll(key, handler);
  });
}

void StoreRounds::begin(const std::string& message, std::string phase) {
  if (members_.size() == 1) {
    messages_ = {message};
    return;
  }
  phase_ = std::move(phase);
  began_ = std::chrono::steady_clock::now();
  const std::string line = cat(rank_, ' ', message, '\n');
  if (!epoch_.empty()) {
    post(line, [this](const StoreReply&) { await(); });
  } else if (rank_ == 0) {
    epoch_ = nonce();
    post(line, [this](const StoreReply&) { host(); });
  } else {
    enter(line);
  }
}

// The answer comes under a key made of this rank's own nonce, so it cannot be a stale one.
void StoreRounds::enter(const std::string& line) {
  const std::string ticket = nonce();
  const std::string welcome = cat(prefix_, "welcome/", ticket);
  queue(Op::kAppend, prefix_ + "hello", ticket + '\n');
  poll(welcome, [this, line, welcome](const StoreReply& epoch) {
    if (!epoch) throw Error(absence({members_[0]}));
    epoch_ = *epoch;
    began_ = std::chrono::steady_clock::now();
    post(line, [this](const StoreReply&) { await(); });
    queue(Op::kDelete, welcome);
  });
}

// The first rank cannot tell new tickets from stale ones, so it answers all until round 0 ends.
void StoreRounds::host() {
  queue(Op::kPeek, prefix_ + "hello", "", [this](const StoreReply& tickets) {
    const std::string text = tickets.value_or("");
    for (const std::string_view ticket : lines_of(text)) {
      const auto [welcome, added] = welcomed_.insert(cat(prefix_, "welcome/", ticket));
      if (added) queue(Op::kSet, *welcome, epoch_);
    }
    queue(Op::kPeek, key("done", 0), "", [this](const StoreReply& log) {
      if (log) {
        queue(Op::kDelete, prefix_ + "hello");
        if (welcomed_.size() >= members_.size()) {
          for (const std::string& welcome : welcomed_) queue(Op::kDelete, welcome);
        }
        welcomed_.clear();
        finish(*log);
      } else {
        pause() ? host() : time_out();
      }
    });
  });
}

// The last rank to arrive publishes the log. By then all have read the previous round's.
void StoreRounds::post(const std::string& line, Handler otherwise) {
  queue(Op::kAppend, key("log", round_), line);
  queue(Op::kIncrement, key("count", round_), "",
        [this, otherwise = std::move(otherwise)](const StoreReply& count) {
          if (count != cat(members_.size())) return otherwise(count);
          queue(Op::kPeek, key("log", round_), "", [this](const StoreReply& log) {
            queue(Op::kSet, key("done", round_), log.value_or(""));
            queue(Op::kDelete, key("log", round_));
            queue(Op::kDelete, key("count", round_));
            if (round_ > 0) queue(Op::kDelete, key("done", round_ - 1));
            finish(log.value_or(""));
          });
        });
}

void StoreRounds::await() {
  poll(key("done", round_), [this](const StoreReply& log) { log ? finish(*log) : time_out(); });
}

void StoreRounds::finish(const std::string& log) {
  messages_.clear();
  for (StoreReply& message : by_rank(log, members_.size())) {
    if (!message) throw Error(cat("the Store holds a damaged message for the ", phase_));
    messages_.push_back(std::move(*message));
  }
  ++round_;
}

void StoreRounds::time_out() {
  queue(Op::kPeek, key("log", round_), "", [this](const StoreReply& log) {
    const auto messages = by_rank(log.value_or(""), members_.size());
    std::vector<int64_t> absent;
    for (size_t i = 0; i < messages.size(); ++i) {
      if (!messages[i]) absent.push_back(members_[i]);
    }
    if (log && !absent.empty()) throw Error(absence(absent));
    // The last rank has only just arrived.
    began_ = std::chrono::steady_clock::now();
    poll(key("done", round_), [this](const StoreReply& done) {
      if (!done)
        throw Error(cat("the last rank to reach the ", phase_, " stopped before it could end it"));
      finish(*done);
    });
  });
}

std::string StoreRounds::absence(const std::vector<int64_t>& ranks) const {
  return cat(ranks.size() == 1 ? "rank " : "ranks ", join(ranks), " did not reach the ", phase_,
             " within ", std::llround(timeout_seconds_),
             " s: dead, stalled, or running without preshape");
}

std::optional<StoreCall> StoreRounds::next(const StoreReply& reply) {
  if (const Handler handler = std::exchange(handler_, nullptr)) handler(reply);
  if (calls_.empty()) return std::nullopt;
  StoreCall call = std::move(calls_.front().first);
  handler_ = std::move(calls_.front().second);
  calls_.pop_front();
  return call;
}

}  // namespace preshape
