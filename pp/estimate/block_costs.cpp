#include "pp/estimate/block_costs.h"

#include <utility>

namespace preshape::estimate {
namespace {

double ratio(int64_t part, int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 1;
}

}  // namespace

Cut current_cut(const Measurements& measured) {
  Cut cut;
  for (const Stage& stage : measured.stages) cut.push_back(std::ssize(stage.blocks));
  return cut;
}

BlockCosts::BlockCosts(const Measurements& measured, size_t batch, Run run)
    : measured_(&measured), base_(measured_costs(measured, batch, run)) {
  for (const Rank& rank : measured.ranks) fixed_.emplace_back(rank.actions.size());
  for (size_t index = 0; index < measured.stages.size(); ++index) {
    const size_t first_block = blocks_.size();
    for (const Weights& weights : measured.stages[index].blocks)
      blocks_.push_back({weights, index});
    read_stage(index, batch, run, first_block);
    if (index > 0) share_weight_gradients(index, first_block);
  }
  fill_in_backwards();
}

BlockCosts::Pass BlockCosts::pass_of(const Action& action) {
  switch (action.kind) {
    case Action::Kind::kForward:
      return &Passes::forward;
    case Action::Kind::kBackward:
      return &Passes::whole;
    case Action::Kind::kBackwardInput:
      return action.stage == 0 ? nullptr : &Passes::input;
    case Action::Kind::kBackwardWeight:
      return action.stage == 0 ? &Passes::whole : &Passes::weight;
    default:
      return nullptr;
  }
}

void BlockCosts::read_stage(size_t index, size_t batch, Run run, size_t first_block) {
  const Stage& stage = measured_->stages[index];
  const std::vector<Action>& actions = measured_->ranks[stage.rank].actions;
  for (size_t i = 0; i < actions.size(); ++i) {
    const Pass pass = pass_of(actions[i]);
    if (pass == nullptr || actions[i].stage != static_cast<int64_t>(index)) continue;
    const bool is_forward = pass == &Passes::forward;
    Fixed& fixed = fixed_[stage.rank][i];
    double change = 0;
    for (const Segment& segment : stage.batches[batch].segments[i]) {
      const Usage usage = usage_of(stage, segment, run);
      change += usage.change;
      if (segment.part > 0 && segment.part <= std::ssize(stage.blocks)) {
        Passes& passes =
            blocks_[first_block + segment.part - 1].microbatches[actions[i].microbatch];
        passes.*pass = (passes.*pass).then(usage);
        passes.was_split = passes.was_split || pass == &Passes::input;
        continue;
      }
      // In a stage with no blocks, new ones would run after the embedding, or before the head.
      const bool is_input_side = stage.blocks.empty() ? index == 0 : segment.part == 0;
      Usage& side = is_input_side == is_forward ? fixed.before : fixed.after;
      side = side.then(usage);
    }
    // The rank's other stages may release memory meanwhile.
    fixed.after.change += std::exchange(base_[stage.rank].actions[i], {}).change - change;
  }
}

/// The second half of a split backward is measured as a whole. Each block gets its share by its
/// weights, and releases what its forward and first half have kept.
void BlockCosts::share_weight_gradients(size_t index, size_t first_block) {
  const Stage& stage = measured_->stages[index];
  const std::vector<Action>& actions = measured_->ranks[stage.rank].actions;
  // By microbatch, what the stage has kept. After a backward, that is the gradients that it made.
  std::map<int64_t, double> kept;
  for (size_t i = 0; i < actions.size(); ++i) {
    const Pass pass = pass_of(actions[i]);
    if (pass == nullptr || actions[i].stage != static_cast<int64_t>(index)) continue;
    const int64_t microbatch = actions[i].microbatch;
    Fixed& fixed = fixed_[stage.rank][i];
    kept[microbatch] += fixed.before.change + fixed.after.change;
    const double seconds = fixed.before.seconds;
    for (size_t b = first_block; b < blocks_.size(); ++b) {
      Passes& passes = blocks_[b].microbatches[microbatch];
      kept[microbatch] += (passes.*pass).change;
      if (pass != &Passes::weight || stage.weights.trained == 0) continue;
      const double share = ratio(blocks_[b].weights.trained, stage.weights.trained);
      passes.weight = {share * seconds, 0,
                       (share * kept[microbatch]) - passes.forward.change - passes.input.change};
      fixed.before.seconds -= passes.weight.seconds;
      fixed.before.change -= passes.weight.change;
    }
  }
}

/// A block that moves may get the kind of backward that it was not measured with. It then takes
/// that from the nearest block that was, in proportion to the times of their forwards.
void BlockCosts::fill_in_backwards() {
  for (int64_t b = 0; b < std::ssize(blocks_); ++b) {
    for (auto& [microbatch, own] : blocks_[b].microbatches) {
      const Passes* nearest = nullptr;
      for (int64_t step = 1; nearest == nullptr && step < 2 * std::ssize(blocks_); ++step) {
        const int64_t other = b + (step % 2 == 1 ? (step + 1) / 2 : -step / 2);
        if (other < 0 || other >= std::ssize(blocks_)) continue;
        const auto found = blocks_[other].microbatches.find(microbatch);
        if (found != blocks_[other].microbatches.end() &&
            found->second.was_split != own.was_split && found->second.forward.seconds > 0) {
          nearest = &found->second;
        }
      }
      const auto like = [&, forward = own.forward](Pass pass) {
        Usage usage = nearest->*pass;
        usage.seconds *= forward.seconds / nearest->forward.seconds;
        return usage;
      };
      if (own.was_split) {
        own.whole = nearest != nullptr ? like(&Passes::whole) : own.input.then(own.weight);
        own.whole.change = own.input.change + own.weight.change;
      } else {
        own.input = nearest != nullptr ? like(&Passes::input) : own.whole;
        own.weight = nearest != nullptr ? like(&Passes::weight) : Usage();
        own.weight.change = own.whole.change - own.input.change;
      }
    }
  }
}

Costs BlockCosts::under(const Cut& cut) const {
  const std::vector<Stage>& stages = measured_->stages;
  std::vector<int64_t> begins = {0};
  // What each stage gains, or with a negative sign loses.
  std::vector<Weights> gained(stages.size());
  for (size_t index = 0; index < stages.size(); ++index) {
    begins.push_back(begins.back() + cut.at(index));
    for (int64_t b = begins[index]; b < begins.back(); ++b) {
      const Block& block = blocks_.at(b);
      for (const auto& [stage, sign] : {std::pair(index, 1), std::pair(block.stage, -1)}) {
        gained[stage].bytes += sign * block.weights.bytes;
        gained[stage].trained += sign * block.weights.trained;
      }
    }
  }
  Costs costs = base_;
  for (size_t r = 0; r < costs.size(); ++r) {
    const Rank& rank = measured_->ranks[r];
    int64_t trained = 0;
    int64_t added = 0;
    for (size_t index = 0; index < stages.size(); ++index) {
      if (stages[index].rank != r) continue;
      trained += stages[index].weights.trained;
      added += gained[index].trained;
      costs[r].resident += static_cast<double>(gained[index].bytes);
    }
    const double factor = ratio(trained + added, trained);
    costs[r].resident += (factor - 1) * static_cast<double>(rank.optimizer.state);
    costs[r].optimizer = costs[r].optimizer.scaled(factor);
    for (size_t i = 0; i < rank.actions.size(); ++i) {
      const Action& action = rank.actions[i];
      Usage& usage = costs[r].actions[i];
      if (action.kind == Action::Kind::kWeights) {
        const int64_t bytes = stages[action.stage].weights.bytes;
        usage = usage.scaled(ratio(bytes + gained[action.stage].bytes, bytes));
      }
      const Pass pass = pass_of(action);
      if (pass == nullptr) continue;
      usage = fixed_[r][i].before;
      for (int64_t n = 0; n < cut[action.stage]; ++n) {
        const Block& block = blocks_[pass == &Passes::forward ? begins[action.stage] + n
                                                              : begins[action.stage + 1] - 1 - n];
        const auto found = block.microbatches.find(action.microbatch);
        if (found != block.microbatches.end()) usage = usage.then(found->second.*pass);
      }
      usage = usage.then(fixed_[r][i].after);
    }
  }
  return costs;
}

double BlockCosts::block_seconds(size_t block) const {
  double seconds = 0;
  for (const auto& [microbatch, passes] : blocks_.at(block).microbatches) {
    seconds += passes.forward.seconds + passes.whole.seconds;
  }
  return seconds;
}

double BlockCosts::fixed_seconds(size_t stage) const {
  const size_t rank = measured_->stages.at(stage).rank;
  double seconds = 0;
  for (size_t i = 0; const Action& action : measured_->ranks[rank].actions) {
    const Fixed& fixed = fixed_[rank][i++];
    if (action.stage == static_cast<int64_t>(stage)) {
      seconds += fixed.before.seconds + fixed.after.seconds;
    }
  }
  return seconds;
}

}  // namespace preshape::estimate
