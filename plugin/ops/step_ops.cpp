// The step machine for Python. preshape/_runtime/machine.py is the other side.
#include <algorithm>

#include "plugin/ops/link_ops.h"
#include "plugin/ops/operator.h"
#include "plugin/ops/words.h"
#include "pp/protocol/links.h"
#include "pp/protocol/understudy.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape::ops {
namespace {

struct Session {
  Session(std::shared_ptr<ControlNetwork> network, Setup setup)
      : network(std::move(network)),
        machine({this->network, &this->network->links()}, std::move(setup)) {}

  std::shared_ptr<ControlNetwork> network;
  /// A schedule may run a backward on a second thread.
  std::mutex mutex;
  StepMachine machine;
  std::optional<Understudy> understudy;
};

Handles<Session>& sessions() {
  static auto* const all = new Handles<Session>;
  return *all;
}

/// Requests below kBegin are the Goals.
enum class Request : uint8_t { kBegin = 5, kSend, kAbandon, kBind, kTimeout };

int64_t activation(const std::string& overrides) {
  return static_cast<int64_t>(read_activation(parse_json(overrides).get<Overrides>()));
}

std::string settings(const std::string& overrides) {
  const Settings read = read_settings(parse_json(overrides).get<Overrides>());
  return one_line({{"activation", static_cast<int64_t>(read.activation)},
                   {"prime", static_cast<int64_t>(read.prime)},
                   {"has_plan", !read.plan.empty()},
                   {"report", read.report.string()},
                   {"strict", read.strict},
                   {"cache_dir", read.cache_dir.string()},
                   {"bundle", read.bundle.string()},
                   {"varying_dims", read.varying_dims}});
}

int64_t machine_open(int64_t links, const std::string& text) {
  const Json json = parse_json(text);
  Setup setup{.stage_ranks = json.at("stage_ranks").get<std::vector<int64_t>>(),
              .settings = read_settings(json.at("overrides").get<Overrides>()),
              .schedule = json.at("schedule").get<std::string>(),
              .obstacle = json.at("obstacle").get<std::string>(),
              .primes = json.at("primes").get<bool>(),
              .compiles = json.at("compiles").get<bool>(),
              .whole_job = json.at("whole_job").get<bool>(),
              .timeout_seconds = json.at("timeout").get<double>()};
  if (!json.at("plan").is_null()) setup.plan = parse_plan(json.at("plan").get<std::string>());
  get_if_present(json, "alone", setup.alone);
  const std::optional<int64_t> alone = setup.alone;
  const auto session = std::make_shared<Session>(networks().at(links), std::move(setup));
  if (alone) session->understudy.emplace(session->machine, session->network->links(), *alone);
  return sessions().add(session);
}

Hop read_hop(WordReader& reader) {
  return {reader.next(), static_cast<Direction>(reader.next()), reader.next()};
}

Words action_words(const Action& action) {
  Words words = {static_cast<int64_t>(action.index()) + 1};
  if (const auto* describe = std::get_if<action::Describe>(&action)) {
    words.push_back(describe->stage);
  } else if (const auto* trace = std::get_if<action::Trace>(&action)) {
    words.insert(words.end(),
                 {trace->request.stage, trace->request.microbatch, trace->request.effects ? 1 : 0});
    write(words, trace->request.received);
    for (const auto& dimensions : trace->request.symbolic) {
      words.push_back(std::ssize(dimensions));
      words.insert(words.end(), dimensions.begin(), dimensions.end());
    }
  } else if (const auto* collect = std::get_if<action::Collect>(&action)) {
    words.insert(words.end(), {collect->stage, static_cast<int64_t>(collect->seconds * 1e3)});
  } else if (const auto* prime = std::get_if<action::Prime>(&action)) {
    write(words, *prime);
  }
  return words;
}

/// The word after the 0 is 0 if the executor knows all there is to know, and else a Crossing
/// follows.
Words crossing_words(const Crossing& crossing, bool known = true) {
  const auto as_is = [](Route route) { return route == Route::kAsIs; };
  if (known && crossing.actual.nesting.empty() && std::ranges::all_of(crossing.routes, as_is) &&
      same_types({crossing.posted}, crossing.actual)) {
    return {0, 0};
  }
  Words words = {0, 1};
  write(words, crossing.posted);
  write(words, crossing.actual);
  for (const Route route : crossing.routes) words.push_back(static_cast<int64_t>(route));
  return words;
}

Words pursue(Session& session, Goal goal, WordReader& reader) {
  StepMachine& machine = session.machine;
  const bool of_hop = goal == Goal::kReceives || goal == Goal::kArrival;
  const Hop hop = of_hop ? read_hop(reader) : Hop();
  if (const auto action = machine.pursue(goal, hop)) return action_words(*action);
  if (goal == Goal::kArrival) return crossing_words(machine.arrival(hop));
  if (goal == Goal::kFinished) session.network->flush();
  Words words = {0};
  if (goal == Goal::kReceives) {
    words.push_back(machine.receives_alike(hop) ? 1 : 0);
    write(words, machine.receives(hop));
  }
  if (goal == Goal::kJoined) words.push_back(static_cast<int64_t>(machine.mode()));
  if (goal == Goal::kReady) words.push_back(machine.carries() ? 1 : 0);
  return words;
}

/// All that happens in every step. The reply begins with the next action, or with 0 and the result.
Words machine_step(int64_t handle, const Words& request) {
  const std::shared_ptr<Session> session = sessions().at(handle);
  const std::scoped_lock lock(session->mutex);
  StepMachine& machine = session->machine;
  WordReader reader(request);
  const int64_t code = reader.next();
  switch (static_cast<Request>(code)) {
    case Request::kBegin:
      machine.begin(reader.step());
      return {0};
    case Request::kSend: {
      const Hop hop = read_hop(reader);
      const Payload payload = reader.payload();
      const Crossing& crossing = machine.send(hop, payload);
      // Under a promise, a gradient may come back for an output that needs none.
      return crossing_words(crossing, same_types(payload, crossing.actual));
    }
    case Request::kAbandon:
      machine.abandon();
      return {0};
    case Request::kBind: {
      std::vector<Shapes> bound(reader.next());
      for (Shapes& shapes : bound) {
        shapes.resize(reader.next());
        for (auto& shape : shapes) shape = reader.list();
      }
      machine.bind(std::move(bound));
      return {0};
    }
    case Request::kTimeout:
      machine.set_timeout(static_cast<double>(reader.next()) / 1e3);
      return {0};
  }
  return pursue(*session, static_cast<Goal>(code), reader);
}

/// `bytes` is sent, or else filled.
void machine_parcel(int64_t handle, const Words& words, bool send, const ByteTensor& bytes) {
  const std::shared_ptr<Session> session = sessions().at(handle);
  const std::scoped_lock lock(session->mutex);
  WordReader reader(words);
  const Hop hop = read_hop(reader);
  const std::span memory = bytes.memory();
  if (send) return session->machine.send_parcel(hop, {memory.data(), memory.size()});
  const std::string parcel = session->machine.take_parcel(hop);
  if (parcel.size() != memory.size()) {
    throw Error(
        cat("a correction has ", parcel.size(), " bytes, but its note says ", memory.size()));
  }
  std::ranges::copy(parcel, memory.begin());
}

void described(Forecaster& stage, const Json& json) {
  std::optional<CacheKey> key;
  if (json.contains("label")) {
    key = CacheKey{json.at("label").get<std::string>(), {}};
    for (const Json& part : json.at("parts")) {
      key->parts.push_back({part.at(0).get<std::string>(), part.at(1).get<std::string>()});
    }
  }
  if (json.contains("embedding")) stage.set_embedding(json.at("embedding").get<BoundTensor>());
  stage.described(std::move(key), json.at("obstacle").get<std::string>());
}

/// What happens rarely, in JSON.
std::string machine_ask(int64_t handle, const std::string& what, const std::string& text) {
  if (what == "close") {
    sessions().remove(handle);
    return "";
  }
  const std::shared_ptr<Session> session = sessions().at(handle);
  const std::scoped_lock lock(session->mutex);
  StepMachine& machine = session->machine;
  if (what == "plan") return plan_text(machine.plan());
  if (what == "save") return checkpoint_text(machine.checkpoint());
  if (what == "complete") return record_text(machine.complete(parse_record(text)));
  const Json json = parse_json(text);
  if (what == "restore") {
    machine.restore(parse_checkpoint(text));
  } else if (what == "probed") {
    machine.probed(json.at("seconds").get<double>(), json.at("own").get<double>());
  } else if (what == "ranges") {
    std::vector<ValueRange> ranges;
    for (const Json& each : json.at("ranges")) {
      ranges.push_back({each.at(0).get<int64_t>(), each.at(1).get<int64_t>()});
    }
    machine.preparer(json.at("stage").get<int64_t>()).saw_ranges(std::move(ranges));
  } else if (what == "described") {
    described(machine.stage(json.at("stage").get<int64_t>()), json);
  } else if (json.contains("failure")) {
    machine.stage(json.at("stage").get<int64_t>())
        .trace_failed(json.at("failure").get<std::string>(),
                      json.at("value_dependent").get<bool>());
  } else {
    machine.stage(json.at("stage").get<int64_t>()).traced(json);
  }
  return "";
}

/// Calls the method of that name on a rehearsed stage's Understudy.
std::string understudy_ask(int64_t handle, const std::string& what, const std::string& text) {
  const std::shared_ptr<Session> session = sessions().at(handle);
  const std::scoped_lock lock(session->mutex);
  Understudy& understudy = session->understudy.value();
  const Json json = parse_json(text);
  if (what == "forecast") return one_line(understudy.forecast(json.get<bool>()));
  if (what == "outputs") return one_line(understudy.outputs());
  if (what == "findings") return one_line(understudy.findings());
  what == "hear" ? understudy.hear(json) : understudy.receive(json);
  return "null";
}

/// Opens a Warmth if `handle` is 0, and else closes that one.
int64_t warmth(int64_t handle) {
  if (handle == 0) return warmths().add(std::make_shared<Warmth>());
  warmths().remove(handle);
  return 0;
}

/// Checks a checkpoint, and returns the plan that its job was given, or nothing.
std::string checkpoint_plan(const std::string& text) {
  const Checkpoint checkpoint = parse_checkpoint(text);
  return checkpoint.plan ? plan_text(*checkpoint.plan) : "";
}

/// Pairs of a peer and whether to send.
Words connection_order(const Words& stage_ranks, int64_t rank) {
  Words flat;
  for (const Transfer& transfer : preshape::connection_order(stage_ranks, rank)) {
    flat.insert(flat.end(), {transfer.peer, transfer.send ? 1 : 0});
  }
  return flat;
}

void report(const std::string& folder, const std::string& record) {
  append_report(folder, parse_record(record));
}

}  // namespace

PRESHAPE_OP(activation, "(str overrides) -> int")
PRESHAPE_OP(settings, "(str overrides) -> str")
PRESHAPE_OP(number_of, "(str text) -> int")
PRESHAPE_OP(text_of, "(int number) -> str")
PRESHAPE_OP(machine_open, "(int links, str setup) -> int")
PRESHAPE_OP(machine_step, "(int machine, int[] request) -> int[]")
PRESHAPE_OP(machine_parcel, "(int machine, int[] hop, bool send, Tensor(a!) bytes) -> ()")
PRESHAPE_OP(machine_ask, "(int machine, str what, str text) -> str")
PRESHAPE_OP(understudy_ask, "(int machine, str what, str text) -> str")
PRESHAPE_OP(warmth, "(int handle) -> int")
PRESHAPE_OP(checkpoint_plan, "(str checkpoint) -> str")
PRESHAPE_OP(connection_order, "(int[] stage_ranks, int rank) -> int[]")
PRESHAPE_OP(report, "(str folder, str record) -> ()")

}  // namespace preshape::ops
