#include "pp/startup.h"

#include <algorithm>

#include "pp/protocol/guard.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

constexpr size_t kMaxKnown = 4096;

Call call_of(const Microbatch& microbatch) {
  Call call{signature_of(microbatch.inputs)};
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    call.tensors[i].name = cat("argument ", i);
    call.tensors[i].gradient = false;
  }
  return call;
}

/// Throws the same Error on every rank if their terms do not fit together.
void check_terms(const std::vector<Json>& all) {
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const std::string& error = all[rank].at("error").string();
    if (!error.empty()) throw Error(cat("rank ", rank, ": ", error));
  }
  for (size_t rank = 0; rank < all.size(); ++rank) {
    const std::string& step = all[rank].at("step").string();
    if (step != all[0].at("step").string()) {
      throw Error(
          cat("rank 0 runs ", all[0].at("step").string(), ", but rank ", rank, " runs ", step));
    }
    for (const Json& tied : all[rank].at("tied").array()) {
      const auto same = [text = tied.dump()](const Json& other) { return other.dump() == text; };
      for (const int64_t peer : tied.array().at(0).integers()) {
        if (std::ranges::any_of(all.at(peer).at("tied").array(), same)) continue;
        throw Error(cat("rank ", rank, " has the tied parameter ",
                        printable(tied.array().at(1).string()), ", but rank ", peer, " does not"));
      }
    }
  }
}

}  // namespace

Startup::Startup(Group& group, const Stage& stage, Schedule schedule, const Settings& settings)
    : group_(group),
      stage_(stage),
      schedule_(schedule),
      settings_(settings),
      on_(settings.activation == Activation::kOn || settings.activation == Activation::kShadow) {
  std::optional<Plan> plan = stage.plan;
  try {
    if (!plan && !settings.plan.empty()) plan = load_plan(settings.plan);
    if (plan && std::ssize(plan->stages) != group.size()) {
      throw Error(cat("the plan has ", plan->stages.size(), " stages, but the job has ",
                      group.size(), " ranks"));
    }
    if (plan) tied_ = TiedWeights(plan->tied, stage, group.rank());
  } catch (const Error& error) {
    error_ = error.what();
  }
  if (on_) {
    const std::vector<int64_t> ranks = one_stage_each(group.size());
    agreement_.emplace(
        preshape::Pipeline{ranks, group.rank(), ranks, settings, std::move(plan), error_});
  }
}

void Startup::bind(Agreement::Shapes shapes) {
  if (agreement_) agreement_->bind(std::move(shapes));
}

void Startup::evict() {
  if (agreement_) agreement_->evict();
}

std::vector<std::string> Startup::exchange(const std::string& message, Recorder& recorder) {
  std::vector<std::string> messages;
  recorder.phase("agreement", [&] {
    messages = group_.exchange(terms_.set("message", message).dump(), "agreement");
  });
  std::vector<Json> all;
  for (std::string& text : messages)
    text = all.emplace_back(Json::parse(text)).at("message").string();
  check_terms(all);
  kinds_.assign(terms_.at("inputs").array().size(), recorder.record.training ? "train" : "eval");
  for (size_t m = 0; m < kinds_.size(); ++m) {
    for (const Json& terms : all) kinds_[m] += terms.at("inputs").array().at(m).string();
    kinds_[m] = digest(kinds_[m]);
  }
  return messages;
}

void Startup::agree(std::vector<Call> calls, Recorder& recorder) {
  const bool training = recorder.record.training;
  const auto microbatches = static_cast<int64_t>(calls.size());
  if (std::ranges::count(calls, calls[0]) == microbatches) calls.resize(1);
  StageStep local{group_.rank(), std::move(calls)};
  const bool needs_trace =
      !stage_.plan && settings_.plan.empty() && group_.rank() + 1 < group_.size();
  recorder.phase("cache", [&] {
    if (needs_trace && stage_.trace && stage_.key) {
      local.key = stage_.key();
      local.key->label =
          cat("stage ", group_.rank(), " of ", group_.size(), " (", local.key->label, ')');
    } else if (needs_trace) {
      local.refusal = "it has no plan; give it one, or set PRESHAPE_PLAN";
    }
    agreement_->begin({training, microbatches, {std::move(local)}});
  });
  using Action = Agreement::Action;
  for (Action action; (action = agreement_->next()) != Action::kDone;) {
    if (action == Action::kExchange) {
      agreement_->absorb(exchange(agreement_->message(), recorder));
      continue;
    }
    ++recorder.record.traces;
    recorder.phase("capture", [&] {
      try {
        agreement_->traced(stage_.trace(agreement_->request()));
      } catch (const std::exception& error) {
        agreement_->trace_failed(message_of(error));
      }
    });
  }
  const Verdict verdict = agreement_->verdict();
  recorder.record.cache = verdict.cache;
  if (!verdict.planned) return agreement_.reset();
  if (!verdict.first || group_.rank() != 0) return;
  const double waited = recorder.now() - recorder.record.start;
  log::info(cat(agreement_->summary(), " (", std::llround(waited * 1e3), " ms)"));
  if (training && !settings_.save_plan.empty()) {
    write_file(settings_.save_plan, to_json(agreement_->plan()).pretty());
  }
}

std::vector<Boundaries> Startup::planned(size_t microbatches) const {
  std::vector<Boundaries> found(microbatches);
  const int rank = group_.rank();
  for (int64_t m = 0; m < std::ssize(found); ++m) {
    if (rank > 0) found[m].received = agreement_->boundary(rank - 1, m);
    if (rank + 1 < group_.size()) found[m].sent = agreement_->boundary(rank, m);
  }
  return found;
}

std::vector<Boundaries> Startup::probed(const std::vector<Microbatch>& batch, Recorder& recorder) {
  if (known_.size() > kMaxKnown) known_.clear();
  std::vector<Boundaries> found;
  for (size_t m = 0; m < batch.size(); ++m) {
    if (!known_.contains(kinds_[m])) {
      recorder.phase("probe",
                     [&] { known_[kinds_[m]] = warmup_round(group_, stage_, batch[m].inputs); });
      recorder.record.probe_forwards += group_.rank() + 1 < group_.size() ? 1 : 0;
    }
    found.push_back(known_.at(kinds_[m]));
  }
  return found;
}

std::vector<Boundaries> Startup::prepare(const std::vector<Microbatch>& batch, Recorder& recorder) {
  StepRecord& record = recorder.record;
  std::vector<Call> calls;
  Json::Array inputs;
  for (const Microbatch& microbatch : batch) {
    inputs.emplace_back(digest(to_json(calls.emplace_back(call_of(microbatch))).dump()));
  }
  const char* kind = schedule_ == Schedule::kGPipe ? "a GPipe step" : "a 1F1B step";
  terms_ = Json::Object{{"error", error_},
                        {"step", cat(record.training ? kind : "an evaluation", " of ", batch.size(),
                                     " microbatches with preshape ", on_ ? "on" : "off")},
                        {"tied", tied_.terms()},
                        {"inputs", std::move(inputs)}};
  kinds_.clear();
  if (agreement_) agree(std::move(calls), recorder);
  const bool shadow = agreement_ && agreement_->verdict().shadow;
  const bool needs_round = !agreement_ || shadow;
  if (needs_round && kinds_.empty()) exchange("", recorder);
  record.mode = !on_ ? "stock" : !agreement_ ? "fallback" : shadow ? "shadow" : "planned";
  record.own_seconds = recorder.now() - record.start;
  for (const Span& span : record.spans) {
    if (span.phase == "agreement") record.own_seconds -= span.seconds;
  }
  if (record.step == 1) {
    recorder.phase("connect", [&] {
      group_.connect(connection_order(one_stage_each(group_.size()), group_.rank()));
      group_.connect(tied_.links());
    });
  }
  if (!needs_round) return planned(batch.size());

  const double start = recorder.now();
  std::vector<Boundaries> found = probed(batch, recorder);
  if (shadow) {
    const std::vector<Boundaries> expected = planned(batch.size());
    std::optional<std::string> mismatch;
    for (size_t m = 0; m < batch.size() && !mismatch; ++m) {
      mismatch = check_outputs(group_.rank(), expected[m].sent, found[m].sent);
    }
    if (mismatch) log::warn(cat("shadow: ", *mismatch));
    record.shadow = Json::Object{{"agrees", !mismatch}, {"saved_seconds", recorder.now() - start}};
  }
  return found;
}

}  // namespace preshape::pp
