// Forecasts, promises and learning. When to trace is in forecaster_traces.cpp.
#include "pp/protocol/forecaster.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

const Prediction& received_in(const Forecast* incoming, int64_t microbatch) {
  return incoming ? incoming->microbatches.at(microbatch) : kNothing;
}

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

Forecaster::Forecaster(int64_t index, const Setup& setup, const StepRules& rules,
                       const Shelf& shelf)
    : index_(index), setup_(&setup), rules_(&rules), shelf_(&shelf) {
  if (setup.plan) share_.emplace(*setup.plan, index);
}

const StageInputs& Forecaster::given(int64_t microbatch) const {
  return step_.given.at(step_.given.size() == 1 ? 0 : microbatch);
}

void Forecaster::hold_to(const std::vector<Shapes>& shapes, std::string_view promise) const {
  if (shapes.size() != 1 && std::ssize(shapes) != rules_->microbatches) return;
  for (int64_t m = 0; m < std::max(std::ssize(shapes), std::ssize(step_.given)); ++m) {
    const Shapes& promised = shapes[shapes.size() == 1 ? 0 : m];
    Shapes actual = given(m).shapes();
    if (rules_->bound) actual.resize(std::min(actual.size(), promised.size()));
    if (actual == promised) continue;
    throw Error(cat("stage ", index_, " was given ", shapes_text(actual), " in microbatch ", m,
                    ", but ", promise, " promised ", shapes_text(promised)));
  }
}

void Forecaster::begin(StageStep step) {
  step_ = std::move(step);
  miss_.clear();
  traces_ = 0;
  polled_ = holds_up_ = has_guessed_ = false;
  if (attempt_ && attempt_->guessed) attempt_.reset();
  learning_ = Learning::kPending;
  const auto found = selected_.find({rules_->training, step_.condition});
  current_ = found == selected_.end() ? nullptr : found->second;
  // With no note to correct it, a promised forecast must see that a stage was unfrozen.
  const bool rechecks = is_promised() && rules_->training && could_thaw_;
  const bool prepared = rules_->prepares() && (step_.slow_at_first || step_.compiled);
  needs_key_ = ((!share_ && !is_last()) || prepared) && (!current_ || rechecks);
  if (is_last() || !rules_->terms.fixed_shapes || rules_->bound) return;
  if (rules_->opening) {
    fixed_[rules_->training].clear();
    for (const StageInputs& each : step_.given) fixed_[rules_->training].push_back(each.shapes());
  }
  hold_to(fixed_[rules_->training], "PRESHAPE_FIXED_SHAPES");
}

void Forecaster::described(std::optional<CacheKey> key, std::string obstacle) {
  if (key && !rules_->training) key->label += ", evaluation";
  std::shared_ptr<Filed>& filed = filed_[key ? key->id() : cat(rules_->training)];
  if (!filed) filed = std::make_shared<Filed>(Filed{key, key ? shelf_->open(*key) : Predictor()});
  selected_[{rules_->training, step_.condition}] = current_ = filed;
  obstacle_ = std::move(obstacle);
  needs_key_ = false;
}

void Forecaster::follow_plan(const Forecast* incoming, Forecast& outgoing) const {
  const bool shadow = rules_->terms.mode == StepMode::kShadow;
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    Shapes shapes = incoming ? incoming->plan_inputs.at(m) : Shapes();
    try {
      outgoing.microbatches.push_back(
          {shadow ? BoundaryState::kInferred : BoundaryState::kPromised,
           for_step(share_->evaluate(given(m), shapes), rules_->training)});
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
    inputs_.push_back(payload ? all_inputs(*payload, given(std::ssize(inputs_))) : StageInputs());
    if (payload) current_->predictor.meet(inputs_.back().context);
  }
  for (StageInputs& inputs : inputs_) inputs = current_->predictor.canonical(std::move(inputs));
}

void Forecaster::gather_inputs(const Forecast* incoming) {
  std::vector<const Payload*> received;
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    const Prediction& each = received_in(incoming, m);
    received.push_back(each.state == BoundaryState::kUnknown ? nullptr : &each.payload);
  }
  gather_inputs(received);
}

Prediction Forecaster::predict(int64_t microbatch, const Prediction& received) {
  const Predictor& predictor = current_->predictor;
  const StageInputs& inputs = inputs_[microbatch];
  Prediction found;
  if (received.state != BoundaryState::kUnknown)
    found = predictor.predict(inputs, received.exact());
  const bool certain = found.state == BoundaryState::kInferred || predictor.has_seen(inputs);
  if (!certain && step_.declared && step_.declared != discredited_ && !predictor.varies(inputs)) {
    return {BoundaryState::kLearnt, for_step(*step_.declared, rules_->training)};
  }
  if (found.state == BoundaryState::kUnknown && miss_.empty()) miss_ = "not seen yet";
  if (is_promised() && received.state == BoundaryState::kPromised && found.exact() &&
      !found.payload.has_values() && predictor.is_confirmed(inputs)) {
    found.state = BoundaryState::kPromised;
  }
  return found;
}

std::optional<Action> Forecaster::forecast(const Forecast* incoming, Forecast& outgoing) {
  if (attempt_ && !attempt_->guessed && !attempt_->failure && !std::exchange(polled_, true)) {
    return action::Collect{index_, 0};
  }
  polled_ = true;
  if (share_) {
    follow_plan(incoming, outgoing);
  } else if (!is_last() || brief_.examined) {
    gather_inputs(incoming);
    settle_guess();
    for (int64_t m = 0; m < rules_->microbatches && !is_last(); ++m) {
      const Prediction& each = received_in(incoming, m);
      if (!each.exact() || each.payload.has_values()) continue;
      if (m > 0 && inputs_[m] == inputs_[m - 1]) continue;
      const bool needed = !step_.declared && !current_->predictor.has_seen(inputs_[m]);
      holds_up_ = needed || rules_->terms.strict;
      if (auto action = trace(m, each.payload, index_ == 0, holds_up_)) return action;
    }
    for (int64_t m = 0; m < rules_->microbatches && !is_last(); ++m) {
      const Prediction& each = received_in(incoming, m);
      const bool repeats =
          m > 0 && inputs_[m] == inputs_[m - 1] && each.state == received_in(incoming, m - 1).state;
      outgoing.microbatches.push_back(repeats ? outgoing.microbatches.back() : predict(m, each));
    }
  }
  if (attempt_ && attempt_->guessed) attempt_.reset();
  const auto promised = [](const Prediction& each) {
    return each.state == BoundaryState::kPromised;
  };
  if (index_ == 0 && rules_->bound && !rules_->opening && !is_last() &&
      std::ranges::any_of(outgoing.microbatches, promised)) {
    hold_to(*rules_->bound, "bind()");
  }
  return std::nullopt;
}

void Forecaster::guard(const Prediction& expected, const Payload& actual) {
  if (expected.state == BoundaryState::kPromised) {
    const char* source = share_          ? "the plan says"
                         : rules_->bound ? "bind() promised"
                                         : "PRESHAPE_FIXED_SHAPES promised";
    if (const auto fault = check_outputs(index_, source, expected.payload, actual)) {
      throw Error(*fault);
    }
  }
  if (!step_.declared || step_.declared == discredited_) return;
  Payload declared{*step_.declared};
  for (BoundTensor& tensor : declared.tensors) tensor.gradient = true;
  if (const auto fault = check_outputs(index_, "the trainer declared", declared, actual)) {
    if (rules_->terms.strict) throw Error(cat(*fault, " (PRESHAPE_STRICT is set)"));
    discredited_ = step_.declared;
    log::warn(cat(*fault, "; what it returned is sent"));
  }
}

std::optional<Action> Forecaster::learn(const Boundary* upstream, const Boundary* downstream) {
  if (share_ || is_last()) return std::nullopt;
  brief_.later = true;
  if (learning_ == Learning::kPending) {
    learning_ = Learning::kDescribed;
    // The key is taken rarely, so a wrong forecast may be the first sign that it has changed.
    const BoundaryRecord& record = downstream->record();
    if (record.corrections > 0 && record.state != BoundaryState::kBounded) {
      return action::Describe{index_};
    }
  }
  std::vector<const Payload*> received;
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    const Payload* payload = upstream ? upstream->activations(m) : &kNothing.payload;
    received.push_back(downstream->activations(m) ? payload : nullptr);
  }
  if (std::exchange(learning_, Learning::kObserved) != Learning::kObserved) {
    gather_inputs(received);
    const auto could_thaw = [](const BoundTensor& tensor) {
      return is_differentiable(tensor.dtype) && !tensor.gradient;
    };
    for (int64_t m = 0; m < rules_->microbatches; ++m) {
      if (!received[m]) continue;
      const Payload& sent = *downstream->activations(m);
      if (m > 0 && received[m - 1] && inputs_[m] == inputs_[m - 1] &&
          same_types(sent, *downstream->activations(m - 1))) {
        continue;
      }
      current_->predictor.observe(inputs_[m], sent);
      if (rules_->training) could_thaw_ = std::ranges::any_of(sent.tensors, could_thaw);
      if (attempt_ && current_->predictor.canonical(attempt_->request.call) == inputs_[m]) {
        attempt_->real = true;
      }
    }
    if (attempt_ && attempt_->failure) accept_failure();
  }
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    if (!received[m] || (m > 0 && inputs_[m] == inputs_[m - 1])) continue;
    if (auto action = trace(m, *received[m], true, true)) return action;
  }
  return std::nullopt;
}

Prediction Forecaster::foresee(int64_t microbatch, bool exact) const {
  return current_->predictor.predict(inputs_.at(microbatch), exact);
}

std::string Forecaster::obstacle() const {
  if (share_) return "";
  return obstacle_.empty() ? current_->predictor.obstacle(inputs_.at(0)) : obstacle_;
}

std::vector<TensorSpec> Forecaster::output_formulas() const {
  if (share_) return setup_->plan->boundaries.at(index_);
  const Case* found = current_->predictor.formula(inputs_.at(0));
  if (found == nullptr) return {};
  Substitution readable;
  for (size_t i = 0; i < found->plan.inputs.size(); ++i) {
    const TensorSpec& input = found->plan.inputs[i].tensor;
    for (size_t d = 0; d < input.shape.size(); ++d) {
      const std::string name =
          cat(is_symbol_name(input.name) ? input.name : cat("in", i), "_dim", d);
      if (const auto symbol = input.shape[d].as_symbol())
        readable.emplace(*symbol, Expr::symbol(name));
    }
  }
  std::vector<TensorSpec> outputs = found->plan.boundaries.at(0);
  for (TensorSpec& output : outputs) {
    for (Expr& size : output.shape) size = size.substitute(readable);
  }
  return outputs;
}

Json Forecaster::formula() const {
  const Predictor& predictor = current_->predictor;
  const Case* found = predictor.formula(inputs_.at(0));
  if (found && found->nesting.empty()) return *found;
  return cat("boundary ", index_,
             found                          ? " carries more than a flat tuple of tensors"
             : predictor.varies(inputs_[0]) ? " has a size that depends on values"
                                            : " follows no formula that preshape could find");
}

void Forecaster::publish(ControlLinks& links, const std::string& formula_key) {
  bool news = false;
  for (const auto& [id, filed] : filed_) {
    const int64_t changes = filed->predictor.changes();
    if (std::exchange(filed->posted, changes) == changes) continue;
    news = true;
    if (!filed->key || filed->predictor.empty()) continue;
    if (std::exchange(filed->saved, changes) != changes)
      shelf_->save(*filed->key, filed->predictor);
    links.post(cat("entry/", id), entry_text(filed->predictor, filed->key->label, id), true);
  }
  if (!current_ || share_ || is_last() || inputs_.empty()) return;
  const std::pair<const void*, int64_t> source(current_->predictor.formula(inputs_[0]),
                                               rules_->training);
  if (std::exchange(formula_source_, source) != source || news) {
    links.post(formula_key, one_line(formula()), news);
  }
}

}  // namespace preshape
