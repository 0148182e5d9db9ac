// When a stage is traced, and what a trace permits.
#include <algorithm>

#include "pp/protocol/forecaster.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

bool has_symbols(const TraceRequest& request) {
  return !std::ranges::all_of(request.symbolic, &std::vector<int64_t>::empty);
}

}  // namespace

bool Forecaster::needs_effects() const {
  return rules_->opening && rules_->terms.mode == StepMode::kPlanned && step_.worth_priming &&
         !step_.stock_probes && setup_->settings.prime == Priming::kAuto;
}

void Forecaster::refuse_strictly(const std::string& reason) const {
  throw Error(cat("stage ", index_, " cannot be planned: ", reason, " (PRESHAPE_STRICT is set)"));
}

std::optional<Action> Forecaster::trace(int64_t microbatch, const Payload& received, bool real,
                                        bool wait) {
  if (attempt_) {
    // A trace that outlasts the step's patience goes on beside the later steps.
    const std::chrono::duration<double> left = rules_->deadline - std::chrono::steady_clock::now();
    if (attempt_->failure || !wait || std::exchange(attempt_->awaited, true)) return std::nullopt;
    return action::Collect{index_, std::max(left.count(), 0.0)};
  }
  const Predictor& predictor = current_->predictor;
  const StageInputs& inputs = inputs_[microbatch];
  const bool effects = microbatch == 0 && needs_effects() && learning_ == Learning::kPending;
  const Case* known = predictor.traced(inputs);
  if (known && (known->effects || !effects)) return std::nullopt;
  const std::string obstacle = obstacle_.empty() ? predictor.obstacle(inputs) : obstacle_;
  if (!obstacle.empty() && !known && rules_->terms.strict && !is_last()) refuse_strictly(obstacle);
  if (!obstacle.empty() || !predictor.may_trace(inputs)) return std::nullopt;

  if (miss_.empty()) {
    miss_ =
        current_->key && predictor.empty() ? shelf_->explain_miss(*current_->key) : "new inputs";
  }
  ++traces_;
  Shapes symbolic = concrete_ ? Shapes(inputs.tensors.size()) : predictor.varying(inputs, inputs_);
  attempt_ = {{index_, inputs, std::move(symbolic), microbatch, received, effects}, current_, real};
  return action::Trace{attempt_->request};
}

void Forecaster::traced(const Json& findings) {
  Predictor& predictor = attempt_.value().filed->predictor;
  const StageInputs inputs = predictor.canonical(attempt_->request.call);
  try {
    predictor.add_trace(inputs, make_case(inputs, findings));
  } catch (const Error& error) {
    return trace_failed(error.what(), false);
  }
  attempt_.reset();
}

void Forecaster::trace_failed(const std::string& reason, bool value_dependent) {
  if (has_symbols(attempt_.value().request) && !value_dependent) {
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

std::string Forecaster::priming_obstacle(const Prediction& received) const {
  if (!received.exact() || received.payload.has_values()) return "its inputs are not known yet";
  const auto is_index = [](const BoundTensor& tensor) {
    return !is_differentiable(tensor.dtype) && tensor.dtype != DType::kBool;
  };
  if (!step_.has_sample && std::ranges::any_of(received.payload.tensors, is_index)) {
    return "it receives integers, so it is primed only from a sample: see prime_inputs";
  }
  if (!needs_effects()) return "";
  const Case* known = current_ ? current_->predictor.traced(inputs_.at(0)) : nullptr;
  const bool looked = known && known->effects;
  if (looked && known->effects->empty()) return "";
  return cat("PyTorch would not probe it, and ",
             looked ? cat("its forward changes ", *known->effects)
                    : "no trace shows that its forward changes nothing",
             "; PRESHAPE_PRIME=1 primes it");
}

}  // namespace preshape
