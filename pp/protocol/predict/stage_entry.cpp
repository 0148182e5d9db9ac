#include "pp/protocol/predict/stage_entry.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr size_t kMaxContexts = 3;
constexpr size_t kMaxFamilies = 64;
constexpr size_t kMaxSamples = 64;
constexpr int64_t kMaxTraces = 8;
/// With this many samples and no formula, a bound is better than a header for each new size.
constexpr size_t kSamplesForBound = 6;
constexpr const char* kAnyContext = "*";

template <typename Item>
void push(std::deque<Item>& items, Item item) {
  items.push_back(std::move(item));
  if (items.size() > kMaxSamples) items.pop_front();
}

}  // namespace

void StageEntry::meet(const std::string& context) {
  if (ignores_context_ || std::ranges::count(contexts_, context) > 0) return;
  if (contexts_.size() < kMaxContexts) return contexts_.push_back(context);
  ignores_context_ = true;
  contexts_.clear();
  ++changes_;
  for (Traced& traced : cases_) traced.found.context = kAnyContext;
  for (auto& [name, known] : std::exchange(families_, {})) {
    if (known.samples.empty()) continue;
    for (Sample& seen : known.samples) seen.inputs.context = kAnyContext;
    known.fitted = fit(known.samples);
    const std::string renamed = known.samples.back().inputs.family();
    families_[renamed] = std::move(known);
  }
}

StageInputs StageEntry::canonical(StageInputs inputs) const {
  if (ignores_context_) inputs.context = kAnyContext;
  return inputs;
}

const StageEntry::Family* StageEntry::find(const StageInputs& inputs) const {
  const auto found = families_.find(inputs.family());
  return found == families_.end() ? nullptr : &found->second;
}

StageEntry::Family& StageEntry::family(const StageInputs& inputs) {
  const std::string name = inputs.family();
  if (families_.size() >= kMaxFamilies && !families_.contains(name)) {
    families_.erase(std::ranges::min_element(
        families_, {}, [](const auto& item) { return item.second.samples.size(); }));
  }
  return families_[name];
}

const Sample* StageEntry::sample(const StageInputs& inputs) const {
  const Family* known = find(inputs);
  if (known == nullptr) return nullptr;
  const auto found = std::find_if(known->samples.rbegin(), known->samples.rend(),
                                  [&](const Sample& seen) { return seen.inputs == inputs; });
  return found == known->samples.rend() ? nullptr : &*found;
}

const Case* StageEntry::traced(const StageInputs& inputs) const {
  const auto found = std::find_if(cases_.rbegin(), cases_.rend(), [&](const Traced& each) {
    return each.found.outputs(inputs).has_value();
  });
  return found == cases_.rend() ? nullptr : &found->found;
}

void StageEntry::remember(InputProfiles profiles) {
  if (profiles == this->profiles()) return;
  profiles_ = std::move(profiles);
  ++changes_;
}

const Case* StageEntry::formula(const StageInputs& inputs) const {
  if (varies(inputs)) return nullptr;
  if (const Case* found = traced(inputs)) return found;
  const Family* known = find(inputs);
  return known && known->fitted && known->fitted->outputs(inputs) ? &*known->fitted : nullptr;
}

bool StageEntry::has_seen(const StageInputs& inputs) const { return sample(inputs) != nullptr; }

bool StageEntry::is_confirmed(const StageInputs& inputs) const {
  if (const Case* found = traced(inputs)) {
    return std::ranges::any_of(
        cases_, [&](const Traced& each) { return &each.found == found && each.confirmed; });
  }
  const Family* known = find(inputs);
  // An integer is taken not to move the boundary only when a few of its values have not.
  return known && std::ranges::count(known->met, inputs.shapes()) > 0 &&
         (known->samples.size() > 2 || has_seen(inputs));
}

std::string StageEntry::obstacle(const StageInputs& inputs) const {
  const Family* known = find(inputs);
  return known ? known->obstacle : "";
}

bool StageEntry::varies(const StageInputs& inputs) const {
  const Family* known = find(inputs);
  return known && known->varies;
}

Prediction StageEntry::predict(const StageInputs& inputs, bool exact) const {
  const Family* known = find(inputs);
  if (!(known && known->varies)) {
    for (auto each = cases_.rbegin(); each != cases_.rend(); ++each) {
      if (auto outputs = each->found.outputs(inputs)) {
        return {exact ? BoundaryState::kInferred : BoundaryState::kBounded, std::move(*outputs)};
      }
    }
  }
  if (known == nullptr || known->samples.empty()) return {};
  if (exact && !known->varies) {
    if (const Sample* seen = sample(inputs)) return {BoundaryState::kLearnt, seen->outputs};
    if (auto outputs = known->fitted ? known->fitted->outputs(inputs) : std::nullopt) {
      return {BoundaryState::kLearnt, std::move(*outputs)};
    }
    if (known->fitted || known->samples.size() < kSamplesForBound) return {};
  }
  // A header costs less than a correction that is almost certain.
  if (exact && exceeds(inputs, known->samples)) return {};
  return {BoundaryState::kBounded, upper_bound(known->samples)};
}

bool StageEntry::may_trace(const StageInputs& inputs) const {
  const Family* known = find(inputs);
  return std::max(traces_, std::ssize(cases_)) < kMaxTraces &&
         !(known && (known->varies || !known->obstacle.empty()));
}

Shapes StageEntry::varying(const StageInputs& inputs,
                           const std::vector<StageInputs>& others) const {
  std::vector<const StageInputs*> peers;
  const std::string name = inputs.family();
  for (const StageInputs& other : others) {
    if (other.family() == name) peers.push_back(&other);
  }
  if (const Family* known = find(inputs)) {
    for (const Sample& seen : known->samples) peers.push_back(&seen.inputs);
  }
  Shapes dimensions(inputs.tensors.size());
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    const std::vector<int64_t>& shape = inputs.tensors[i].shape;
    for (size_t d = 0; d < shape.size(); ++d) {
      const auto in_case = [&](const Traced& each) {
        const auto& specs = each.found.plan.inputs;
        return specs.size() == inputs.tensors.size() &&
               specs[i].tensor.shape.size() == shape.size() &&
               specs[i].tensor.shape[d].constant() != shape[d];
      };
      const auto in_peer = [&](const StageInputs* peer) {
        return peer->tensors[i].shape[d] != shape[d];
      };
      // PyTorch's tracer treats sizes 0 and 1 as constants.
      if (shape[d] > 1 &&
          (std::ranges::any_of(cases_, in_case) || std::ranges::any_of(peers, in_peer))) {
        dimensions[i].push_back(static_cast<int64_t>(d));
      }
    }
  }
  return dimensions;
}

void StageEntry::add_trace(const StageInputs& inputs, Case traced) {
  if (const Family* known = find(inputs)) {
    const auto disproves = [&](const Sample& seen) {
      const auto outputs = traced.outputs(seen.inputs);
      return outputs && !same_types(*outputs, seen.outputs) &&
             std::ranges::count(known->met, seen.inputs.shapes()) > 0;
    };
    if (std::ranges::any_of(known->samples, disproves)) {
      return add_obstacle(inputs, "its trace gives other outputs than its real forward", false);
    }
  }
  ++traces_;
  ++changes_;
  const Family* known = find(inputs);
  cases_.push_back(
      {std::move(traced), known && std::ranges::count(known->met, inputs.shapes()) > 0});
}

void StageEntry::add_obstacle(const StageInputs& inputs, const std::string& reason,
                              bool value_dependent) {
  ++traces_;
  ++changes_;
  Family& known = family(inputs);
  known.obstacle = reason;
  known.varies = known.varies || value_dependent;
}

// Knowledge from an earlier run is stale, and one move within a run may be a new phase of training.
// A second move means that the sizes come from something that the inputs do not show.
void StageEntry::forget(const StageInputs& inputs, Family& known) {
  known.moves += is_confirmed(inputs) ? 1 : 0;
  known.varies = known.moves > 1;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  corrected_ = std::max<int64_t>(corrected_ + 1, now / std::chrono::microseconds(1));
  std::erase_if(cases_, [&](const Traced& each) {
    const auto covers = [&](const Sample& seen) {
      return each.found.outputs(seen.inputs).has_value();
    };
    return each.found.outputs(inputs) || std::ranges::any_of(known.samples, covers);
  });
  if (known.varies) return;
  known.samples.clear();
  known.met.clear();
}

bool StageEntry::observe(const StageInputs& inputs, const Payload& outputs) {
  const Prediction predicted = predict(inputs, true);
  const bool right = predicted.exact() && same_types(predicted.payload, outputs);
  Family& known = family(inputs);
  const Case* covering = known.varies ? nullptr : traced(inputs);
  const bool repeated = !known.varies && has_seen(inputs);
  if (!right && (covering || repeated)) forget(inputs, known);
  for (Traced& each : cases_) each.confirmed |= right && &each.found == covering;
  if (Shapes shapes = inputs.shapes(); std::ranges::count(known.met, shapes) == 0) {
    push(known.met, std::move(shapes));
  }
  if (right && repeated) return true;
  push(known.samples, {inputs, {outputs.tensors, outputs.nesting}});
  const auto within = [](const BoundTensor& bound, const BoundTensor& actual) {
    return byte_count(actual) <= byte_count(bound);
  };
  const bool bounded = predicted.state == BoundaryState::kBounded &&
                       std::ranges::equal(predicted.payload.tensors, outputs.tensors, within);
  // A formula needs its first few samples to be fitted again in the next run.
  const bool witness = covering == nullptr && known.samples.size() <= kSamplesForBound;
  if (!(right || bounded) || witness) ++changes_;
  if (!known.varies && !bounded && (!right || witness)) known.fitted = fit(known.samples);
  return right;
}

}  // namespace preshape
