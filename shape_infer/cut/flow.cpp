#include "shape_infer/cut/flow.h"

#include <algorithm>
#include <numeric>

#include "shape_infer/support/text.h"

namespace preshape {

Flow::Flow(const Model& model, const InferOptions& options)
    : model_(model), inference_(infer(model, options)), effects_(model.graph) {
  find_lives();
  choose_carries();
  find_obstacles();
  measure();
}

void Flow::find_lives() {
  const Graph& graph = model_.graph;
  lives_.resize(graph.values.size());
  places_.resize(graph.nodes.size());
  std::iota(places_.begin(), places_.end(), 0);
  end_ = static_cast<uint32_t>(graph.nodes.size());
  while (end_ > 0 && graph.nodes[end_ - 1].outputs.empty() &&
         graph.nodes[end_ - 1].target == "aten.copy_.default") {
    --end_;
  }
  for (uint32_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (is_annotation(node)) continue;
    if (index >= end_) {
      uint32_t born = 1;
      for_each_value(node, [&](ValueId value) { born = std::max(born, life(value).born); });
      places_[index] = born - 1;
    }
    for_each_value(node, [&](ValueId value) {
      lives_[value.index].last = std::max(life(value).last, place(index));
      lives_[value.index].used = true;
    });
    for (const ValueId output : node.outputs) lives_[output.index].born = index + 1;
  }
  for (const Argument& output : graph.outputs) {
    for_each_value(output, [this](ValueId value) { lives_[value.index].last = end_; });
  }
}

std::optional<std::string> Flow::data_symbol(const Type& type) const {
  const auto* tensor = std::get_if<TensorType>(&type);
  const auto* integer = std::get_if<Expr>(&type);
  const std::span<const Expr> sizes =
      tensor != nullptr ? std::span(tensor->shape) : std::span(integer, integer != nullptr ? 1 : 0);
  for (const Expr& size : sizes) {
    if (inference_.facts.hint(size)) continue;
    std::set<std::string> names;
    inference_.facts.simplify(size).collect_symbols(names);
    for (const std::string& symbol : names) {
      if (!inference_.facts.hint(Expr::symbol(symbol))) return symbol;
    }
  }
  return std::nullopt;
}

bool Flow::is_sendable(ValueId value) const {
  const Type& type = inference_.types[value.index];
  return std::holds_alternative<TensorType>(type) && !data_symbol(type);
}

void Flow::choose_carries() {
  const Graph& graph = model_.graph;
  // Values that are the same in every step with the same input shapes, and take no gradient.
  std::vector<bool> fixed(graph.values.size());
  const auto is_inert = [this](ValueId value) {
    const auto* tensor = std::get_if<TensorType>(&inference_.types[value.index]);
    return !effects_.may_change(value) && (tensor == nullptr || !tensor->requires_grad);
  };
  for (uint32_t input = 0; input < graph.inputs.size(); ++input) {
    using enum InputRole::Kind;
    const ValueId value = graph.inputs[input];
    const InputRole::Kind kind = model_.roles[input].kind;
    lives_[value.index].input = input;
    lives_[value.index].carry = kind == kUser ? Carry::kSend : Carry::kHold;
    fixed[value.index] = (kind == kBuffer || kind == kConstant) && is_inert(value);
  }
  for (const Node& node : graph.nodes) {
    bool repeatable = !node.outputs.empty();
    for_each_value(node, [&](ValueId value) { repeatable = repeatable && fixed[value.index]; });
    repeatable = repeatable && is_repeatable(node) && std::ranges::all_of(node.outputs, is_inert);
    for (const ValueId output : node.outputs) {
      const Type& type = inference_.types[output.index];
      Carry& carry = lives_[output.index].carry;
      if (std::holds_alternative<Expr>(type) && !data_symbol(type)) {
        carry = Carry::kRebuild;
      } else if (repeatable) {
        carry = Carry::kRecompute;
      } else if (is_sendable(output)) {
        carry = Carry::kSend;
      }
      fixed[output.index] = carry == Carry::kRebuild || carry == Carry::kRecompute;
    }
  }
}

void Flow::find_obstacles() {
  const Graph& graph = model_.graph;
  // For each root that is written: the member that lives longest so far.
  std::vector<ValueId> longest(graph.values.size());
  std::vector<ValueId> values = graph.inputs;
  std::map<uint32_t, std::pair<uint32_t, uint32_t>> written_weights;
  for (uint32_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    values.insert(values.end(), node.outputs.begin(), node.outputs.end());
    if (is_annotation(node)) continue;
    for_each_value(node, [&](ValueId value) {
      const ValueId root{effects_.root(value)};
      if (life(root).carry != Carry::kHold || !effects_.last_write(value)) return;
      auto& [first, last] = written_weights.try_emplace(root.index, end_, 0).first->second;
      first = std::min(first, place(index));
      last = std::max({last, place(index), life(value).last});
    });
  }
  for (const auto& [root, uses] : written_weights) {
    obstacles_.push_back({uses.first + 1, uses.second, [root = root](const Flow& flow) {
                            return cat(flow.name({root}), " is updated in place, and is used on ",
                                       "both sides of the cut");
                          }});
  }
  for (const ValueId value : values) {
    const Life& own = life(value);
    if (own.carry == Carry::kStuck && own.born <= own.last) {
      obstacles_.push_back(
          {own.born, own.last, [value](const Flow& flow) { return flow.why_stuck(value); }});
    }
    const auto write = effects_.last_write(value);
    if (!write) continue;
    ValueId& other = longest[effects_.root(value)];
    if (effects_.root(value) == value.index) other = value;
    const uint32_t last = std::min({own.last, life(other).last, place(*write)});
    if (other.index != value.index && own.born <= last) {
      obstacles_.push_back({own.born, last, [value, other, write](const Flow& flow) {
                              return cat(flow.name(other), " and ", flow.name(value),
                                         " may share memory, which ", flow.describe(*write),
                                         " writes after the cut");
                            }});
    }
    if (own.last > life(other).last) other = value;
  }
}

void Flow::measure() {
  std::vector<double> bytes(end_ + 2);
  std::vector<int64_t> tensors(end_ + 2);
  std::vector<int64_t> blocked(end_ + 2);
  for (uint32_t index = 0; index < lives_.size(); ++index) {
    const Life& own = lives_[index];
    if (own.carry != Carry::kSend || own.born > own.last) continue;
    const DType dtype = std::get<TensorType>(inference_.types[index]).dtype;
    const double size = elements({index}) * static_cast<double>(dtype_bytes(dtype));
    bytes[own.born] += size;
    bytes[own.last + 1] -= size;
    ++tensors[own.born];
    --tensors[own.last + 1];
  }
  for (const Obstacle& obstacle : obstacles_) {
    if (obstacle.first > obstacle.last) continue;
    ++blocked[obstacle.first];
    --blocked[obstacle.last + 1];
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  std::partial_sum(tensors.begin(), tensors.end(), tensors.begin());
  std::partial_sum(blocked.begin(), blocked.end(), blocked.begin());
  // Stage 0 must compute a tensor, and not only read sizes.
  uint32_t first = end_;
  for (uint32_t index = 0; index < lives_.size(); ++index) {
    if (lives_[index].born > 0 && lives_[index].carry != Carry::kRebuild &&
        !std::holds_alternative<Condition>(inference_.types[index])) {
      first = std::min(first, lives_[index].born);
    }
  }
  obstacles_.push_back({0, first - (first > 0 ? 1 : 0), [](const Flow&) {
                          return "it is the first thing that the model runs, so stage 0 would be "
                                 "empty; name only the modules that begin stages 1, 2, ...";
                        }});
  widths_.resize(model_.graph.nodes.size() + 1);
  for (uint32_t position = first; position < end_; ++position) {
    if (blocked[position] == 0 && tensors[position] > 0) widths_[position] = bytes[position];
  }
}

std::vector<ValueId> Flow::crossing(uint32_t position) const {
  std::vector<ValueId> values;
  for (uint32_t index = 0; index < lives_.size(); ++index) {
    const Life& own = lives_[index];
    if (own.carry == Carry::kSend && own.born <= position && position <= own.last) {
      values.push_back({index});
    }
  }
  return values;
}

TensorSpec Flow::spec(ValueId value, uint32_t position) const {
  const auto& type = std::get<TensorType>(inference_.types[value.index]);
  const auto since = inference_.requires_grad_after.find(value.index);
  const bool requires_grad = type.requires_grad && (since == inference_.requires_grad_after.end() ||
                                                    since->second < position);
  TensorSpec spec{
      model_.graph.values[value.index].name, {}, type.dtype, requires_grad, requires_grad};
  for (const Expr& size : type.shape) spec.shape.push_back(inference_.facts.simplify(size));
  return spec;
}

double Flow::elements(ValueId value) const {
  const auto* tensor = std::get_if<TensorType>(&inference_.types[value.index]);
  if (tensor == nullptr) return 0;
  double count = 1;
  for (const Expr& size : tensor->shape) {
    count *= static_cast<double>(inference_.facts.hint(size).value_or(0));
  }
  return std::clamp(count, 0.0, 0x1p62);
}

std::string Flow::obstacle(uint32_t position) const {
  for (const Obstacle& obstacle : obstacles_) {
    if (obstacle.first <= position && position <= obstacle.last) return obstacle.reason(*this);
  }
  return "no tensor would cross the boundary";
}

std::string Flow::name(ValueId value) const {
  return printable(life(value).born == 0 ? model_.roles[life(value).input].name
                                         : model_.graph.values[value.index].name);
}

std::string Flow::describe(uint32_t index) const {
  const Node& node = model_.graph.nodes[index];
  const std::string& module = model_.scopes[node.scope].module;
  return printable(cat(node.target, module.empty() ? "" : " in " + module,
                       node.source.empty() ? "" : cat(" (", node.source, ')')));
}

std::string Flow::why_stuck(ValueId value) const {
  const Type& type = inference_.types[value.index];
  const std::string start = cat(name(value), " would cross the boundary, but ");
  if (const auto* unknown = std::get_if<Unknown>(&type)) {
    return cat(start, "its type is unknown: ",
               unknown->reason.empty() ? describe(life(value).born - 1) : unknown->reason);
  }
  if (const auto symbol = data_symbol(type)) {
    const auto origin = inference_.origins.find(*symbol);
    return cat(
        start, std::holds_alternative<Expr>(type) ? "it" : "its shape",
        " depends on data, through ",
        describe(origin != inference_.origins.end() ? origin->second : life(value).born - 1));
  }
  return cat(start, "it is a number from ", describe(life(value).born - 1),
             ", and only tensors can be sent");
}

}  // namespace preshape
