#include "pp/protocol/predict/forecaster.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

std::string shapes_text(const Shapes& shapes) {
  std::vector<std::string> texts;
  for (const auto& shape : shapes) texts.push_back(shape_text(shape));
  return join(texts);
}

Payload for_step(Signature tensors, bool training) {
  for (BoundTensor& tensor : tensors) tensor.gradient = tensor.gradient && training;
  return {std::move(tensors)};
}

}  // namespace

Forecaster::Forecaster(int64_t index, const Setup& setup, const StepContext& context,
                       const EntryStore& store)
    : index_(index),
      setup_(&setup),
      context_(&context),
      store_(&store),
      traces_(index, is_last(), context) {
  if (setup.plan) share_.emplace(*setup.plan, index);
}

void Forecaster::hold_to(const std::vector<Shapes>& shapes, std::string_view promise) const {
  if (shapes.size() != 1 && std::ssize(shapes) != context_->microbatches) return;
  for (int64_t m = 0; m < std::max(std::ssize(shapes), std::ssize(step_.given)); ++m) {
    const Shapes& promised = shapes[shapes.size() == 1 ? 0 : m];
    Shapes actual = step_.given_for(m).shapes();
    if (context_->bound) actual.resize(std::min(actual.size(), promised.size()));
    if (actual == promised) continue;
    throw Error(cat("stage ", index_, " was given ", shapes_text(actual), " in microbatch ", m,
                    ", but ", promise, " promised ", shapes_text(promised)));
  }
}

void Forecaster::begin(const StageStep& step) {
  const bool training = context_->training;
  step_ = step;
  miss_.clear();
  waits_ = has_guessed_ = false;
  learning_ = Learning::kPending;
  traces_.begin_step();
  const auto found = selected_.find({training, step_.condition});
  current_ = found == selected_.end() ? nullptr : found->second;
  // With no note to correct it, a promised forecast must see that a stage was unfrozen.
  rechecks_key_ = is_promised() && training && could_thaw_;
  if (is_last() || !context_->config.fixed_shapes || context_->bound) return;
  if (context_->opening) {
    fixed_[training].clear();
    for (const StageInputs& each : step_.given) fixed_[training].push_back(each.shapes());
  }
  hold_to(fixed_[training], "PRESHAPE_FIXED_SHAPES");
}

bool Forecaster::needs_key() const {
  return ((!share_ && !is_last()) || context_->tracks_inputs()) && (!current_ || rechecks_key_);
}

void Forecaster::described(std::optional<CacheKey> key, std::string obstacle,
                           std::optional<BoundTensor> embedding) {
  if (key && !context_->training) key->label += ", evaluation";
  OpenEntry& open = entries_[key ? key->id() : cat(context_->training)];
  if (!open.entry) {
    open = {key, std::make_shared<StageEntry>(key ? store_->open(*key) : StageEntry())};
    open.unchecked = !open.entry->empty();
  }
  selected_[{context_->training, step_.condition}] = current_ = &open;
  traces_.set_obstacle(std::move(obstacle));
  embedding_ = std::move(embedding);
  rechecks_key_ = false;
}

void Forecaster::follow_plan(const Forecast* incoming, Forecast& outgoing) const {
  const bool shadow = context_->config.mode == StepMode::kShadow;
  for (int64_t m = 0; m < context_->microbatches; ++m) {
    Shapes shapes = incoming ? incoming->plan_inputs.at(m) : Shapes();
    try {
      outgoing.microbatches.push_back(
          {shadow ? BoundaryState::kInferred : BoundaryState::kPromised,
           for_step(share_->evaluate(step_.given_for(m), shapes), context_->training)});
    } catch (const Error& error) {
      if (index_ == 0) throw Refusal(error.what());
      throw;
    }
    outgoing.plan_inputs.push_back(std::move(shapes));
  }
}

void Forecaster::gather_inputs(const std::vector<const Payload*>& received) {
  inputs_.clear();
  for (const Payload* payload : received) {
    const StageInputs& given = step_.given_for(std::ssize(inputs_));
    inputs_.push_back(payload ? all_inputs(*payload, given) : StageInputs());
    if (payload) entry()->meet(inputs_.back().context);
  }
  for (StageInputs& inputs : inputs_) inputs = entry()->canonical(std::move(inputs));
}

// These users have asked for the result of a trace, and not only for a correct step.
bool Forecaster::always_traces() const {
  return context_->config.strict || context_->config.mode == StepMode::kShadow || context_->bound ||
         setup_->rehearsed_stage || !setup_->settings.save_plan.empty();
}

// Otherwise a header costs less than a trace, unless the next stage needs its inputs to compile.
bool Forecaster::awaits_trace(const StageInputs& inputs) const {
  if (always_traces()) return true;
  return context_->needs_forecasts && !step_.declared && !entry()->has_seen(inputs) &&
         !entry()->formula(inputs);
}

action::Trace Forecaster::request(int64_t microbatch, const Payload& received,
                                  const std::vector<Sizes>& varying) const {
  const StageInputs& call = inputs_.at(microbatch);
  action::Trace trace{index_, call, Shapes(call.tensors.size()), microbatch, received};
  if (traces_.needs_fixed_sizes()) return trace;
  trace.symbolic = entry()->varying(call, inputs_);
  const Shapes shapes = varying.empty() ? Shapes() : call.shapes();
  for (size_t i = 0; i < shapes.size(); ++i) {
    for (int64_t d = 0; d < std::ssize(shapes[i]); ++d) {
      if (varying.at(microbatch).contains(shapes[i][d]) &&
          std::ranges::count(trace.symbolic[i], d) == 0) {
        trace.symbolic[i].push_back(d);
      }
    }
  }
  return trace;
}

void Forecaster::note_miss() {
  if (!miss_.empty()) return;
  miss_ = current_->key && entry()->empty() ? store_->explain_miss(*current_->key) : "new inputs";
}

std::optional<Action> Forecaster::require_trace(int64_t microbatch, const Payload& received,
                                                const std::vector<Sizes>& varying) {
  if (share_ || setup_->late_inputs || entry()->traced(inputs_.at(microbatch))) return std::nullopt;
  std::optional<Action> action = traces_.require(
      current_->entry, request(microbatch, received, varying), index_ == 0 || is_last());
  if (action) note_miss();
  return action;
}

Prediction Forecaster::predict(int64_t microbatch, const Prediction& received) {
  const StageInputs& inputs = inputs_[microbatch];
  Prediction found;
  if (received.state != BoundaryState::kUnknown) found = entry()->predict(inputs, received.exact());
  if (found.state == BoundaryState::kUnknown) note_miss();
  const bool certain = found.state == BoundaryState::kInferred || entry()->has_seen(inputs);
  if (!certain && step_.declared && step_.declared != discredited_ && !entry()->varies(inputs)) {
    return {BoundaryState::kLearnt, for_step(*step_.declared, context_->training)};
  }
  if (is_promised() && received.state == BoundaryState::kPromised && found.known() &&
      entry()->is_confirmed(inputs)) {
    found.state = BoundaryState::kPromised;
  }
  return found;
}

std::optional<Action> Forecaster::forecast(const Forecast* incoming,
                                           const std::vector<Sizes>& varying, Forecast& outgoing) {
  if (auto action = traces_.poll()) return action;
  outgoing.allows_headers = context_->config.allows_headers;
  if (context_->primes)
    outgoing.first_inputs = incoming ? incoming->first_inputs : step_.given_for(0).shapes();
  if (setup_->late_inputs) {
    if (is_last()) return std::nullopt;
    if (entry()->empty()) note_miss();
    outgoing.microbatches.resize(context_->microbatches);
    outgoing.unchecked = current_->unchecked || (incoming && incoming->unchecked);
    return std::nullopt;
  }
  if (share_) follow_plan(incoming, outgoing);
  if (!share_ && current_) {
    std::vector<const Payload*> received;
    for (int64_t m = 0; m < context_->microbatches; ++m) {
      const Prediction& each = received_in(incoming, m);
      received.push_back(each.state == BoundaryState::kUnknown ? nullptr : &each.payload);
    }
    gather_inputs(received);
    // The later stages are already being traced on a guess that was right so far.
    if (traces_.settle_guess(inputs_)) {
      has_guessed_ = true;
      note_miss();
    }
  }
  if (is_last()) return std::nullopt;
  for (int64_t m = 0; m < context_->microbatches && !share_; ++m) {
    const Prediction& each = received_in(incoming, m);
    if (!each.known() || (m > 0 && inputs_[m] == inputs_[m - 1])) continue;
    waits_ = awaits_trace(inputs_[m]);
    if (auto action = waits_ ? require_trace(m, each.payload, varying) : std::nullopt)
      return action;
  }
  for (int64_t m = 0; m < context_->microbatches && !share_; ++m) {
    const Prediction& each = received_in(incoming, m);
    const bool repeats =
        m > 0 && inputs_[m] == inputs_[m - 1] && each.state == received_in(incoming, m - 1).state;
    outgoing.microbatches.push_back(repeats ? outgoing.microbatches.back() : predict(m, each));
  }
  outgoing.unchecked = !share_ && context_->config.mode == StepMode::kPlanned &&
                       outgoing.allows_headers &&
                       (current_->unchecked || (incoming && incoming->unchecked));
  const auto promised = [](const Prediction& each) {
    return each.state == BoundaryState::kPromised;
  };
  if (index_ == 0 && context_->bound && !context_->opening &&
      std::ranges::any_of(outgoing.microbatches, promised)) {
    hold_to(*context_->bound, "bind()");
  }
  return std::nullopt;
}

void Forecaster::give(int64_t microbatch, StageInputs given) {
  if (step_.given.size() == 1) step_.given.resize(context_->microbatches, step_.given_for(0));
  step_.given.at(microbatch) = std::move(given);
}

std::optional<Prediction> Forecaster::forecast_late(int64_t microbatch, const Payload& received) {
  const StageInputs inputs = entry()->canonical(all_inputs(received, step_.given_for(microbatch)));
  Prediction found = entry()->predict(inputs, true);
  if (found.known()) return found;
  if (!entry()->varies(inputs)) note_miss();
  return std::nullopt;
}

// Most stages send what they receive, and a language model's first sends its tokens' embeddings.
std::vector<Prediction> Forecaster::guess(const Forecast* incoming) {
  if (!waits_ || std::exchange(has_guessed_, true)) return {};
  if (incoming) return incoming->microbatches;
  std::vector<Prediction> guessed;
  for (int64_t m = 0; m < context_->microbatches; ++m) {
    if (step_.given_for(m).shapes().empty()) return {};
    BoundTensor tensor = step_.given_for(m).tensors[0];
    if (!is_differentiable(tensor.dtype)) {
      if (!embedding_) return {};
      tensor.shape.push_back(embedding_->shape.at(0));
      tensor.dtype = embedding_->dtype;
    }
    tensor.gradient = context_->training;
    guessed.push_back({BoundaryState::kLearnt, {{std::move(tensor)}}});
  }
  return guessed;
}

std::optional<Action> Forecaster::trace_ahead(const Forecast& guess,
                                              const std::vector<Sizes>& varying) {
  if (share_ || !current_) return std::nullopt;
  inputs_.clear();
  for (const Prediction& each : guess.microbatches) {
    const StageInputs& given = step_.given_for(std::ssize(inputs_));
    inputs_.push_back(entry()->canonical(all_inputs(each.payload, given)));
  }
  for (int64_t m = 0; m < context_->microbatches; ++m) {
    const Prediction& each = guess.microbatches.at(m);
    const StageInputs& inputs = inputs_[m];
    if (each.known() && entry()->expects(inputs) && !entry()->traced(inputs) &&
        entry()->may_trace(inputs)) {
      return traces_.start_on_guess(current_->entry, request(m, each.payload, varying));
    }
  }
  return std::nullopt;
}

void Forecaster::guard(const Prediction& expected, const Payload& actual) {
  if (expected.state == BoundaryState::kPromised) {
    const char* source = share_            ? "the plan says"
                         : context_->bound ? "bind() promised"
                                           : "PRESHAPE_FIXED_SHAPES promised";
    if (const auto fault = check_outputs(index_, source, expected.payload, actual)) {
      throw Error(*fault);
    }
  }
  if (!step_.declared || step_.declared == discredited_) return;
  Payload declared{*step_.declared};
  for (BoundTensor& tensor : declared.tensors) tensor.gradient = true;
  if (const auto fault = check_outputs(index_, "the trainer declared", declared, actual)) {
    if (context_->config.strict) throw Error(cat(*fault, " (PRESHAPE_STRICT is set)"));
    discredited_ = step_.declared;
    log::warn(cat(*fault, "; what it returned is sent"));
  }
}

void Forecaster::observe(const std::vector<const Payload*>& received, const Boundary& downstream) {
  const auto could_thaw = [](const BoundTensor& tensor) {
    return is_differentiable(tensor.dtype) && !tensor.gradient;
  };
  gather_inputs(received);
  missed_.clear();
  for (int64_t m = 0; m < context_->microbatches; ++m) {
    if (!received[m]) continue;
    const Payload& sent = *downstream.activations(m);
    if (m > 0 && received[m - 1] && inputs_[m] == inputs_[m - 1] &&
        same_types(sent, *downstream.activations(m - 1))) {
      continue;
    }
    if (!entry()->observe(inputs_[m], sent) || always_traces()) missed_.push_back(m);
    if (context_->training) could_thaw_ = std::ranges::any_of(sent.tensors, could_thaw);
    current_->unchecked = false;
  }
  traces_.saw(inputs_);
}

std::optional<Action> Forecaster::learn(const Boundary* upstream, const Boundary* downstream) {
  if (share_ || is_last()) return std::nullopt;
  if (learning_ == Learning::kPending) {
    learning_ = Learning::kDescribed;
    // The key is taken rarely, so a wrong forecast may be the first sign that it has changed.
    const BoundaryRecord& record = downstream->record();
    if (record.corrections > 0 && record.state != BoundaryState::kBounded) {
      return action::Describe{index_};
    }
  }
  std::vector<const Payload*> received;
  for (int64_t m = 0; m < context_->microbatches; ++m) {
    const Payload* payload = upstream ? upstream->activations(m) : &kNoInputs.payload;
    received.push_back(downstream->activations(m) ? payload : nullptr);
  }
  if (std::exchange(learning_, Learning::kObserved) != Learning::kObserved)
    observe(received, *downstream);
  if (setup_->late_inputs) return std::nullopt;
  // A trace now may spare later steps their headers and corrections.
  for (const int64_t m : missed_) {
    action::Trace trace = request(m, *received[m], {});
    trace.background = !always_traces();
    if (auto action = traces_.require(current_->entry, std::move(trace), true)) {
      note_miss();
      return action;
    }
  }
  return std::nullopt;
}

Json Forecaster::formula() const {
  const Case* found = entry()->formula(inputs_.at(0));
  if (found && found->nesting.empty()) return *found;
  return cat("boundary ", index_,
             found       ? " carries more than a flat tuple of tensors"
             : varies(0) ? " has a size that depends on values"
                         : " follows no formula that preshape could find");
}

void Forecaster::publish(PlanBoard& board) {
  bool changed = false;
  for (auto& [id, open] : entries_) {
    const int64_t changes = open.entry->changes();
    if (std::exchange(open.posted, changes) == changes) continue;
    changed = true;
    if (!open.key || open.entry->empty()) continue;
    if (std::exchange(open.saved, changes) != changes) store_->save(*open.key, *open.entry);
    board.post_entry(*open.key, *open.entry);
  }
  if (!current_ || share_ || is_last() || inputs_.empty()) return;
  const std::pair<const void*, int64_t> source(entry()->formula(inputs_[0]), context_->training);
  if (std::exchange(formula_source_, source) != source || changed) {
    board.post_formula(index_, context_->training, formula(), changed);
  }
}

}  // namespace preshape
