// When a stage is traced, and on what.
#include <algorithm>
#include <utility>

#include "pp/protocol/forecaster.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

bool has_symbols(const TraceRequest& request) {
  return !std::ranges::all_of(request.symbolic, &std::vector<int64_t>::empty);
}

}  // namespace

void Forecaster::refuse_strictly(const std::string& reason) const {
  throw Error(cat("stage ", index_, " cannot be planned: ", reason, " (PRESHAPE_STRICT is set)"));
}

std::optional<Action> Forecaster::trace(int64_t microbatch, const Payload& received, bool real,
                                        bool wait, bool effects) {
  if (attempt_) {
    // A trace that outlasts the step's patience goes on beside the later steps.
    const std::chrono::duration<double> left = rules_->deadline - std::chrono::steady_clock::now();
    if (attempt_->failure || !wait || std::exchange(attempt_->awaited, true)) return std::nullopt;
    return action::Collect{index_, std::max(left.count(), 0.0)};
  }
  const Predictor& predictor = current_->predictor;
  const StageInputs& inputs = inputs_[microbatch];
  const Case* known = predictor.traced(inputs);
  if (known && (!effects || predictor.examined(inputs, brief_.later))) return std::nullopt;
  const std::string obstacle = obstacle_.empty() ? predictor.obstacle(inputs) : obstacle_;
  if (!obstacle.empty() && !known && rules_->terms.strict && !is_last()) refuse_strictly(obstacle);
  if (!obstacle.empty() || !predictor.may_trace(inputs)) return std::nullopt;
  count_trace();
  return start_trace(microbatch, received, real);
}

void Forecaster::count_trace() {
  ++traces_;
  if (!miss_.empty()) return;
  const bool unknown = current_->key && current_->predictor.empty();
  miss_ = unknown ? shelf_->explain_miss(*current_->key) : "new inputs";
}

Action Forecaster::start_trace(int64_t microbatch, const Payload& received, bool real) {
  const StageInputs& inputs = inputs_[microbatch];
  Shapes symbolic =
      concrete_ ? Shapes(inputs.tensors.size()) : current_->predictor.varying(inputs, inputs_);
  const Shapes shapes = concrete_ || brief_.varying.empty() ? Shapes() : inputs.shapes();
  for (size_t i = 0; i < shapes.size(); ++i) {
    for (int64_t d = 0; d < std::ssize(shapes[i]); ++d) {
      if (brief_.varying[microbatch].contains(shapes[i][d]) &&
          std::ranges::count(symbolic[i], d) == 0) {
        symbolic[i].push_back(d);
      }
    }
  }
  attempt_ = {
      .request = {index_, inputs, std::move(symbolic), microbatch, received, brief_.effects},
      .filed = current_,
      .real = real,
      .later = brief_.later};
  return action::Trace{attempt_->request};
}

std::optional<Action> Forecaster::examine(int64_t microbatch, const Payload& received,
                                          bool effects) {
  if (share_ || !current_) return std::nullopt;
  return trace(microbatch, received, index_ == 0 || is_last(), true, effects);
}

// Most stages send what they receive, and a language model's first sends its tokens' embeddings.
std::vector<Prediction> Forecaster::guess(const Forecast* incoming) {
  if (!holds_up_ || std::exchange(has_guessed_, true)) return {};
  if (incoming) return incoming->microbatches;
  std::vector<Prediction> guessed;
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    if (given(m).shapes().empty()) return {};
    BoundTensor tensor = given(m).tensors[0];
    if (!is_differentiable(tensor.dtype)) {
      if (!embedding_) return {};
      tensor.shape.push_back(embedding_->shape.at(0));
      tensor.dtype = embedding_->dtype;
    }
    tensor.gradient = rules_->training;
    guessed.push_back({BoundaryState::kLearnt, {{std::move(tensor)}}});
  }
  return guessed;
}

std::optional<Action> Forecaster::trace_ahead(const Forecast& guess) {
  const bool busy = attempt_ && !attempt_->guessed;
  if (share_ || !current_ || busy || !obstacle_.empty() || (is_last() && !brief_.examined))
    return std::nullopt;
  const Predictor& predictor = current_->predictor;
  inputs_.clear();
  for (const Prediction& each : guess.microbatches) {
    inputs_.push_back(predictor.canonical(all_inputs(each.payload, given(std::ssize(inputs_)))));
  }
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    const Prediction& each = guess.microbatches[m];
    const StageInputs& inputs = inputs_[m];
    if (!each.exact() || each.payload.has_values() || !predictor.expects(inputs) ||
        predictor.traced(inputs) || !predictor.may_trace(inputs)) {
      continue;
    }
    if (attempt_ && attempt_->request.call == inputs) break;
    Action action = start_trace(m, each.payload, is_last());
    attempt_->guessed = true;
    return action;
  }
  return std::nullopt;
}

void Forecaster::settle_guess() {
  if (!attempt_ || !std::exchange(attempt_->guessed, false)) return;
  const TraceRequest& request = attempt_->request;
  if (current_->predictor.canonical(request.call) != inputs_.at(request.microbatch))
    return attempt_.reset();
  count_trace();
  // The stages after this one are already being traced on the same guess.
  has_guessed_ = true;
  if (const auto findings = std::exchange(attempt_->findings, nullptr)) {
    traced(*findings);
  } else if (const auto failure = std::exchange(attempt_->failure, std::nullopt)) {
    trace_failed(failure->first, failure->second);
  }
}

void Forecaster::traced(const Json& findings) {
  if (attempt_.value().guessed) {
    attempt_->findings = std::make_shared<Json>(findings);
    return;
  }
  Predictor& predictor = attempt_->filed->predictor;
  const StageInputs inputs = predictor.canonical(attempt_->request.call);
  try {
    Case found = make_case(inputs, findings);
    found.later = found.effects && attempt_->later;
    predictor.add_trace(inputs, std::move(found));
  } catch (const Error& error) {
    return trace_failed(error.what(), false);
  }
  attempt_.reset();
}

void Forecaster::trace_failed(const std::string& reason, bool value_dependent) {
  if (attempt_.value().guessed) {
    attempt_->failure = {reason, value_dependent};
    return;
  }
  if (has_symbols(attempt_->request) && !value_dependent) {
    concrete_ = true;
    attempt_.reset();
    return log::debug(cat("stage ", index_, " cannot be traced with symbols: ", reason));
  }
  attempt_->failure = {printable(reason), value_dependent};
  attempt_->real = attempt_->real || rules_->terms.strict;
  if (attempt_->real) accept_failure();
}

void Forecaster::accept_failure() {
  const Attempt attempt = *std::exchange(attempt_, std::nullopt);
  if (!attempt.real) return;
  const auto& [reason, value_dependent] = *attempt.failure;
  Predictor& predictor = attempt.filed->predictor;
  predictor.add_obstacle(predictor.canonical(attempt.request.call), reason, value_dependent);
  if (is_last() || rules_->terms.strict) return;
  log::info(
      cat("stage ", index_, " cannot be traced, so its outputs are learnt as it runs: ", reason));
}

}  // namespace preshape
