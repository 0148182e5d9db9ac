#include "pp/protocol/boundary.h"

#include <algorithm>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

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
  if (position >= posted.size()) return Route::kParcel;
  if (same_shards(posted[position], tensor)) return Route::kAsIs;
  const bool plain = !is_sharded(tensor) && !is_sharded(posted[position]);
  const bool fits = plain && byte_count(tensor) <= byte_count(posted[position]);
  return fits ? Route::kPadded : Route::kParcel;
}

}  // namespace

void Boundary::reset() {
  forecast_.reset();
  guess_.reset();
  for (std::vector<Slot>& slots : slots_) slots.clear();
  awaited_ = {};
  touched_ = false;
  record_ = {.boundary = index_};
}

void Boundary::open(Forecast forecast) {
  for (std::vector<Slot>& slots : slots_) slots.resize(forecast.microbatches.size());
  record_.state = BoundaryState::kPromised;
  for (const Prediction& each : forecast.microbatches) {
    record_.state = std::max(record_.state, each.state);
  }
  forecast_ = std::move(forecast);
}

void Boundary::announce(Forecast forecast) {
  announced_ = seen_;
  Writer writer;
  writer.number(links_->steps()).text("").text(forecast.step);
  writer.signature(announced_.activations).signature(announced_.gradients);
  writer.number(std::ssize(forecast.microbatches));
  const Prediction* last = nullptr;
  for (Prediction& each : forecast.microbatches) {
    // A shard does not grow with its tensor, so nothing bounds it.
    if (!each.exact() && std::ranges::any_of(each.payload.tensors, is_sharded)) each = {};
    const bool repeats = last && same_types(last->payload, each.payload);
    writer.number(static_cast<int64_t>(each.state)).number(repeats);
    if (!repeats) writer.signature(each.payload.tensors).text(each.payload.nesting);
    last = &each;
  }
  writer.number(std::ssize(forecast.plan_inputs));
  for (const Shapes& shapes : forecast.plan_inputs) {
    writer.number(std::ssize(shapes));
    for (const auto& shape : shapes) writer.numbers(shape);
  }
  writer.number(forecast.guess).number(forecast.compiles).number(std::ssize(forecast.varying));
  for (const Sizes& sizes : forecast.varying)
    writer.numbers(std::vector(sizes.begin(), sizes.end()));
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
  Forecast forecast{reader.text()};
  if (forecast.step != step) {
    throw Error(cat(links_->name(peer_), " runs ", printable(forecast.step), ", but ",
                    links_->name(links_->rank()), " runs ", step));
  }
  announced_ = {reader.signature(), reader.signature()};
  forecast.microbatches.resize(reader.count());
  for (size_t m = 0; m < forecast.microbatches.size(); ++m) {
    Prediction& each = forecast.microbatches[m];
    each.state = static_cast<BoundaryState>(reader.number());
    const bool repeats = reader.number() != 0;
    each.payload = repeats ? forecast.microbatches.at(m - 1).payload
                           : Payload{reader.signature(), reader.text()};
  }
  forecast.plan_inputs.resize(reader.count());
  for (Shapes& shapes : forecast.plan_inputs) {
    shapes.resize(reader.count());
    for (auto& shape : shapes) shape = reader.numbers();
  }
  forecast.guess = reader.number() != 0;
  forecast.compiles = reader.number() != 0;
  forecast.varying.resize(reader.count());
  for (Sizes& sizes : forecast.varying) {
    for (const int64_t size : reader.numbers()) sizes.insert(size);
  }
  if (forecast.guess) {
    guess_ = std::move(forecast);
    return listen(step);
  }
  open(std::move(forecast));
  return true;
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
  if (!std::ranges::equal(tensors, announced_.activations, {}, sharding, sharding)) {
    return {BoundaryState::kLearnt, expected.payload};
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i].sharding = announced_.gradients.at(i).sharding;
  }
  if (forecast_->microbatches[microbatch].state != BoundaryState::kPromised) {
    expected.state = BoundaryState::kLearnt;
  }
  return expected;
}

const Crossing& Boundary::settle(Direction direction, int64_t microbatch, Payload actual) {
  Slot& found = slot(direction, microbatch);
  const Prediction& expected = *found.expected;
  const bool header = expected.state == BoundaryState::kUnknown;
  Crossing& crossing = found.crossing.emplace(
      Crossing{header ? actual.tensors : expected.payload.tensors, std::move(actual)});
  for (const BoundTensor& tensor : crossing.actual.tensors) {
    crossing.routes.push_back(route_of(crossing.posted, crossing.routes.size(), tensor));
  }
  const bool right = expected.exact() ? same_types(expected.payload, crossing.actual)
                                      : std::ranges::count(crossing.routes, Route::kParcel) == 0;
  record_.headers += header ? 1 : 0;
  record_.corrections += right ? 0 : 1;
  record_.notes += expected.state == BoundaryState::kPromised ? 0 : 1;
  if (direction == Direction::kBackward && std::ranges::any_of(crossing.posted, is_sharded)) {
    seen_ = {with_gradients(activations(microbatch)->tensors), crossing.actual.tensors};
  }
  return crossing;
}

Topic Boundary::topic(Direction direction, bool parcel) const {
  if (direction == Direction::kForward) return {parcel ? Subject::kParcel : Subject::kNote, index_};
  return {parcel ? Subject::kGradientParcel : Subject::kGradientNote, index_};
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
  const bool confirms =
      expected.state != BoundaryState::kUnknown && same_types(expected.payload, actual);
  Writer note;
  note.number(links_->steps()).number(microbatch).number(confirms);
  if (!confirms) note.signature(actual.tensors).text(actual.nesting);
  note.numbers(actual.values);
  if (note.bytes.size() > kMaxNoteBytes) {
    throw Error(cat("the outputs of stage ", index_, " take ", note.bytes.size(),
                    " bytes to describe, and the limit is ", kMaxNoteBytes,
                    "; return long lists and strings as tensors"));
  }
  links_->send(peer_, topic(direction, false), note.bytes);
  return settle(direction, microbatch, std::move(actual));
}

// A note counts as read once its parcels have come too, which keeps them apart from the next one's.
bool Boundary::read_note(Direction direction) {
  auto& [microbatch, parcels] = awaited_[side(direction)];
  const std::optional<std::string> message = links_->take(peer_, topic(direction, parcels > 0));
  if (!message) return false;
  Reader reader(*message);
  // What a step that failed has left behind is dropped.
  if (const int64_t step = reader.number(); step != links_->steps()) {
    if (step < links_->steps()) return true;
    throw Error(cat(links_->name(peer_), " has left this step unfinished and begun another"));
  }
  if (parcels > 0) {
    slot(direction, microbatch).parcels.emplace_back(reader.rest());
    --parcels;
    return true;
  }
  microbatch = reader.number();
  Payload actual = reader.number() != 0 ? slot(direction, microbatch).expected->payload
                                        : Payload{reader.signature(), reader.text()};
  actual.values = reader.numbers();
  const Crossing& crossing = settle(direction, microbatch, std::move(actual));
  if (peer_ != links_->rank()) parcels = std::ranges::count(crossing.routes, Route::kParcel);
  return true;
}

const Signature* Boundary::receives(Direction direction, int64_t microbatch) {
  const Slot& found = slot(direction, microbatch);
  touched_ = true;
  if (found.expected->state != BoundaryState::kUnknown) return &found.expected->payload.tensors;
  const Crossing* crossing = arrival(direction, microbatch);
  return crossing ? &crossing->posted : nullptr;
}

const Crossing* Boundary::arrival(Direction direction, int64_t microbatch) {
  const Slot& found = slot(direction, microbatch);
  touched_ = true;
  if (!found.crossing && found.expected->state == BoundaryState::kPromised) {
    settle(direction, microbatch, found.expected->payload);
  }
  const auto& [late, parcels] = awaited_[side(direction)];
  while (!found.crossing || (late == microbatch && parcels > 0)) {
    if (!read_note(direction)) return nullptr;
  }
  return &*found.crossing;
}

const Payload* Boundary::activations(int64_t microbatch) const {
  if (microbatch >= std::ssize(slots_[0])) return nullptr;
  const std::optional<Crossing>& crossing = slots_[0][microbatch].crossing;
  return crossing ? &crossing->actual : nullptr;
}

void Boundary::send_parcel(Direction direction, std::string_view bytes) {
  links_->send(peer_, topic(direction, true), Writer().number(links_->steps()).bytes += bytes);
}

std::string Boundary::take_parcel(Direction direction, int64_t microbatch) {
  std::deque<std::string>& parcels = slot(direction, microbatch).parcels;
  if (parcels.empty()) throw Error(cat("microbatch ", microbatch, " has no further parcel"));
  std::string bytes = std::move(parcels.front());
  parcels.pop_front();
  return bytes;
}

}  // namespace preshape
