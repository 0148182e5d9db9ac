#include "pp/pipeline.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>

#include "pp/mail.h"
#include "pp/protocol/guard.h"
#include "pp/startup.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

/// The plan was wrong about a stage's outputs.
struct Mismatch : Error {
  using Error::Error;
};

std::vector<Signature> messages_of(const std::vector<Boundaries>& boundaries, bool gradients) {
  std::vector<Signature> messages;
  for (const Boundaries& each : boundaries) {
    Signature& message = messages.emplace_back(gradients ? each.sent : each.received);
    if (gradients) std::erase_if(message, [](const BoundTensor& sent) { return !sent.gradient; });
  }
  return messages;
}

/// The forwards and backwards of one step on one rank. Without a loss it evaluates.
class Pass {
 public:
  Pass(Group& group, const Stage& stage, std::vector<Boundaries> boundaries, const Loss* loss,
       Recorder& recorder)
      : group_(group),
        stage_(stage),
        boundaries_(std::move(boundaries)),
        loss_(loss),
        recorder_(recorder),
        activations_in_(group, group.rank() - 1, messages_of(boundaries_, false)),
        gradients_in_(group, group.rank() + 1, messages_of(boundaries_, true)),
        activations_out_(group, group.rank() + 1),
        gradients_out_(group, group.rank() - 1) {}

  /// Places the receive buffers in `memory`, which grows if it must.
  void use(at::Tensor& memory) {
    const int64_t split = activations_in_.bytes_needed();
    const int64_t bytes = split + gradients_in_.bytes_needed();
    if (!memory.defined() || memory.numel() < bytes) {
      memory.reset();
      memory = at::empty({bytes}, at::dtype(at::kByte).device(group_.transport().device()));
    }
    activations_in_.use(memory.slice(0, 0, split));
    gradients_in_.use(memory.slice(0, split, bytes));
  }

  /// On the last rank, each microbatch's loss or outputs.
  std::vector<Tensors> run(const std::vector<Microbatch>& batch, Schedule schedule) {
    const auto count = static_cast<int64_t>(batch.size());
    const auto lead = [&](int offset) {
      return loss_ ? in_flight(schedule, group_.rank() + offset, group_.size(), count) : count;
    };
    // A receive is posted once its peer can send with no more help from this rank. Any sooner, and
    // a call that synchronises the GPU, such as loading a kernel, would wait for it for ever.
    const auto post = [&] {
      activations_in_.post(backwards_ + lead(-1));
      gradients_in_.post(forwards_ == count ? count : forwards_ - lead(1) + 1);
    };
    while ((loss_ ? backwards_ : forwards_) < count) {
      post();
      if (forwards_ < count && forwards_ - backwards_ < lead(0)) {
        forward(activations_in_.take(), batch[forwards_]);
        activations_out_.drain(loss_ ? lead(0) + 1 : kSendsUnderWay);
      } else {
        backward(gradients_in_.take(), count);
        gradients_out_.drain(kSendsUnderWay);
      }
    }
    activations_out_.drain();
    gradients_out_.drain();
    return std::move(results_);
  }

 private:
  static constexpr size_t kSendsUnderWay = 2;

  /// What a microbatch's backward needs: where it ends, and where it starts.
  struct Flight {
    Tensors leaves;
    Tensors roots;
  };

  bool is_last() const { return group_.rank() + 1 == group_.size(); }

  void forward(Tensors received, const Microbatch& microbatch) {
    const Boundaries& planned = boundaries_[forwards_++];
    Flight flight;
    for (size_t i = 0; i < received.size(); ++i) {
      // A leaf only collects a gradient, so it can stay in the slot. The stage gets a copy, which
      // it may keep or change in place.
      if (planned.received[i].gradient) flight.leaves.push_back(received[i].requires_grad_());
      received[i] = received[i].clone();
    }
    Tensors outputs;
    recorder_.phase("compute", [&] {
      outputs = stage_.forward(received, microbatch.inputs);
      if (is_last() && loss_) outputs = {(*loss_)(outputs, microbatch.target)};
    });
    if (is_last() && loss_) {
      if (!outputs[0].defined() || outputs[0].numel() != 1) throw Error("the loss is not a scalar");
      flight.roots = outputs;
      results_.push_back({outputs[0].detach()});
    } else if (is_last()) {
      results_.push_back(outputs);
    } else {
      Signature actual = signature_of(outputs);
      for (BoundTensor& tensor : actual) tensor.requires_grad = tensor.requires_grad && loss_;
      if (const auto fault = check_outputs(group_.rank(), planned.sent, actual)) {
        throw Mismatch(*fault);
      }
      activations_out_.send(outputs);
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (planned.sent[i].gradient) flight.roots.push_back(outputs[i]);
      }
    }
    if (loss_) flights_.push_back(std::move(flight));
  }

  void backward(Tensors gradients, int64_t count) {
    const Flight flight = std::move(flights_.front());
    flights_.pop_front();
    ++backwards_;
    if (is_last()) {
      const at::Tensor loss = flight.roots[0].detach();
      gradients = {loss.new_full(loss.sizes(), 1.0 / static_cast<double>(count))};
    }
    Tensors roots;
    Tensors seeds;
    for (size_t i = 0; i < flight.roots.size(); ++i) {
      if (!flight.roots[i].requires_grad()) continue;
      roots.push_back(flight.roots[i]);
      // Autograd may adopt a view of a seed as a parameter's gradient, so none may lie in a slot.
      seeds.push_back(gradients[i].clone());
    }
    recorder_.phase("compute", [&] {
      if (!roots.empty()) torch::autograd::backward(roots, seeds);
    });
    Tensors message;
    for (const at::Tensor& leaf : flight.leaves) {
      message.push_back(leaf.grad().defined() ? leaf.grad().to_dense()
                                              : leaf.detach().new_zeros(leaf.sizes()));
    }
    gradients_out_.send(message);
  }

  Group& group_;
  const Stage& stage_;
  std::vector<Boundaries> boundaries_;
  const Loss* loss_;
  Recorder& recorder_;
  Inbox activations_in_;
  Inbox gradients_in_;
  Outbox activations_out_;
  Outbox gradients_out_;
  int64_t forwards_ = 0;
  int64_t backwards_ = 0;
  std::deque<Flight> flights_;
  std::vector<Tensors> results_;
};

}  // namespace

struct Pipeline::State {
  State(Group& group, Stage stage, Schedule schedule, const Settings& settings)
      : group(group),
        stage(std::move(stage)),
        schedule(schedule),
        report(settings.report),
        startup(group, this->stage, schedule, settings) {}

  std::vector<Tensors> run(const std::vector<Microbatch>& batch, const Loss* loss) {
    const at::AutoGradMode mode(loss != nullptr);
    try {
      group.check_links();
      if (batch.empty()) throw Error("a step needs at least one microbatch, on every rank");
      Recorder recorder(
          group.transport(), report,
          {.rank = group.rank(), .step = ++steps, .training = loss != nullptr, .cache = "none"});
      const int64_t earlier = group.transfers();
      Pass pass(group, stage, startup.prepare(batch, recorder), loss, recorder);
      recorder.record.warmup_messages = group.transfers() - earlier;
      pass.use(memory);
      if (loss) startup.tied().begin_step();
      std::vector<Tensors> results = pass.run(batch, schedule);
      if (loss) startup.tied().sum(group);
      group.check_links();
      recorder.finish();
      return results;
    } catch (const std::exception& error) {
      if (dynamic_cast<const Mismatch*>(&error) != nullptr) startup.evict();
      startup.tied().restore();
      throw Error(group.abort(message_of(error)));
    }
  }

  Group& group;
  Stage stage;
  Schedule schedule;
  std::filesystem::path report;
  Startup startup;
  at::Tensor memory;
  int64_t steps = 0;
};

Pipeline::Pipeline(Group& group, Stage stage, Schedule schedule, const Settings& settings)
    : state_(std::make_unique<State>(group, std::move(stage), schedule, settings)) {}

Pipeline::~Pipeline() = default;

Tensors Pipeline::step(const std::vector<Microbatch>& batch, const Loss& loss) {
  Tensors losses;
  for (const Tensors& result : state_->run(batch, &loss)) losses.push_back(result[0]);
  return losses;
}

std::vector<Tensors> Pipeline::evaluate(const std::vector<Microbatch>& batch) {
  return state_->run(batch, nullptr);
}

void Pipeline::bind(Agreement::Shapes shapes) { state_->startup.bind(std::move(shapes)); }

int64_t Pipeline::buffer_bytes() const {
  return state_->memory.defined() ? state_->memory.numel() : 0;
}

}  // namespace preshape::pp
