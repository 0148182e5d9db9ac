#include "pp/pipeline.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "pp/executor.h"
#include "pp/reports.h"
#include "pp/transfer_queues.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {
namespace {

/// The receive buffers of each direction.
using Slots = std::array<at::Tensor, 2>;

/// The forwards and backwards of one step on one rank. Without a loss it evaluates.
class Pass {
 public:
  Pass(Group& group, const Stage& stage, Executor& executor, Slots& slots, const Loss* loss,
       Recorder& recorder)
      : group_(group),
        stage_(stage),
        executor_(executor),
        loss_(loss),
        recorder_(recorder),
        activations_in_(group, executor, Direction::kForward, slots[0]),
        gradients_in_(group, executor, Direction::kBackward, slots[1]),
        activations_out_(group, executor, Direction::kForward),
        gradients_out_(group, executor, Direction::kBackward) {}

  /// On the last rank, each microbatch's loss or outputs.
  std::vector<Tensors> run(const std::vector<Microbatch>& batch, Schedule schedule) {
    const auto count = static_cast<int64_t>(batch.size());
    const auto lead = [&](int offset) {
      return loss_ ? in_flight(schedule, group_.rank() + offset, group_.size(), count) : count;
    };
    // A receive is posted once its peer can send with no more help from this rank. Any sooner, and
    // a call that synchronises the GPU, such as loading a kernel, would wait for it for ever.
    // Two neighbours may be in such calls at once, so only one direction is posted early at a time.
    const auto post = [&] {
      activations_in_.post(std::min(count, backwards_ + lead(-1)));
      if (loss_ && forwards_ == count) gradients_in_.post(count);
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
    executor_.look_at(received, forwards_++);
    Flight flight;
    for (at::Tensor& tensor : received) {
      // A leaf only collects a gradient, so it can stay in the slot. The stage gets a copy, which
      // it may keep or change in place.
      if (tensor.requires_grad()) flight.leaves.push_back(tensor);
      tensor = tensor.clone();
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
      for (BoundTensor& tensor : actual) tensor.gradient = tensor.gradient && loss_;
      const Signature sent = activations_out_.send(outputs, std::move(actual));
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (sent[i].gradient) flight.roots.push_back(outputs[i]);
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
    if (group_.rank() > 0) gradients_out_.send(message, signature_of(message));
  }

  Group& group_;
  const Stage& stage_;
  Executor& executor_;
  const Loss* loss_;
  Recorder& recorder_;
  ReceiveQueue activations_in_;
  ReceiveQueue gradients_in_;
  SendQueue activations_out_;
  SendQueue gradients_out_;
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
        reports(settings.report, group.transport().device()),
        executor(group, this->stage, schedule, settings) {}

  std::vector<Tensors> run(const std::vector<Microbatch>& batch, const Loss* loss) {
    const at::AutoGradMode mode(loss != nullptr);
    TiedWeights& tied = executor.tied();
    try {
      group.check_links();
      if (batch.empty()) throw Error("a step needs at least one microbatch, on every rank");
      const bool first = ++steps == 1;
      Recorder recorder(group.transport(), first && reports.wanted());
      reports.start_step();
      const int64_t earlier = group.transfers();
      executor.join(recorder);
      if (loss || first) tied.announce(group);
      // Later steps compare at their end, so that no rank waits for a distant one.
      if (first) tied.compare(group);
      executor.begin(batch, loss != nullptr, recorder);
      recorder.record.warmup_messages = group.transfers() - earlier;
      if (loss) tied.begin_step();
      std::vector<Tensors> results =
          Pass(group, stage, executor, slots, loss, recorder).run(batch, schedule);
      if (loss && !first) tied.compare(group);
      if (loss) tied.sum(group);
      group.check_links();
      if (auto record = executor.finish(recorder)) reports.end_step(std::move(*record));
      return results;
    } catch (const std::exception& error) {
      tied.restore();
      throw Error(group.abort(message_of(error)));
    }
  }

  Group& group;
  Stage stage;
  Schedule schedule;
  Reports reports;
  Executor executor;
  Slots slots;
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
  const auto& set_mode = state_->stage.set_mode;
  if (!set_mode) return state_->run(batch, nullptr);
  const auto restore =
      c10::make_scope_exit([&, old = set_mode(Mode::kEvaluation)] { set_mode(old); });
  return state_->run(batch, nullptr);
}

void Pipeline::bind(Agreement::Shapes shapes) { state_->executor.bind(std::move(shapes)); }

int64_t Pipeline::buffer_bytes() const {
  int64_t bytes = 0;
  for (const at::Tensor& memory : state_->slots) bytes += memory.defined() ? memory.numel() : 0;
  return bytes;
}

}  // namespace preshape::pp
