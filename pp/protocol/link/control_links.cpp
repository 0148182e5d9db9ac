#include "pp/protocol/link/control_links.h"

#include <cmath>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {

ControlLinks::ControlLinks(std::vector<int64_t> members, int64_t rank, Transmit transmit)
    : members_(std::move(members)),
      rank_(rank),
      transmit_(std::move(transmit)),
      answered_(members_.size()) {}

std::string ControlLinks::name(int64_t rank) const { return cat("rank ", global_rank(rank)); }

std::set<int64_t> ControlLinks::neighbours() const {
  std::set<int64_t> found = {(rank_ + 1) % size(), (rank_ + size() - 1) % size()};
  found.erase(rank_);
  return found;
}

Writer ControlLinks::header(Kind kind) const {
  Writer writer;
  writer.number(static_cast<int64_t>(kind)).number(rank_);
  return writer;
}

void ControlLinks::route(int64_t to, std::string frame) {
  const bool wraps = std::abs(to - rank_) == size() - 1;
  transmit_(wraps ? to : rank_ + (to > rank_ ? 1 : -1), std::move(frame));
}

// Away from the origin and never round the ring, so that each rank gets its frames in order.
void ControlLinks::spread(int64_t origin, const std::string& frame) {
  if (origin <= rank_ && rank_ + 1 < size()) transmit_(rank_ + 1, frame);
  if (origin >= rank_ && rank_ > 0) transmit_(rank_ - 1, frame);
}

void ControlLinks::send(int64_t to, Topic topic, std::string_view message) {
  const std::scoped_lock lock(mutex_);
  if (to == rank_) {
    inboxes_[{to, topic}].emplace_back(message);
    return;
  }
  Writer frame = header(Kind::kMessage);
  frame.number(to).number(static_cast<int64_t>(topic.subject)).number(topic.boundary);
  route(to, std::move(frame.bytes += message));
}

void ControlLinks::broadcast(std::string_view message, Subject subject) {
  const std::scoped_lock lock(mutex_);
  inboxes_[{rank_, {subject}}].emplace_back(message);
  spread(rank_, header(Kind::kBroadcast).number(static_cast<int64_t>(subject)).bytes += message);
}

std::optional<std::string> ControlLinks::take(int64_t from, Topic topic) {
  const std::scoped_lock lock(mutex_);
  std::deque<std::string>& inbox = inboxes_[{from, topic}];
  if (!inbox.empty()) {
    std::string message = std::move(inbox.front());
    inbox.pop_front();
    return message;
  }
  // A broadcast passes through the ranks between, which may still hold one from a rank that left.
  const int64_t carrier = topic == Topic() ? rank_ + (from > rank_ ? 1 : -1) : from;
  if (lost_.contains(carrier)) {
    stop(cat("lost the link to ", name(carrier), ", which is dead or has left the job"));
  }
  if (!failure_.empty()) throw Error(failure_);
  return std::nullopt;
}

void ControlLinks::stop(const std::string& reason) {
  if (!failure_.empty()) return;
  failure_ = reason;
  const std::string frame = header(Kind::kAbort).text(reason).bytes;
  for (const int64_t neighbour : neighbours()) transmit_(neighbour, frame);
}

void ControlLinks::abort(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  stop(cat(name(rank_), " stopped: ", reason));
}

std::string ControlLinks::failure(std::chrono::duration<double> patience) const {
  std::unique_lock lock(mutex_);
  if (patience.count() > 0) arrived_.wait_for(lock, patience, [this] { return !failure_.empty(); });
  return failure_;
}

int64_t ControlLinks::new_schedule() {
  const std::scoped_lock lock(mutex_);
  return ++schedules_;
}

int64_t ControlLinks::steps() const {
  const std::scoped_lock lock(mutex_);
  return steps_;
}

void ControlLinks::end_step() {
  const std::scoped_lock lock(mutex_);
  ++steps_;
  answer();
}

void ControlLinks::pin(const std::string& key, int64_t step, std::string value) {
  std::map<int64_t, std::string>& values = board_[key];
  values[step] = std::move(value);
  while (values.size() > 1 && std::next(values.begin())->first <= steps_) {
    values.erase(values.begin());
  }
  ++notices_;
}

void ControlLinks::send_notice(const std::string& key) {
  const auto& [step, value] = *board_.at(key).rbegin();
  spread(rank_, header(Kind::kNotice).text(key).number(step).text(value).bytes);
}

void ControlLinks::post(const std::string& key, const std::string& value, bool urgent) {
  const std::scoped_lock lock(mutex_);
  const auto found = board_.find(key);
  if (found != board_.end() && found->second.rbegin()->second == value) return;
  pin(key, steps_ + 1, value);
  if (!urgent) return void(unsent_.insert(key));
  unsent_.erase(key);
  send_notice(key);
}

void ControlLinks::retire(std::string prefix) {
  constexpr size_t kKept = 8;
  const std::scoped_lock lock(mutex_);
  retired_.push_back(std::move(prefix));
  if (retired_.size() <= kKept) return;
  const auto is_old = [&](const std::string& key) { return key.starts_with(retired_.front()); };
  std::erase_if(board_, [&](const auto& item) { return is_old(item.first); });
  std::erase_if(unsent_, is_old);
  retired_.pop_front();
}

std::map<std::string, std::string> ControlLinks::board() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::string> current;
  for (const auto& [key, values] : board_) {
    const auto later = values.upper_bound(steps_);
    if (later != values.begin()) current[key] = std::prev(later)->second;
  }
  return current;
}

int64_t ControlLinks::notices() const {
  const std::scoped_lock lock(mutex_);
  return notices_;
}

void ControlLinks::answer() {
  if (std::erase_if(questions_, [this](int64_t step) { return step <= steps_; }) == 0) return;
  if (std::exchange(answered_[rank_], steps_) == steps_) return;
  for (const std::string& key : std::exchange(unsent_, {})) send_notice(key);
  spread(rank_, header(Kind::kAnswer).number(steps_).bytes);
}

bool ControlLinks::caught_up() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(asked_, steps_) != steps_) {
    spread(rank_, header(Kind::kQuestion).number(steps_).bytes);
  }
  for (int64_t other = 0; other < size() && failure_.empty(); ++other) {
    const bool cut_off = lost_.contains(other) || lost_.contains(rank_ + (other > rank_ ? 1 : -1));
    if (other != rank_ && answered_[other] < steps_ && !cut_off) return false;
  }
  return true;
}

int64_t ControlLinks::arrivals() const {
  const std::scoped_lock lock(mutex_);
  return arrivals_;
}

bool ControlLinks::await(int64_t seen, std::chrono::duration<double> patience) const {
  std::unique_lock lock(mutex_);
  return arrived_.wait_for(lock, patience, [&] { return arrivals_ != seen; });
}

void ControlLinks::absorb(Kind kind, int64_t origin, Reader& reader) {
  if (kind == Kind::kBroadcast) {
    const auto subject = static_cast<Subject>(reader.number());
    inboxes_[{origin, {subject}}].emplace_back(reader.rest());
  } else if (kind == Kind::kNotice) {
    const std::string key = reader.text();
    const int64_t step = reader.number();
    pin(key, step, reader.text());
  } else if (kind == Kind::kQuestion) {
    questions_.insert(reader.number());
    answer();
  } else {
    answered_[origin] = reader.number();
  }
}

void ControlLinks::deliver(int64_t neighbour, std::string_view frame) {
  {
    const std::scoped_lock lock(mutex_);
    try {
      Reader reader(frame);
      const auto kind = static_cast<Kind>(reader.number());
      const int64_t origin = reader.number();
      if (origin < 0 || origin >= size()) throw Error("it is from no rank of the group");
      if (kind == Kind::kAbort) {
        stop(reader.text());
      } else if (kind != Kind::kMessage) {
        spread(origin, std::string(frame));
        absorb(kind, origin, reader);
      } else if (const int64_t to = reader.number(); to != rank_) {
        route(to, std::string(frame));
      } else {
        const Topic topic{static_cast<Subject>(reader.number()), reader.number()};
        inboxes_[{origin, topic}].emplace_back(reader.rest());
      }
    } catch (const Error& error) {
      stop(cat("cannot read a message from ", name(neighbour), ": ", error.what()));
    }
    ++arrivals_;
  }
  arrived_.notify_all();
}

void ControlLinks::lose(int64_t neighbour) {
  {
    const std::scoped_lock lock(mutex_);
    lost_.insert(neighbour);
    ++arrivals_;
  }
  arrived_.notify_all();
}

std::optional<int64_t> Round::missing() {
  while (std::ssize(messages_) < links_->size()) {
    std::optional<std::string> message = links_->take(std::ssize(messages_), Topic());
    if (!message) return std::ssize(messages_);
    messages_.push_back(std::move(*message));
  }
  return std::nullopt;
}

std::string silence(const ControlLinks& links, int64_t rank, std::string_view what,
                    double seconds) {
  return cat("no ", what, " came within ", std::llround(seconds), " s from ", links.name(rank),
             ", which is dead or stalled, or runs without preshape");
}

std::string receive(ControlLinks& links, int64_t from, Topic topic, std::string_view what,
                    double timeout_seconds) {
  while (true) {
    const int64_t seen = links.arrivals();
    if (std::optional<std::string> message = links.take(from, topic)) return std::move(*message);
    if (!links.await(seen, std::chrono::duration<double>(timeout_seconds))) {
      throw Error(silence(links, from, what, timeout_seconds));
    }
  }
}

std::vector<std::string> exchange(ControlLinks& links, std::string_view message,
                                  std::string_view what, double timeout_seconds) {
  links.broadcast(message);
  std::vector<std::string> messages(links.size());
  for (int64_t rank = 0; rank < links.size(); ++rank) {
    messages[rank] = receive(links, rank, Topic(), what, timeout_seconds);
  }
  return messages;
}

}  // namespace preshape
