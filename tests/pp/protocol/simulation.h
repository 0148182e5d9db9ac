#pragma once

#include <numeric>
#include <random>
#include <stdexcept>

#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"
#include "tests/pp/protocol/schedules.h"

/// Real step machines and control links in one thread, with SIMULATED ranks, wires and NCCL.
///
/// The back end has NCCL's rules: no tags, matching in order between two ranks, sizes that must be
/// equal, and one serial queue of batches on each rank. Waiting for a transfer blocks the rank.
namespace preshape::simulation {

inline BoundTensor vector_of(int64_t size, bool gradient = true, DType dtype = DType::kFloat32) {
  return {"", {size}, dtype, gradient, gradient};
}

/// What the stages do. The default is to return one tensor that is one longer than their first.
struct Model {
  std::function<Signature(const Hop&, int64_t length)> forward = [](const Hop&, int64_t length) {
    return Signature{vector_of(length + 1)};
  };
  /// What a trace says is added to the length; nothing if the stage cannot be traced.
  std::function<std::optional<int64_t>(int64_t stage)> trace = [](int64_t) { return 1; };
  /// The placement of a DTensor's gradient.
  std::function<std::string()> placement = [] { return "replicate"; };
  /// Whether a stage can be primed on an input of this length.
  std::function<bool(int64_t stage, int64_t length)> accepts = [](int64_t, int64_t) {
    return true;
  };
  TraceFailure failure{"it branches"};
};

struct Batch {
  std::vector<int64_t> lengths;
  bool training = true;
  std::string context;
  std::optional<std::vector<Shapes>> bound;
  bool stock_probes = true;
};

struct Totals {
  int64_t traces = 0;
  /// The stage of each priming run.
  std::vector<int64_t> primed;
  int64_t notes = 0;
  int64_t headers = 0;
  int64_t corrections = 0;
  int64_t out_of_band = 0;
  int64_t paddings = 0;
  /// By rank: the frames that it has sent or passed on.
  std::vector<int64_t> frames;
};

class Job {
 public:
  Job(std::string schedule, int64_t size, const Settings& settings, unsigned seed = 0,
      const std::optional<Plan>& plan = std::nullopt, bool compiled = false,
      bool allows_headers = true, bool late_inputs = false)
      : compiled_(compiled), schedule_(std::move(schedule)), ranks_(size), random_(seed) {
    layout_ = make_schedule(schedule_, size, 1, true).stage_ranks;
    std::vector<int64_t> members(size);
    std::iota(members.begin(), members.end(), 0);
    for (int64_t rank = 0; rank < size; ++rank) {
      ranks_[rank].links = std::make_shared<ControlLinks>(
          members, rank, [this, rank](int64_t to, std::string frame) {
            ++totals_.frames.at(rank);
            wires_[{rank, to}].push_back(std::move(frame));
          });
      ranks_[rank].machine.emplace(ranks_[rank].links, Setup{.stage_ranks = layout_,
                                                             .settings = settings,
                                                             .plan = plan,
                                                             .allows_headers = allows_headers,
                                                             .compiles = compiled,
                                                             .late_inputs = late_inputs});
    }
    totals_.frames.resize(size);
  }

  StepMachine& machine(int64_t rank) { return *ranks_[rank].machine; }

  /// Runs the steps with no barrier between them. Throws on a deadlock or a wrong transfer.
  Totals run(const std::vector<Batch>& batches) {
    totals_ = {.frames = std::vector<int64_t>(ranks_.size())};
    batches_ = batches;
    programs_.clear();
    sent_.clear();
    for (const Batch& batch : batches) {
      programs_.push_back(
          make_schedule(schedule_, std::ssize(ranks_), std::ssize(batch.lengths), batch.training)
              .programs);
    }
    for (Rank& rank : ranks_) rank.step = 0;
    while (
        std::ranges::any_of(ranks_, [&](const Rank& rank) { return rank.step < batches.size(); })) {
      // Most turns leave some parts out at random, which stands for delays of any length.
      if (!turn(0.5) && !turn(1) && !turn(1)) throw std::logic_error("deadlock");
    }
    settle();
    return totals_;
  }

  /// Asks all ranks what they know, so that plan() and checkpoint() need not wait.
  void catch_up() {
    for (Rank& rank : ranks_) rank.links->caught_up();
    settle();
  }

  Model model;

 private:
  struct Message {
    bool send = false;
    int64_t peer = 0;
    int64_t bytes = 0;
    /// Names the tensor, and is copied from the send to the receive.
    std::shared_ptr<std::string> contents;
    bool done = false;
  };
  using Key = std::tuple<int64_t, Direction, int64_t, bool>;
  enum class Place : uint8_t { kBefore, kStarting, kRunning };
  struct Rank {
    std::shared_ptr<ControlLinks> links;
    std::optional<StepMachine> machine;
    size_t step = 0;
    size_t operation = 0;
    Place place = Place::kBefore;
    std::deque<std::vector<std::shared_ptr<Message>>> queue;
    std::map<Key, std::vector<std::shared_ptr<Message>>> messages;
    std::map<std::pair<int64_t, int64_t>, Signature> inputs;
  };

  static Key key(const Hop& hop, bool send) {
    return {hop.stage, hop.direction, hop.microbatch, send};
  }
  static int64_t heading(const Hop& hop) { return hop.direction == kF ? 1 : -1; }
  bool exists(int64_t stage) const { return stage >= 0 && stage < std::ssize(layout_); }
  bool chance(double odds) { return std::bernoulli_distribution(odds)(random_); }

  static std::string name(size_t step, const Hop& from, size_t number, const BoundTensor& tensor) {
    return cat(step, ' ', from.stage, ' ', heading(from), ' ', from.microbatch, ' ', number, ' ',
               describe(tensor), tensor.gradient ? " with gradient" : "");
  }

  void settle() {
    while (deliver(1)) {
    }
  }

  bool deliver(double odds) {
    bool moved = false;
    for (auto& [ends, frames] : wires_) {
      for (; !frames.empty() && chance(odds); moved = true) {
        const std::string frame = std::move(frames.front());
        frames.pop_front();
        ranks_[ends.second].links->deliver(ends.first, frame);
      }
    }
    return moved;
  }

  bool turn(double odds) {
    bool moved = deliver(odds);
    for (int64_t rank = 0; rank < std::ssize(ranks_); ++rank) {
      while (chance(odds) && advance(ranks_[rank])) moved = true;
      while (chance(odds) && transfer(rank)) moved = true;
    }
    return moved;
  }

  std::shared_ptr<Message> oldest(int64_t rank, int64_t peer, bool send) {
    if (ranks_[rank].queue.empty()) return nullptr;
    for (const auto& each : ranks_[rank].queue.front()) {
      if (!each->done && each->peer == peer && each->send == send) return each;
    }
    return nullptr;
  }

  bool transfer(int64_t rank) {
    auto& queue = ranks_[rank].queue;
    if (queue.empty()) return false;
    for (const auto& send : queue.front()) {
      const auto receive = oldest(send->peer, rank, false);
      if (!receive || send != oldest(rank, send->peer, true)) continue;
      if (send->bytes != receive->bytes) throw std::logic_error("a send and its receive differ");
      *receive->contents = *send->contents;
      return send->done = receive->done = true;
    }
    if (!std::ranges::all_of(queue.front(), &Message::done)) return false;
    queue.pop_front();
    return true;
  }

  void answer(Rank& rank, const action::Trace& request) {
    ++totals_.traces;
    TraceScheduler& stage = rank.machine->forecaster(request.stage).traces();
    const std::optional<int64_t> added = model.trace(request.stage);
    if (!added) return stage.failed(model.failure);
    Json inputs;
    for (const BoundTensor& each : request.call.tensors) inputs.push_back(each.shape);
    const bool symbolic = !request.symbolic[0].empty();
    if (symbolic) inputs[0] = Json::array({"n"});
    BoundTensor output =
        vector_of(request.call.tensors[0].shape[0] + *added, batches_[rank.step].training);
    Json type = output;
    if (symbolic) type["shape"][0] = cat("n + ", *added);
    Json findings = parse_json(R"({"ranges":{"n":[2,null]},"conditions":[]})");
    findings["inputs"] = inputs;
    findings["outputs"].push_back(type);
    stage.traced(findings);
  }

  void prime(Rank& rank, const action::Prime& prime) {
    if (rank.place != Place::kStarting) throw std::logic_error("priming within a schedule");
    totals_.primed.push_back(prime.stage);
    const Batch& batch = batches_[rank.step];
    std::optional<Payload> outputs;
    if (prime.received) {
      const int64_t length = prime.stage == 0 ? batch.lengths.at(prime.microbatch)
                                              : prime.received->tensors.at(0).shape.at(0);
      if (model.accepts(prime.stage, length))
        outputs = {model.forward({prime.stage, kF, prime.microbatch}, length)};
    }
    rank.machine->priming().primed(outputs,
                                   std::vector<int64_t>(outputs ? outputs->tensors.size() : 0));
  }

  bool reach(Rank& rank, Goal goal, const Hop& hop = {}) {
    while (const std::optional<Action> action = rank.machine->next(goal, hop)) {
      if (std::holds_alternative<action::Wait>(*action)) return false;
      if (const auto* trace = std::get_if<action::Trace>(&*action)) answer(rank, *trace);
      if (const auto* each = std::get_if<action::Prime>(&*action)) prime(rank, *each);
      if (const auto* compare = std::get_if<action::Compare>(&*action))
        rank.machine->priming().compared({compare->text});
      if (const auto* describe = std::get_if<action::Describe>(&*action)) {
        rank.machine->forecaster(describe->stage)
            .described(CacheKey{cat("stage ", describe->stage)}, "");
      }
    }
    return true;
  }

  void begin(Rank& rank) {
    const Batch& batch = batches_[rank.step];
    Step step{.training = batch.training,
              .microbatches = std::ssize(batch.lengths),
              .stock_probes = batch.stock_probes};
    for (int64_t i = 0; i < std::ssize(layout_); ++i) {
      if (layout_[i] != rank.links->rank()) continue;
      StageStep& stage = step.stages.emplace_back(StageStep{i});
      if (!histories_[i]) histories_[i] = std::make_shared<CompileHistory>();
      stage.history = histories_[i];
      stage.slow_at_first = stage.compiled = compiled_;
      for (const int64_t length : batch.lengths) {
        const bool shown = i == 0 && !rank.machine->setup().late_inputs;
        stage.given.push_back({shown ? Signature{{"x", {length}}} : Signature(), batch.context});
      }
    }
    if (batch.bound) rank.machine->bind(*batch.bound);
    rank.machine->begin(step);
    rank.messages.clear();
  }

  /// Checks that each tensor is the one that was sent, with the type that it was sent with.
  Signature use(Rank& rank, const Hop& hop) {
    const Crossing& crossing = rank.machine->arrival(hop);
    const Hop from{hop.stage - heading(hop), hop.direction, hop.microbatch};
    // Gradients that hold no bytes are not waited for.
    const bool nothing =
        hop.direction == kB && std::ranges::all_of(crossing.posted, [](const auto& each) {
          return byte_count(each) == 0;
        });
    if (nothing && !sent_.contains({rank.step, key(from, true)})) return crossing.posted;
    const Signature& sent = sent_.at({rank.step, key(from, true)});
    if (!same_types({sent}, crossing.actual)) throw std::logic_error("the types were misread");
    for (size_t i = 0; i < sent.size() && layout_[from.stage] != layout_[hop.stage]; ++i) {
      if (crossing.routes[i] != Route::kOutOfBand && byte_count(sent[i]) == 0) continue;
      const std::string found = crossing.routes[i] == Route::kOutOfBand
                                    ? rank.machine->take_out_of_band(hop)
                                    : *rank.messages.at(key(hop, false)).at(i)->contents;
      if (found != name(rank.step, from, i, sent[i]))
        throw std::logic_error("wrong tensor: " + found);
    }
    return sent;
  }

  void send(Rank& rank, const Hop& hop, const Signature& tensors) {
    const Crossing& crossing = rank.machine->send(hop, {tensors});
    sent_[{rank.step, key(hop, true)}] = tensors;
    const int64_t peer = layout_[hop.stage + heading(hop)];
    for (size_t i = 0;
         i < std::max(tensors.size(), crossing.posted.size()) && peer != layout_[hop.stage]; ++i) {
      std::string contents = i < tensors.size() ? name(rank.step, hop, i, tensors[i]) : "padding";
      if (i < tensors.size() && crossing.routes[i] == Route::kOutOfBand) {
        ++totals_.out_of_band;
        rank.machine->send_out_of_band(hop, std::exchange(contents, "padding"));
      }
      if (i >= crossing.posted.size()) continue;
      const int64_t bytes = byte_count(crossing.posted[i]);
      if (contents != "padding") {
        const bool padded = crossing.routes[i] == Route::kPadded;
        totals_.paddings += padded ? 1 : 0;
        if (padded ? byte_count(tensors[i]) > bytes : byte_count(tensors[i]) != bytes) {
          throw std::logic_error("a tensor does not fit its receive");
        }
      }
      rank.messages[key(hop, true)].push_back(std::make_shared<Message>(
          Message{true, peer, bytes, std::make_shared<std::string>(contents), bytes == 0}));
    }
  }

  bool compute(Rank& rank, const Hop& hop) {
    const bool receives = exists(hop.stage - heading(hop));
    if (receives && !reach(rank, Goal::kArrival, hop)) return false;
    const Batch& batch = batches_[rank.step];
    const Signature received =
        receives ? use(rank, hop) : Signature{vector_of(batch.lengths[hop.microbatch])};
    if (rank.machine->setup().late_inputs && hop.stage == 0 && hop.direction == kF)
      rank.machine->give(hop.microbatch, {{{"x", {batch.lengths[hop.microbatch]}}}});
    Signature& inputs = rank.inputs[{hop.stage, hop.microbatch}];
    if (hop.direction == kF) inputs = received;
    if (!exists(hop.stage + heading(hop))) return true;
    Signature outputs = hop.direction == kF ? model.forward(hop, received.at(0).shape[0]) : inputs;
    if (hop.direction == kB)
      std::erase_if(outputs, [](const auto& each) { return !each.gradient; });
    for (BoundTensor& each : outputs) {
      each.gradient = each.gradient && batch.training;
      if (hop.direction == kB && each.sharding) each.sharding->placements = {model.placement()};
    }
    send(rank, hop, outputs);
    return true;
  }

  bool post(Rank& rank, const std::vector<Transfer>& batch) {
    for (const Transfer& each : batch) {
      if (!each.send && !reach(rank, Goal::kReceives, each.hop)) return false;
    }
    auto& posted = rank.queue.emplace_back();
    for (const auto& [send, hop] : batch) {
      auto& messages = rank.messages[key(hop, send)];
      for (const BoundTensor& tensor : send ? Signature() : rank.machine->receives(hop)) {
        const int64_t bytes = byte_count(tensor);
        messages.push_back(
            std::make_shared<Message>(Message{false, layout_[hop.stage - heading(hop)], bytes,
                                              std::make_shared<std::string>(), bytes == 0}));
      }
      posted.insert(posted.end(), messages.begin(), messages.end());
    }
    return true;
  }

  bool advance(Rank& rank) {
    if (rank.step == batches_.size() || !reach(rank, Goal::kJoined)) return false;
    if (rank.place == Place::kBefore) {
      begin(rank);
      rank.place = Place::kStarting;
      rank.operation = 0;
      return true;
    }
    const int64_t frames = totals_.frames[rank.links->rank()];
    const auto stuck = [&] { return frames != totals_.frames[rank.links->rank()]; };
    if (rank.place == Place::kStarting && !reach(rank, Goal::kReady)) return stuck();
    rank.place = Place::kRunning;
    const Program& program = programs_[rank.step][rank.links->rank()];
    if (rank.operation == program.size()) {
      if (!rank.queue.empty() || !reach(rank, Goal::kFinished)) return stuck();
      for (const BoundaryRecord& each : rank.machine->boundaries()) {
        totals_.notes += each.notes;
        totals_.headers += each.headers;
        totals_.corrections += each.corrections;
      }
      ++rank.step;
      rank.place = Place::kBefore;
      return true;
    }
    const Operation& operation = program[rank.operation];
    const auto arrived = [&](const Transfer& each) {
      return std::ranges::all_of(rank.messages[key(each.hop, each.send)], &Message::done);
    };
    const bool done = operation.kind == Operation::Kind::kCompute ? compute(rank, operation.hop)
                      : operation.kind == Operation::Kind::kPost
                          ? post(rank, operation.batch)
                          : std::ranges::all_of(operation.batch, arrived);
    rank.operation += done ? 1 : 0;
    return done || stuck();
  }

  bool compiled_;
  std::map<int64_t, std::shared_ptr<CompileHistory>> histories_;
  std::string schedule_;
  std::vector<int64_t> layout_;
  std::deque<Rank> ranks_;
  std::mt19937 random_;
  std::map<std::pair<int64_t, int64_t>, std::deque<std::string>> wires_;
  std::vector<Batch> batches_;
  std::vector<std::vector<Program>> programs_;
  std::map<std::pair<size_t, Key>, Signature> sent_;
  Totals totals_;
};

}  // namespace preshape::simulation
