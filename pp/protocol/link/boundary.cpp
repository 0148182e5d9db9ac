#include "pp/protocol/link/boundary.h"

#include <algorithm>

#include "pp/protocol/json.h"

namespace preshape {
namespace {

/// In a note, this takes the place of the microbatch's number if a late forecast follows. They
/// share a topic, so that both ends agree on whether the forecast came before the note.
constexpr int64_t kLateForecast = -1;

size_t side(Direction direction) { return static_cast<size_t>(direction); }

bool is_sharded(const BoundTensor& tensor) { return tensor.sharding.has_value(); }

Signature with_gradients(const Signature& activations) {
  Signature found;
  std::ranges::copy_if(activations, std::back_inserter(found), &BoundTensor::gradient);
  return found;
}

/// Whether each rank's shard has one shape in both. A partial sum has the shape of a replica.
bool same_shards(const BoundTensor& left, const BoundTensor& right) {
  if (left.shape != right.shape || left.dtype != right.dtype) return false;
  if (!left.sharding || !right.sharding) return left.sharding == right.sharding;
  const auto shard = [](const std::string& name) {
    return name.starts_with("partial") ? "replicate" : name;
  };
  return left.sharding->mesh_shape == right.sharding->mesh_shape &&
         std::ranges::equal(left.sharding->placements, right.sharding->placements, {}, shard,
                            shard);
}

Route route_of(const Signature& posted, size_t position, const BoundTensor& tensor) {
  if (position >= posted.size()) return Route::kOutOfBand;
  if (same_shards(posted[position], tensor)) return Route::kAsIs;
  const bool plain = !is_sharded(tensor) && !is_sharded(posted[position]);
  const bool fits = plain && byte_count(tensor) <= byte_count(posted[position]);
  return fits ? Route::kPadded : Route::kOutOfBand;
}

}  // namespace

PRESHAPE_JSON_FIELDS(GradientPlacements, activations, gradients)

// A microbatch that repeats the one before it is written as null.
void to_json(Json& json, const Forecast& forecast) {
  Json microbatches = Json::array();
  const Prediction* last = nullptr;
  for (const Prediction& each : forecast.microbatches) {
    microbatches.push_back(last && *last == each ? Json() : Json(each));
    last = &each;
  }
  json = Json::array({std::move(microbatches), forecast.plan_inputs, forecast.guess,
                      forecast.unchecked, forecast.allows_headers, forecast.compiles,
                      forecast.varying, forecast.first_inputs, forecast.placements});
}

void from_json(const Json& json, Forecast& forecast) {
  forecast = {{},
              json.at(1).get<std::vector<Shapes>>(),
              json.at(2).get<bool>(),
              json.at(3).get<bool>(),
              json.at(4).get<bool>(),
              json.at(5).get<bool>(),
              json.at(6).get<std::vector<Sizes>>(),
              json.at(7).get<Shapes>(),
              json.at(8).get<GradientPlacements>()};
  std::vector<Prediction>& all = forecast.microbatches;
  for (const Json& each : json.at(0)) {
    all.push_back(each.is_null() ? all.at(all.size() - 1) : each.get<Prediction>());
  }
}

void Boundary::reset() {
  forecast_.reset();
  guess_.reset();
  for (std::vector<Slot>& slots : slots_) slots.clear();
  awaited_ = {};
  first_was_right_.reset();
  touched_ = false;
  record_ = {.boundary = index_};
}

void Boundary::open(Forecast forecast) {
  for (std::vector<Slot>& slots : slots_) slots.resize(forecast.microbatches.size());
  forecast_ = std::move(forecast);
  record_state();
}

void Boundary::record_state() {
  record_.state = BoundaryState::kPromised;
  for (const Prediction& each : forecast_->microbatches) {
    record_.state = std::max(record_.state, each.state);
  }
}

void Boundary::expect_late(int64_t microbatch, Prediction prediction) {
  slot(Direction::kForward, microbatch).expected = prediction;
  forecast_->microbatches[microbatch] = std::move(prediction);
  record_state();
}

void Boundary::announce_late(int64_t microbatch, Prediction prediction) {
  const Slot& found = slot(Direction::kForward, microbatch);
  if (found.crossing || found.expected->state != BoundaryState::kUnknown) return;
  Writer message;
  message.number(links_->steps()).number(kLateForecast).number(microbatch);
  links_->send(peer_, topic(Direction::kForward, false), message.bytes += one_line(prediction));
  expect_late(microbatch, std::move(prediction));
}

const Payload* Boundary::listen_late(int64_t microbatch) {
  const Slot& found = slot(Direction::kForward, microbatch);
  while (!found.crossing && found.expected->state == BoundaryState::kUnknown) {
    if (!read_note(Direction::kForward)) return nullptr;
  }
  return found.crossing ? &found.crossing->actual : &found.expected->payload;
}

void Boundary::announce(const std::string& step, Forecast forecast) {
  forecast.placements = seen_;
  for (Prediction& each : forecast.microbatches) {
    // A shard does not grow with its tensor, so nothing bounds it.
    if (!each.exact() && std::ranges::any_of(each.payload.tensors, is_sharded)) each = {};
  }
  if (forecast != last_.first) last_ = {forecast, one_line(forecast)};
  Writer writer;
  writer.number(links_->steps()).text("").text(step).bytes += last_.second;
  links_->send(peer_, {Subject::kForecast, index_}, writer.bytes);
  if (!forecast.guess) open(std::move(forecast));
}

void Boundary::refuse(const std::string& reason) {
  Writer writer;
  links_->send(peer_, {Subject::kForecast, index_},
               writer.number(links_->steps()).text(reason).bytes);
}

bool Boundary::listen(const std::string& step) {
  if (forecast_) return true;
  const std::optional<std::string> message = links_->take(peer_, {Subject::kForecast, index_});
  if (!message) return false;
  Reader reader(*message);
  if (reader.number() < links_->steps()) return listen(step);
  if (const std::string reason = reader.text(); !reason.empty()) throw Refusal(reason);
  if (const std::string theirs = reader.text(); theirs != step) {
    throw Error(cat(links_->name(peer_), " runs ", printable(theirs), ", but ",
                    links_->name(links_->rank()), " runs ", step));
  }
  if (reader.rest() != last_.second)
    last_ = {parse_json(reader.rest()).get<Forecast>(), std::string(reader.rest())};
  if (last_.first.guess) {
    guess_ = last_.first;
    return listen(step);
  }
  open(last_.first);
  return true;
}

bool Boundary::is_unknown(Direction direction, const Prediction& expected) const {
  return expected.state == BoundaryState::kUnknown ||
         (direction == Direction::kForward && expected.state != BoundaryState::kPromised &&
          forecast_->unchecked && first_was_right_ != true);
}

Boundary::Slot& Boundary::slot(Direction direction, int64_t microbatch) {
  if (microbatch < 0 || microbatch >= std::ssize(slots_[0])) {
    throw Error(cat("the step has no microbatch ", microbatch));
  }
  Slot& found = slots_[side(direction)][microbatch];
  if (!found.expected) {
    found.expected = direction == Direction::kForward ? forecast_->microbatches[microbatch]
                                                      : expect_gradients(microbatch);
  }
  return found;
}

// A plain tensor's gradient has its type, so no note is needed.
Prediction Boundary::expect_gradients(int64_t microbatch) {
  const Payload* sent = activations(microbatch);
  if (sent == nullptr) {
    throw Error(cat("the schedule asks for the gradients of microbatch ", microbatch,
                    " at boundary ", index_, " before its forward"));
  }
  Prediction expected{BoundaryState::kPromised, {with_gradients(sent->tensors)}};
  Signature& tensors = expected.payload.tensors;
  if (std::ranges::none_of(tensors, is_sharded)) return expected;
  const auto sharding = &BoundTensor::sharding;
  // A guess, and no header: the forward's send may be in one batch with this receive.
  if (!std::ranges::equal(tensors, forecast_->placements.activations, {}, sharding, sharding)) {
    return {BoundaryState::kLearnt, expected.payload};
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i].sharding = forecast_->placements.gradients.at(i).sharding;
  }
  if (forecast_->microbatches[microbatch].state != BoundaryState::kPromised) {
    expected.state = BoundaryState::kLearnt;
  }
  return expected;
}

const Crossing& Boundary::settle(Direction direction, int64_t microbatch, Payload actual) {
  Slot& found = slot(direction, microbatch);
  const Prediction& expected = *found.expected;
  const bool unknown = is_unknown(direction, expected);
  const bool header = unknown && forecast_->allows_headers;
  Signature posted = header ? actual.tensors : expected.payload.tensors;
  Crossing& crossing = found.crossing.emplace(Crossing{std::move(posted), std::move(actual)});
  for (const BoundTensor& tensor : crossing.actual.tensors) {
    crossing.routes.push_back(route_of(crossing.posted, crossing.routes.size(), tensor));
  }
  const bool right = expected.exact()
                         ? same_types(expected.payload, crossing.actual)
                         : unknown || std::ranges::count(crossing.routes, Route::kOutOfBand) == 0;
  if (!first_was_right_) first_was_right_ = right && expected.exact();
  record_.headers += header ? 1 : 0;
  record_.corrections += right ? 0 : 1;
  record_.notes += expected.state == BoundaryState::kPromised ? 0 : 1;
  if (direction == Direction::kBackward && std::ranges::any_of(crossing.posted, is_sharded)) {
    seen_ = {with_gradients(activations(microbatch)->tensors), crossing.actual.tensors};
  }
  return crossing;
}

Topic Boundary::topic(Direction direction, bool out_of_band) const {
  if (direction == Direction::kForward)
    return {out_of_band ? Subject::kOutOfBand : Subject::kNote, index_};
  return {out_of_band ? Subject::kGradientOutOfBand : Subject::kGradientNote, index_};
}

const Crossing& Boundary::send(Direction direction, int64_t microbatch, Payload actual) {
  touched_ = true;
  const Prediction& expected = *slot(direction, microbatch).expected;
  if (expected.state == BoundaryState::kPromised) {
    settle(direction, microbatch, expected.payload);
    Crossing& crossing = *slot(direction, microbatch).crossing;
    for (size_t i = 0; i < crossing.routes.size(); ++i) {
      if (actual.tensors.at(i).sharding == crossing.posted[i].sharding) continue;
      crossing.routes[i] = Route::kRedistributed;
    }
    return crossing;
  }
  // A note with no payload confirms the forecast.
  Writer note;
  note.number(links_->steps()).number(microbatch);
  if (!expected.known() || !same_types(expected.payload, actual)) note.bytes += one_line(actual);
  if (note.bytes.size() > kMaxNoteBytes) {
    throw Error(cat("the outputs of stage ", index_, " take ", note.bytes.size(),
                    " bytes to describe, and the limit is ", kMaxNoteBytes,
                    "; return long lists and strings as tensors"));
  }
  links_->send(peer_, topic(direction, false), note.bytes);
  return settle(direction, microbatch, std::move(actual));
}

// A note counts as read once its out-of-band tensors have come too, which keeps them in order.
bool Boundary::read_note(Direction direction) {
  auto& [microbatch, pending] = awaited_[side(direction)];
  const std::optional<std::string> message = links_->take(peer_, topic(direction, pending > 0));
  if (!message) return false;
  Reader reader(*message);
  // What a step that failed has left behind is dropped.
  if (const int64_t step = reader.number(); step != links_->steps()) {
    if (step < links_->steps()) return true;
    throw Error(cat(links_->name(peer_), " has left this step unfinished and begun another"));
  }
  if (pending > 0) {
    slot(direction, microbatch).out_of_band.emplace_back(reader.rest());
    --pending;
    return true;
  }
  const int64_t number = reader.number();
  if (number == kLateForecast) {
    const int64_t forecast = reader.number();
    expect_late(forecast, parse_json(reader.rest()).get<Prediction>());
    return true;
  }
  microbatch = number;
  Payload actual = reader.rest().empty() ? slot(direction, microbatch).expected->payload
                                         : parse_json(reader.rest()).get<Payload>();
  const Crossing& crossing = settle(direction, microbatch, std::move(actual));
  if (peer_ != links_->rank()) pending = std::ranges::count(crossing.routes, Route::kOutOfBand);
  return true;
}

const Signature* Boundary::receives(Direction direction, int64_t microbatch) {
  const Slot& found = slot(direction, microbatch);
  touched_ = true;
  while (!found.crossing && forecast_->allows_headers && is_unknown(direction, *found.expected)) {
    if (!read_note(direction)) return nullptr;
  }
  return found.crossing ? &found.crossing->posted : &found.expected->payload.tensors;
}

bool Boundary::receives_alike() const {
  const std::vector<Prediction>& all = forecast_->microbatches;
  return std::ranges::all_of(all, [&](const Prediction& each) {
    return !is_unknown(Direction::kForward, each) && same_types(each.payload, all[0].payload);
  });
}

const Crossing* Boundary::arrival(Direction direction, int64_t microbatch) {
  const Slot& found = slot(direction, microbatch);
  touched_ = true;
  if (!found.crossing && found.expected->state == BoundaryState::kPromised) {
    settle(direction, microbatch, found.expected->payload);
  }
  const auto& [late, pending] = awaited_[side(direction)];
  while (!found.crossing || (late == microbatch && pending > 0)) {
    if (!read_note(direction)) return nullptr;
  }
  return &*found.crossing;
}

const Payload* Boundary::activations(int64_t microbatch) const {
  if (microbatch >= std::ssize(slots_[0])) return nullptr;
  const std::optional<Crossing>& crossing = slots_[0][microbatch].crossing;
  return crossing ? &crossing->actual : nullptr;
}

void Boundary::send_out_of_band(Direction direction, std::string_view bytes) {
  links_->send(peer_, topic(direction, true), Writer().number(links_->steps()).bytes += bytes);
}

std::string Boundary::take_out_of_band(Direction direction, int64_t microbatch) {
  std::deque<std::string>& pending = slot(direction, microbatch).out_of_band;
  if (pending.empty())
    throw Error(cat("microbatch ", microbatch, " has no further out-of-band tensor"));
  std::string bytes = std::move(pending.front());
  pending.pop_front();
  return bytes;
}

}  // namespace preshape
