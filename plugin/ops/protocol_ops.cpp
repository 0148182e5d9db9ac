// pp/protocol for Python. Structured values cross as JSON text.
#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "plugin/ops/library.h"
#include "pp/protocol/agreement.h"
#include "pp/protocol/channel.h"
#include "pp/protocol/guard.h"
#include "pp/protocol/links.h"
#include "pp/protocol/report.h"
#include "shape_infer/support/text.h"

namespace preshape::ops {
namespace {

struct Session {
  Agreement agreement;
  std::shared_ptr<Channel> channel;
  int64_t microbatches = 0;
};

Handles<Channel> channels;
Handles<Session> sessions;

Overrides overrides_from(const Json& json) {
  Overrides overrides;
  for (const auto& [name, value] : json.object()) overrides[name] = value.string();
  return overrides;
}

std::string activation(const std::string& overrides) {
  constexpr std::array kNames = {"off", "on", "shadow", "measure"};
  return kNames.at(static_cast<size_t>(read_activation(overrides_from(Json::parse(overrides)))));
}

std::string settings(const std::string& overrides) {
  const Settings read = read_settings(overrides_from(Json::parse(overrides)));
  constexpr std::array kPriming = {"auto", "always", "never"};
  return Json(Json::Object{{"has_plan", !read.plan.empty()},
                           {"save_plan", read.save_plan.string()},
                           {"report", read.report.string()},
                           {"strict", read.strict},
                           {"prime", kPriming.at(static_cast<size_t>(read.prime))}})
      .dump();
}

int64_t channel_open(const std::vector<int64_t>& members, int64_t rank, double timeout) {
  return channels.add(std::make_shared<Channel>(members, rank, timeout));
}

void channel_close(int64_t handle) { channels.remove(handle); }

void channel_vote(int64_t handle, int64_t bits, const std::string& phase) {
  channels.at(handle)->begin(cat(bits), phase);
}

int64_t channel_unanimous(int64_t handle) {
  uint64_t bits = INT64_MAX;
  for (const std::string& text : channels.at(handle)->messages()) {
    bits &= static_cast<uint64_t>(Json::parse(text).integer());
  }
  return static_cast<int64_t>(bits);
}

void channel_check(int64_t handle) { channels.at(handle)->begin_check(); }

void channel_abort(int64_t handle, const std::string& reason) {
  channels.at(handle)->begin_abort(reason);
}

/// The operation is a StoreCall::Op, or -1 at the end.
std::tuple<int64_t, std::string, std::string> channel_next(int64_t handle, bool replied,
                                                           const std::string& reply) {
  auto call = channels.at(handle)->next(replied ? StoreReply(reply) : std::nullopt);
  if (!call) return {-1, "", ""};
  return {static_cast<int64_t>(call->op), std::move(call->key), std::move(call->value)};
}

int64_t agreement_open(int64_t channel, const std::string& text) {
  const Json json = Json::parse(text);
  Pipeline pipeline{json.at("stage_ranks").integers(), json.at("rank").integer(),
                    json.at("members").integers(),
                    read_settings(overrides_from(json.at("overrides")))};
  if (!json.at("plan").is_null()) {
    pipeline.plan = plan_from_json(Json::parse(json.at("plan").string()));
  }
  return sessions.add(
      std::make_shared<Session>(Session{Agreement(std::move(pipeline)), channels.at(channel)}));
}

void agreement_close(int64_t handle) { sessions.remove(handle); }

void agreement_bind(int64_t handle, const std::string& text) {
  const Json json = Json::parse(text);
  Agreement::Shapes shapes;
  for (const Json& microbatch : json.array()) {
    shapes.emplace_back();
    for (const Json& shape : microbatch.array()) shapes.back().push_back(shape.integers());
  }
  sessions.at(handle)->agreement.bind(std::move(shapes));
}

StageStep stage_step_from(const Json& json) {
  StageStep stage{json.at("index").integer(), {}, std::nullopt, json.at("refusal").string()};
  for (const Json& call : json.at("given").array()) stage.given.push_back(call_from_json(call));
  if (const Json* key = json.find("key")) {
    stage.key = CacheKey{key->at("label").string(), {}};
    for (const auto& [name, value] : key->at("parts").object()) {
      stage.key->parts.push_back({name, digest(value.string())});
    }
  }
  return stage;
}

void agreement_begin(int64_t handle, const std::string& text) {
  const Json json = Json::parse(text);
  Session& session = *sessions.at(handle);
  Step step{json.at("training").boolean(),
            json.at("microbatches").integer(),
            {},
            json.at("shared").boolean(),
            json.at("primes").boolean()};
  session.microbatches = step.microbatches;
  for (const Json& stage : json.at("stages").array()) {
    step.stages.push_back(stage_step_from(stage));
  }
  session.agreement.begin(std::move(step));
}

/// Empty if a round has begun on the channel, else {"trace": ...} or {"verdict": ...}.
std::string agreement_next(int64_t handle) {
  Session& session = *sessions.at(handle);
  const Agreement::Action action = session.agreement.next();
  if (action == Agreement::Action::kExchange) {
    session.channel->begin(session.agreement.message(), "agreement on shapes");
    return "";
  }
  if (action == Agreement::Action::kTrace) {
    const TraceRequest& request = session.agreement.request();
    Json::Array symbolic;
    for (const auto& dimensions : request.symbolic) symbolic.push_back(Json::array_of(dimensions));
    Json trace = to_json(request.call).set("stage", request.stage).set("symbolic", symbolic);
    return Json().set("trace", std::move(trace)).dump();
  }
  const Verdict& verdict = session.agreement.verdict();
  return Json()
      .set("verdict", Json::Object{{"planned", verdict.planned},
                                   {"shadow", verdict.shadow},
                                   {"first", verdict.first},
                                   {"changed", verdict.changed},
                                   {"shared", verdict.shared},
                                   {"primes", verdict.primes},
                                   {"cache", verdict.cache}})
      .dump();
}

void agreement_absorb(int64_t handle) {
  Session& session = *sessions.at(handle);
  session.agreement.absorb(session.channel->messages());
}

void agreement_traced(int64_t handle, const std::string& findings) {
  sessions.at(handle)->agreement.traced(Json::parse(findings));
}

void agreement_trace_failed(int64_t handle, const std::string& reason) {
  sessions.at(handle)->agreement.trace_failed(reason);
}

void agreement_fall_back(int64_t handle, const std::string& reason) {
  sessions.at(handle)->agreement.fall_back(reason, false);
}

/// One line for each microbatch: the signature of the outputs of `stage`.
std::string agreement_boundary(int64_t handle, int64_t stage) {
  const Session& session = *sessions.at(handle);
  std::vector<std::string> lines;
  const Signature* last = nullptr;
  for (int64_t m = 0; m < session.microbatches; ++m) {
    const Signature* signature = &session.agreement.boundary(stage, m);
    lines.push_back(signature == last ? lines.back() : to_json(*signature).dump());
    last = signature;
  }
  return join(lines, "\n");
}

std::string agreement_summary(int64_t handle) { return sessions.at(handle)->agreement.summary(); }

void agreement_evict(int64_t handle) { sessions.at(handle)->agreement.evict(); }

std::string agreement_plan(int64_t handle) {
  return to_json(sessions.at(handle)->agreement.plan()).pretty();
}

std::string agreement_save(int64_t handle) { return sessions.at(handle)->agreement.save().dump(); }

/// Returns the plan that the checkpointed job was given, or nothing.
std::string agreement_restore(const std::string& text, const std::string& overrides) {
  const Json state = Json::parse(text);
  Agreement::restore(state, read_settings(overrides_from(Json::parse(overrides))));
  return state.at("plan").is_null() ? "" : to_json(plan_from_json(state.at("plan"))).dump();
}

/// Empty if the transfer is safe.
std::string guard(int64_t stage, const std::string& planned, const std::string& actual) {
  return check_outputs(stage, signature_from_json(Json::parse(planned)),
                       signature_from_json(Json::parse(actual)))
      .value_or("");
}

/// Pairs of a peer and whether to send.
std::vector<int64_t> links(const std::vector<int64_t>& stage_ranks, int64_t rank) {
  std::vector<int64_t> flat;
  for (const Transfer& transfer : connection_order(stage_ranks, rank)) {
    flat.insert(flat.end(), {transfer.peer, transfer.send ? 1 : 0});
  }
  return flat;
}

void report(const std::string& folder, const std::string& record) {
  append_report(folder, step_record_from_json(Json::parse(record)));
}

}  // namespace

PRESHAPE_OP(activation, "(str overrides) -> str")
PRESHAPE_OP(settings, "(str overrides) -> str")
PRESHAPE_OP(channel_open, "(int[] members, int rank, float timeout) -> int")
PRESHAPE_OP(channel_close, "(int channel) -> ()")
PRESHAPE_OP(channel_vote, "(int channel, int bits, str phase) -> ()")
PRESHAPE_OP(channel_unanimous, "(int channel) -> int")
PRESHAPE_OP(channel_check, "(int channel) -> ()")
PRESHAPE_OP(channel_abort, "(int channel, str reason) -> ()")
PRESHAPE_OP(channel_next, "(int channel, bool replied, str reply) -> (int, str, str)")
PRESHAPE_OP(agreement_open, "(int channel, str pipeline) -> int")
PRESHAPE_OP(agreement_close, "(int agreement) -> ()")
PRESHAPE_OP(agreement_bind, "(int agreement, str shapes) -> ()")
PRESHAPE_OP(agreement_begin, "(int agreement, str step) -> ()")
PRESHAPE_OP(agreement_next, "(int agreement) -> str")
PRESHAPE_OP(agreement_absorb, "(int agreement) -> ()")
PRESHAPE_OP(agreement_traced, "(int agreement, str findings) -> ()")
PRESHAPE_OP(agreement_trace_failed, "(int agreement, str reason) -> ()")
PRESHAPE_OP(agreement_fall_back, "(int agreement, str reason) -> ()")
PRESHAPE_OP(agreement_boundary, "(int agreement, int stage) -> str")
PRESHAPE_OP(agreement_summary, "(int agreement) -> str")
PRESHAPE_OP(agreement_evict, "(int agreement) -> ()")
PRESHAPE_OP(agreement_plan, "(int agreement) -> str")
PRESHAPE_OP(agreement_save, "(int agreement) -> str")
PRESHAPE_OP(agreement_restore, "(str state, str overrides) -> str")
PRESHAPE_OP(guard, "(int stage, str planned, str actual) -> str")
PRESHAPE_OP(links, "(int[] stage_ranks, int rank) -> int[]")
PRESHAPE_OP(report, "(str folder, str record) -> ()")

}  // namespace preshape::ops
