#include "pp/protocol/predict/trace_scheduler.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr size_t kMaxExternalFailures = 3;

bool has_symbols(const action::Trace& request) {
  return !std::ranges::all_of(request.symbolic, &std::vector<int64_t>::empty);
}

}  // namespace

void TraceScheduler::begin_step() {
  count_ = 0;
  polled_ = false;
  if (attempt_ && attempt_->guessed) attempt_.reset();
}

std::string TraceScheduler::obstacle(const StageEntry& entry, const StageInputs& inputs) const {
  if (!obstacle_.empty()) return obstacle_;
  return external_failures_.size() < kMaxExternalFailures ? entry.obstacle(inputs)
                                                          : external_failures_.back();
}

std::optional<Action> TraceScheduler::poll() {
  if (std::exchange(polled_, true) || !attempt_ || attempt_->guessed || attempt_->failure)
    return std::nullopt;
  return action::Collect{stage_, 0};
}

std::optional<Action> TraceScheduler::require(const std::shared_ptr<StageEntry>& entry,
                                              action::Trace request, bool real) {
  if (entry->traced(request.call)) return std::nullopt;
  if (attempt_) {
    // A trace that outlasts the deadline goes on beside the later steps.
    if (attempt_->failure || request.background || std::exchange(attempt_->awaited, true))
      return std::nullopt;
    return action::Collect{stage_, std::max(context_->deadline - seconds_now(), 0.0)};
  }
  const std::string reason = obstacle(*entry, request.call);
  if (!reason.empty() && context_->config.strict && !is_last_) {
    throw Error(cat("stage ", stage_, " cannot be planned: ", reason, " (PRESHAPE_STRICT is set)"));
  }
  if (!reason.empty() || !entry->may_trace(request.call)) return std::nullopt;
  // With fixed sizes, a trace would only show what the step has just sent.
  if (request.background && !has_symbols(request)) return std::nullopt;
  ++count_;
  polled_ = true;
  attempt_ = {std::move(request), entry, real};
  return attempt_->request;
}

std::optional<Action> TraceScheduler::start_on_guess(const std::shared_ptr<StageEntry>& entry,
                                                     action::Trace request) {
  const bool busy = attempt_ && (!attempt_->guessed || attempt_->request.call == request.call);
  if (busy || !obstacle(*entry, request.call).empty()) return std::nullopt;
  attempt_ = {.request = std::move(request), .entry = entry, .real = is_last_, .guessed = true};
  return attempt_->request;
}

bool TraceScheduler::settle_guess(const std::vector<StageInputs>& inputs) {
  if (!attempt_ || !std::exchange(attempt_->guessed, false)) return false;
  if (attempt_->inputs() != inputs.at(attempt_->request.microbatch)) {
    attempt_.reset();
    return false;
  }
  ++count_;
  if (const auto findings = std::exchange(attempt_->findings, nullptr)) {
    traced(*findings);
  } else if (auto failure = std::exchange(attempt_->failure, std::nullopt)) {
    failed(std::move(*failure));
  }
  return true;
}

void TraceScheduler::saw(const std::vector<StageInputs>& inputs) {
  if (!attempt_) return;
  attempt_->real = attempt_->real || std::ranges::count(inputs, attempt_->inputs()) > 0;
  if (attempt_->failure) accept_failure();
}

void TraceScheduler::traced(const Json& findings) {
  if (attempt_.value().guessed) {
    attempt_->findings = std::make_shared<Json>(findings);
    return;
  }
  const StageInputs inputs = attempt_->inputs();
  try {
    attempt_->entry->add_trace(inputs, make_case(inputs, findings));
  } catch (const Error& error) {
    return failed({error.what()});
  }
  attempt_.reset();
}

void TraceScheduler::failed(TraceFailure failure) {
  Attempt& attempt = attempt_.value();
  failure.reason = printable(failure.reason);
  if (!attempt.guessed && !failure.external && !failure.value_dependent &&
      has_symbols(attempt.request)) {
    fixed_sizes_ = true;
    attempt_.reset();
    return log::debug(cat("stage ", stage_, " cannot be traced with symbols: ", failure.reason));
  }
  attempt.real = attempt.real || failure.external || context_->config.strict;
  attempt.failure = std::move(failure);
  if (attempt.real && !attempt.guessed) accept_failure();
}

void TraceScheduler::accept_failure() {
  const Attempt attempt = *std::exchange(attempt_, std::nullopt);
  if (!attempt.real) return;
  const auto& [reason, value_dependent, external] = *attempt.failure;
  if (external) {
    external_failures_.push_back(reason);
    if (external_failures_.size() < kMaxExternalFailures) return log::debug(reason);
  } else {
    attempt.entry->add_obstacle(attempt.inputs(), reason, value_dependent);
  }
  if (is_last_ || context_->config.strict) return;
  log::info(
      cat("stage ", stage_, " cannot be traced, so its outputs are learnt as it runs: ", reason));
}

}  // namespace preshape
