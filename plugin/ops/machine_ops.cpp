// One operator for each method of the step machine. preshape/_core/machine.py is the other side.
//
// An operator that pursues a goal returns {"action": name, ...} until the goal is reached, and then
// its result. All texts are JSON, as pp/protocol/json.h writes it.
#include "plugin/ops/machine_ops.h"

#include <algorithm>

#include "plugin/ops/operator.h"
#include "pp/protocol/json.h"
#include "pp/protocol/link/connection_order.h"
#include "pp/protocol/report/record_queue.h"
#include "shape_infer/support/log.h"

namespace preshape {

namespace action {
PRESHAPE_JSON_FIELDS(Describe, stage)
PRESHAPE_JSON_FIELDS(Trace, stage, microbatch, received, symbolic, background)
PRESHAPE_JSON_FIELDS(Collect, stage, seconds)
PRESHAPE_JSON_FIELDS(Compare, text)
PRESHAPE_JSON_FIELDS(CompileHint, stage, dynamic, reads_ranges)
PRESHAPE_JSON_FIELDS(Prime, stage, microbatch, received, integers, uses_sample, replaces_probe,
                     forced, with_replicas, restores)
}  // namespace action

namespace ops {
namespace {

/// The class in preshape/_core/actions.py for each alternative of Action, in order.
constexpr std::array kActionNames = {"Wait",    "Describe",    "Trace", "Collect",       "Connect",
                                     "Compare", "CompileHint", "Prime", "FinishPriming", "Restore"};
static_assert(kActionNames.size() == std::variant_size_v<Action>);

Handles<OpenMachine>& machines() {
  static auto* const all = new Handles<OpenMachine>;
  return *all;
}

Handles<CompileHistory>& histories() {
  static auto* const all = new Handles<CompileHistory>;
  return *all;
}

std::string action_text(const Action& action) {
  Json json = {{"action", kActionNames.at(action.index())}};
  const auto add_fields = [&]<typename Kind>(const Kind& each) {
    if constexpr (!std::is_empty_v<Kind> && !std::is_same_v<Kind, action::Wait>) json.update(each);
  };
  std::visit(add_fields, action);
  return one_line(json);
}

/// The result is empty if the tensors travel exactly as the host expects.
std::string crossing_text(const Crossing& crossing, bool as_given = true) {
  const auto as_is = [](Route route) { return route == Route::kAsIs; };
  const bool expected = as_given && crossing.actual.nesting.empty() &&
                        std::ranges::all_of(crossing.routes, as_is) &&
                        same_types({crossing.posted}, crossing.actual);
  return expected ? "" : one_line(crossing);
}

Hop hop_of(int64_t stage, bool backward, int64_t microbatch) {
  return {stage, backward ? Direction::kBackward : Direction::kForward, microbatch};
}

Step parse_step(const std::string& text) {
  const Json json = parse_json(text);
  Step step{.training = json.at("training").get<bool>(),
            .microbatches = json.at("microbatches").get<int64_t>(),
            .captured = json.at("captured").get<bool>(),
            .stock_probes = json.at("stock_probes").get<bool>(),
            .told_probe = json.at("told_probe").get<std::optional<bool>>(),
            .prime_obstacle = json.at("prime_obstacle").get<std::string>(),
            .obstacle = json.at("obstacle").get<std::string>()};
  for (const Json& each : json.at("stages")) {
    StageStep& stage = step.stages.emplace_back(
        StageStep{.index = each.at("index").get<int64_t>(),
                  .given = each.at("given").get<std::vector<StageInputs>>(),
                  .condition = each.at("condition").get<int64_t>(),
                  .declared = each.at("declared").get<std::optional<Signature>>(),
                  .stock_outputs = each.at("stock_outputs").get<std::optional<Signature>>(),
                  .history = histories().at(each.at("history").get<int64_t>()),
                  .slow_at_first = each.at("slow_at_first").get<bool>(),
                  .compiled = each.at("compiled").get<bool>(),
                  .lazy = each.at("lazy").get<bool>(),
                  .sample = each.at("sample").get<std::optional<Signature>>()});
    stage.history->compilations.dynamism = each.at("dynamism").get<Dynamism>();
  }
  return step;
}

std::string activation(const std::string& overrides) {
  return Json(read_activation(parse_json(overrides).get<Overrides>())).get<std::string>();
}

std::string settings(const std::string& overrides) {
  const Settings read = read_settings(parse_json(overrides).get<Overrides>());
  return one_line({{"activation", read.activation},
                   {"has_plan", !read.plan.empty()},
                   {"report", read.report.string()},
                   {"strict", read.strict},
                   {"forces_priming", read.prime == Priming::kAlways},
                   {"cache_dir", read.cache_dir.string()},
                   {"bundle", read.bundle.string()},
                   {"varying_dims", read.varying_dims}});
}

int64_t promises_priming(const std::string& overrides, const std::string& step) {
  const Priming setting = read_settings(parse_json(overrides).get<Overrides>()).prime;
  return PrimeFacts::of(parse_step(step), setting).promises_priming() ? 1 : 0;
}

/// Logs the line only if the user has left the choice open.
void advise_priming(const std::string& overrides, double first_seconds, double second_seconds,
                    int64_t ranks, const std::string& obstacle) {
  if (read_settings(parse_json(overrides).get<Overrides>()).prime == Priming::kAuto)
    log::info(priming_advice(first_seconds, second_seconds, ranks, obstacle));
}

int64_t history_open() { return histories().add(std::make_shared<CompileHistory>()); }
void history_close(int64_t handle) { histories().remove(handle); }

int64_t machine_open(int64_t links, const std::string& text) {
  const Json json = parse_json(text);
  Setup setup{.stage_ranks = json.at("stage_ranks").get<std::vector<int64_t>>(),
              .settings = read_settings(json.at("overrides").get<Overrides>()),
              .schedule = "a schedule",
              .obstacle = json.at("obstacle").get<std::string>(),
              .allows_headers = json.at("allows_headers").get<bool>(),
              .compiles = json.at("compiles").get<bool>(),
              .timeout_seconds = json.at("timeout").get<double>(),
              .rehearsed_stage = json.at("rehearsed_stage").get<std::optional<int64_t>>(),
              .late_inputs = json.at("late_inputs").get<bool>()};
  if (!json.at("plan").is_null()) setup.plan = parse_plan(json.at("plan").get<std::string>());
  const auto open = std::make_shared<OpenMachine>(networks().at(links), std::move(setup));
  if (const auto stage = open->machine.setup().rehearsed_stage)
    open->neighbours.emplace(open->machine, open->network->links(), *stage);
  return machines().add(open);
}

void machine_close(int64_t handle) { machines().remove(handle); }

void machine_set_timeout(int64_t handle, double seconds) {
  Locked(handle)->machine.set_timeout(seconds);
}

std::string machine_join(int64_t handle) {
  const Locked open(handle);
  const auto action = open->machine.pursue(Goal::kJoined);
  return action ? action_text(*action) : std::string(mode_name(open->machine.mode()));
}

void machine_bind(int64_t handle, const std::string& shapes) {
  Locked(handle)->machine.bind(parse_json(shapes).get<std::vector<Shapes>>());
}

/// The result is "carries" if preshape moves the step's tensors, and else empty.
std::string machine_start(int64_t handle) {
  const Locked open(handle);
  if (const auto action = open->machine.pursue(Goal::kReady)) return action_text(*action);
  return open->machine.carries() ? "carries" : "";
}

/// Also makes the first call of machine_start.
std::string machine_begin(int64_t handle, const std::string& step) {
  {
    const Locked open(handle);
    if (step != open->step.first) open->step = {step, parse_step(step)};
    open->machine.begin(open->step.second);
  }
  return machine_start(handle);
}

void machine_give(int64_t handle, int64_t microbatch, const std::string& given) {
  Locked(handle)->machine.give(microbatch, parse_json(given).get<StageInputs>());
}

/// The result is a list of StepMachine::receives_alike() and the tensors.
std::string machine_receives(int64_t handle, int64_t stage, bool backward, int64_t microbatch) {
  const Locked open(handle);
  const Hop hop = hop_of(stage, backward, microbatch);
  if (const auto action = open->machine.pursue(Goal::kReceives, hop)) return action_text(*action);
  const Signature& tensors = open->machine.receives(hop);
  auto& [text, last] = open->receives;
  if (text.empty() || tensors != last) open->receives = {one_line(tensors), tensors};
  return (open->machine.receives_alike(hop) ? "[true," : "[false,") + text + ']';
}

std::string machine_arrival(int64_t handle, int64_t stage, bool backward, int64_t microbatch) {
  const Locked open(handle);
  const Hop hop = hop_of(stage, backward, microbatch);
  const auto action = open->machine.pursue(Goal::kArrival, hop);
  return action ? action_text(*action) : crossing_text(open->machine.arrival(hop));
}

std::string machine_send(int64_t handle, int64_t stage, bool backward, int64_t microbatch,
                         const std::string& text) {
  const Locked open(handle);
  if (text != open->sent.first) open->sent = {text, parse_json(text).get<Payload>()};
  const Payload& payload = open->sent.second;
  const Crossing& crossing = open->machine.send(hop_of(stage, backward, microbatch), payload);
  // Under a promise, a gradient may come back for an output that needs none.
  return crossing_text(crossing, same_types(payload, crossing.actual));
}

void machine_send_out_of_band(int64_t handle, int64_t stage, bool backward, int64_t microbatch,
                              const ByteTensor& bytes) {
  const std::span memory = bytes.memory();
  Locked(handle)->machine.send_out_of_band(hop_of(stage, backward, microbatch),
                                           {memory.data(), memory.size()});
}

void machine_take_out_of_band(int64_t handle, int64_t stage, bool backward, int64_t microbatch,
                              const ByteTensor& bytes) {
  const std::span memory = bytes.memory();
  const std::string data =
      Locked(handle)->machine.take_out_of_band(hop_of(stage, backward, microbatch));
  if (data.size() != memory.size()) {
    throw Error(cat("a correction has ", data.size(), " bytes, but its note says ", memory.size()));
  }
  std::ranges::copy(data, memory.begin());
}

std::string machine_finish(int64_t handle) {
  const Locked open(handle);
  if (const auto action = open->machine.pursue(Goal::kFinished)) return action_text(*action);
  open->network->flush();
  return "";
}

void machine_abandon(int64_t handle) { Locked(handle)->machine.abandon(); }

void machine_described(int64_t handle, int64_t stage, const std::string& text) {
  const Json json = parse_json(text);
  std::optional<CacheKey> key;
  if (json.contains("label")) {
    key = CacheKey{json.at("label").get<std::string>(), {}};
    for (const Json& part : json.at("parts")) {
      key->parts.push_back({part.at(0).get<std::string>(), part.at(1).get<std::string>()});
    }
  }
  std::optional<BoundTensor> embedding;
  get_if_present(json, "embedding", embedding);
  Locked(handle)->machine.forecaster(stage).described(
      std::move(key), json.at("obstacle").get<std::string>(), std::move(embedding));
}

void machine_traced(int64_t handle, int64_t stage, const std::string& text) {
  const Locked open(handle);
  TraceScheduler& traces = open->machine.forecaster(stage).traces();
  const Json json = parse_json(text);
  if (!json.contains("failure")) return traces.traced(json);
  traces.failed({json.at("failure").get<std::string>(), json.value("value_dependent", false),
                 json.value("external", false)});
}

void machine_compared(int64_t handle, const std::vector<std::string>& texts) {
  Locked(handle)->machine.priming().compared(texts);
}

void machine_guess(int64_t handle, const std::string& outputs) {
  Locked(handle)->machine.priming().guess(parse_json(outputs).get<Payload>());
}

void machine_primed(int64_t handle, const std::string& outputs,
                    const std::vector<int64_t>& integers) {
  Locked(handle)->machine.priming().primed(parse_json(outputs).get<std::optional<Payload>>(),
                                           integers);
}

void machine_examined(int64_t handle, bool changed, bool restorable) {
  Locked(handle)->machine.priming().examined(changed, restorable);
}

void machine_saw_ranges(int64_t handle, int64_t stage, const std::string& ranges) {
  Locked(handle)->machine.dynamic_dims(stage).saw_ranges(
      parse_json(ranges).get<std::vector<ValueRange>>());
}

void machine_probed(int64_t handle, double seconds, double own_seconds) {
  Locked(handle)->machine.shadow().probed(seconds, own_seconds);
}

std::string machine_plan(int64_t handle) { return plan_text(Locked(handle)->machine.plan()); }

std::string machine_checkpoint(int64_t handle) {
  return checkpoint_text(Locked(handle)->machine.checkpoint());
}

void machine_restore(int64_t handle, const std::string& checkpoint) {
  Locked(handle)->machine.restore(parse_checkpoint(checkpoint));
}

/// Checks a checkpoint, and returns the plan that its job was given, or an empty text.
std::string checkpoint_plan(const std::string& text) {
  const Checkpoint checkpoint = parse_checkpoint(text);
  return checkpoint.plan ? plan_text(*checkpoint.plan) : "";
}

/// The machine, unless its handle is 0, completes the record. With no folder, nothing is queued.
int64_t record_add(int64_t handle, const std::string& folder, const std::string& text, bool timed) {
  StepRecord record = parse_record(text);
  if (handle != 0) record = Locked(handle)->machine.complete(std::move(record));
  return folder.empty() ? 0 : RecordQueue::instance().add(folder, std::move(record), timed);
}

void record_set_device_seconds(int64_t ticket, double seconds) {
  RecordQueue::instance().set_device_seconds(ticket, seconds);
}

/// Returns pairs of a peer and whether to send.
std::vector<int64_t> connection_order(const std::vector<int64_t>& stage_ranks, int64_t rank) {
  std::vector<int64_t> flat;
  for (const Transfer& transfer : preshape::connection_order(stage_ranks, rank)) {
    flat.insert(flat.end(), {transfer.peer, transfer.send ? 1 : 0});
  }
  return flat;
}

}  // namespace

Locked::Locked(int64_t handle) : open_(machines().at(handle)), lock_(open_->mutex) {}

#define PRESHAPE_HOP "(int machine, int stage, bool backward, int microbatch"
PRESHAPE_OP(activation, "(str overrides) -> str")
PRESHAPE_OP(settings, "(str overrides) -> str")
PRESHAPE_OP(promises_priming, "(str overrides, str step) -> int")
PRESHAPE_OP(advise_priming, "(str overrides, float first, float second, int ranks, str why) -> ()")
PRESHAPE_OP(history_open, "() -> int")
PRESHAPE_OP(history_close, "(int history) -> ()")
PRESHAPE_OP(machine_open, "(int links, str setup) -> int")
PRESHAPE_OP(machine_close, "(int machine) -> ()")
PRESHAPE_OP(machine_set_timeout, "(int machine, float seconds) -> ()")
PRESHAPE_OP(machine_join, "(int machine) -> str")
PRESHAPE_OP(machine_bind, "(int machine, str shapes) -> ()")
PRESHAPE_OP(machine_begin, "(int machine, str step) -> str")
PRESHAPE_OP(machine_start, "(int machine) -> str")
PRESHAPE_OP(machine_give, "(int machine, int microbatch, str given) -> ()")
PRESHAPE_OP(machine_receives, PRESHAPE_HOP ") -> str")
PRESHAPE_OP(machine_arrival, PRESHAPE_HOP ") -> str")
PRESHAPE_OP(machine_send, PRESHAPE_HOP ", str payload) -> str")
PRESHAPE_OP(machine_send_out_of_band, PRESHAPE_HOP ", Tensor bytes) -> ()")
PRESHAPE_OP(machine_take_out_of_band, PRESHAPE_HOP ", Tensor(a!) bytes) -> ()")
PRESHAPE_OP(machine_finish, "(int machine) -> str")
PRESHAPE_OP(machine_abandon, "(int machine) -> ()")
PRESHAPE_OP(machine_described, "(int machine, int stage, str key) -> ()")
PRESHAPE_OP(machine_traced, "(int machine, int stage, str findings) -> ()")
PRESHAPE_OP(machine_compared, "(int machine, str[] texts) -> ()")
PRESHAPE_OP(machine_guess, "(int machine, str outputs) -> ()")
PRESHAPE_OP(machine_primed, "(int machine, str outputs, int[] integers) -> ()")
PRESHAPE_OP(machine_examined, "(int machine, bool changed, bool restorable) -> ()")
PRESHAPE_OP(machine_saw_ranges, "(int machine, int stage, str ranges) -> ()")
PRESHAPE_OP(machine_probed, "(int machine, float seconds, float own_seconds) -> ()")
PRESHAPE_OP(machine_plan, "(int machine) -> str")
PRESHAPE_OP(machine_checkpoint, "(int machine) -> str")
PRESHAPE_OP(machine_restore, "(int machine, str checkpoint) -> ()")
PRESHAPE_OP(checkpoint_plan, "(str checkpoint) -> str")
PRESHAPE_OP(record_add, "(int machine, str folder, str record, bool timed) -> int")
PRESHAPE_OP(record_set_device_seconds, "(int ticket, float seconds) -> ()")
PRESHAPE_OP(connection_order, "(int[] stage_ranks, int rank) -> int[]")

}  // namespace ops
}  // namespace preshape
