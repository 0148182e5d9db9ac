#include "shape_infer/modules/outline.h"

#include <algorithm>
#include <set>

#include "shape_infer/cut/needs.h"
#include "shape_infer/modules/heads.h"
#include "shape_infer/modules/slices.h"
#include "shape_infer/support/error.h"

namespace preshape {
namespace {

void renumber(Argument& argument, const std::vector<ValueId>& ids) {
  if (auto* id = std::get_if<ValueId>(&argument.value)) *id = ids[id->index];
  if (auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (Argument& item : *list) renumber(item, ids);
  }
}

bool names_device(const Node& node, const std::string& kind) {
  if (node.target == kEnterAutocast || node.target == "higher_order.wrap_with_autocast")
    return true;
  return std::ranges::any_of(node.arguments, [&](const NamedArgument& named) {
    const auto names = [&](const Node& inner) { return names_device(inner, kind); };
    if (const Graph* nested = graph_of(named)) return std::ranges::any_of(nested->nodes, names);
    const auto* device = std::get_if<Device>(&named.argument.value);
    return device != nullptr && device->kind == kind;
  });
}

class Outliner {
 public:
  Outliner(const Flow& flow, const Segment& stage)
      : flow_(flow), stage_(stage), scopes_(flow.model().scopes), called_(scopes_.size()) {
    out_.types = flow.inference().types;
    out_.device = traced_device(flow.model().graph);
    for (const StageWeight& weight : stage.weights) {
      out_.weights[flow.model().graph.inputs[weight.input].index] = weight.name;
    }
    for (const ValueId value : stage.sent) out_.outputs.push_back({value});
    if (stage.sent.empty()) out_.outputs = flow.model().graph.outputs;
    for (const StageSize& size : stage.sizes) sizes_.insert(size.value.index);
  }

  Outline run() {
    const SizeSolver solver = solver_of(stage_.received);
    for (const uint32_t index : stage_.nodes) {
      add(flow_.model().graph.nodes[index], index >= stage_.begin, solver);
    }
    for (size_t i = 0; i < regions_.size(); ++i) hoist(regions_[regions_.size() - 1 - i]);
    skip_whole_slices(out_);
    nest();
    for (size_t i = out_.calls.size(); i-- > 0;) connect(out_.calls[i], i == 0);
    std::set<uint32_t> returned;
    for (const Argument& output : out_.outputs) {
      for_each_value(output, [&](ValueId value) { returned.insert(value.index); });
    }
    find_results(out_.calls[0], returned);
    return std::move(out_);
  }

 private:
  /// The positions of a region's first and last marker in Outline::nodes.
  using Region = std::pair<size_t, size_t>;

  Expr size_of(ValueId value) const {
    return flow_.inference().facts.simplify(std::get<Expr>(out_.types[value.index]));
  }

  SizeSolver solver_of(const std::vector<ValueId>& tensors) const {
    std::vector<Shape> shapes;
    for (const ValueId value : tensors) {
      Shape& shape = shapes.emplace_back();
      if (const auto* type = std::get_if<TensorType>(&out_.types[value.index])) {
        for (const Expr& size : type->shape)
          shape.push_back(flow_.inference().facts.simplify(size));
      }
    }
    return SizeSolver(shapes);
  }

  bool is_size(const Node& node, const SizeSolver& solver) const {
    const std::string_view name = aten_name(node);
    return (name == "sym_size" || name == "sym_numel" || is_arithmetic(node)) &&
           node.outputs.size() == 1 &&
           std::holds_alternative<Expr>(out_.types[node.outputs[0].index]) &&
           solver.missing(size_of(node.outputs[0])).empty();
  }

  bool within(uint32_t outer, uint32_t scope) const {
    while (scope != outer && scope != 0) scope = scopes_[scope].parent;
    return scope == outer;
  }

  void add(const Node& node, bool own, const SizeSolver& solver) {
    if (is_annotation(node)) return;
    if (is_size(node, solver)) {
      sizes_.insert(node.outputs[0].index);
    } else if (const Graph* body = region_of(node)) {
      add_region(node, *body, own, solver);
    } else {
      free_head_count(out_.nodes.emplace_back(node), out_.types, flow_.inference().facts);
      for (uint32_t s = node.scope; own && s != 0; s = scopes_[s].parent) called_[s] = true;
    }
  }

  void add_region(const Node& node, const Graph& body, bool own, const SizeSolver& solver) {
    const auto graph = std::ranges::find_if(node.arguments, graph_of);
    const bool autocast = node.target.ends_with("autocast");
    const size_t first = out_.nodes.size();
    out_.nodes.push_back(
        {std::string(autocast ? kEnterAutocast : kEnterGradMode), {node.arguments.begin(), graph}});
    std::vector<ValueId> ids;
    for (const Value& value : body.values) {
      ids.push_back({static_cast<uint32_t>(out_.types.size())});
      out_.types.push_back(value.recorded);
    }
    if (std::ssize(body.inputs) != node.arguments.end() - graph - 1) {
      throw Error("the graph has a region that does not fit its operands");
    }
    const auto rename = [&](const Argument& from, ValueId to) {
      out_.nodes.push_back({std::string(kRename), {{"", from}}, {to}, node.scope});
    };
    const uint32_t fresh = ids.empty() ? 0 : ids[0].index;
    for (size_t i = 0; i < body.inputs.size(); ++i) {
      const Argument& operand = graph[static_cast<ptrdiff_t>(i) + 1].argument;
      ValueId& id = ids[body.inputs[i].index];
      if (const auto* outer = std::get_if<ValueId>(&operand.value)) {
        id = *outer;
      } else {
        rename(operand, id);
      }
    }
    std::vector<size_t> renamed;
    for (size_t i = 0; i < std::min(node.outputs.size(), body.outputs.size()); ++i) {
      const auto* id = std::get_if<ValueId>(&body.outputs[i].value);
      if (id != nullptr && ids[id->index].index >= fresh) {
        ids[id->index] = node.outputs[i];
      } else {
        renamed.push_back(i);
      }
    }
    for (Node inner : body.nodes) {
      for (NamedArgument& named : inner.arguments) renumber(named.argument, ids);
      for (ValueId& output : inner.outputs) output = ids[output.index];
      add(inner, own, solver);
    }
    uint32_t scope = first + 1 < out_.nodes.size() ? out_.nodes.back().scope : node.scope;
    for (size_t i = first + 1; i < out_.nodes.size(); ++i) {
      while (!within(scope, out_.nodes[i].scope)) scope = scopes_[scope].parent;
    }
    out_.nodes[first].scope = scope;
    regions_.emplace_back(first, out_.nodes.size());
    out_.nodes.push_back({std::string(kLeaveRegion), {}, {}, scope});
    for (const size_t i : renamed) {
      Argument result = body.outputs[i];
      renumber(result, ids);
      rename(result, node.outputs[i]);
      out_.nodes.back().scope = scope;
    }
  }

  /// A region that covers a whole call goes around it, and leaves the module plain.
  void hoist(const Region& region) {
    std::vector<Node>& nodes = out_.nodes;
    const auto [first, last] = region;
    uint32_t scope = nodes[first].scope;
    while (scope != 0 && (first == 0 || !within(scope, nodes[first - 1].scope)) &&
           (last + 1 == nodes.size() || !within(scope, nodes[last + 1].scope))) {
      scope = scopes_[scope].parent;
    }
    nodes[first].scope = nodes[last].scope = scope;
  }

  /// The calls that a node runs in, outermost first. Left out are the modules of earlier stages
  /// that only lend a recomputed node, and those that their caller does not hold.
  std::vector<uint32_t> path_to(uint32_t scope) const {
    if (scope == 0) return {0};
    std::vector<uint32_t> path = path_to(scopes_[scope].parent);
    const std::string& module = scopes_[scope].module;
    const auto holds = [&](const auto& weight) { return !below(module, weight.second).empty(); };
    const bool addressable = module.find_first_of("([") == std::string::npos &&
                             module.find("_modules.") == std::string::npos;
    if (addressable && !below(scopes_[path.back()].module, module).empty() &&
        (called_[scope] || std::ranges::any_of(out_.weights, holds))) {
      path.push_back(scope);
    }
    return path;
  }

  void nest() {
    std::vector<ModuleCall>& calls = out_.calls;
    calls.emplace_back();
    std::vector<uint32_t> open = {0};
    for (uint32_t index = 0; index < out_.nodes.size(); ++index) {
      const std::vector<uint32_t> path = path_to(out_.nodes[index].scope);
      size_t depth = 1;
      while (depth < std::min(path.size(), open.size()) &&
             calls[open[depth]].scope == path[depth]) {
        ++depth;
      }
      for (open.resize(depth); depth < path.size(); ++depth) {
        const auto call = static_cast<uint32_t>(calls.size());
        calls[open.back()].steps.push_back({true, call});
        calls.push_back({path[depth]});
        open.push_back(call);
      }
      calls[open.back()].steps.push_back({false, index});
    }
    made_.resize(calls.size());
  }

  template <typename Visit>
  void for_each_use(const ModuleCall::Step& step, const Visit& visit) const {
    if (!step.is_call) return for_each_value(out_.nodes[step.index], visit);
    std::ranges::for_each(out_.calls[step.index].arguments, visit);
    std::ranges::for_each(out_.calls[step.index].keywords, visit);
  }

  /// Finds where each value that the call uses comes from. Its own calls are connected already.
  void connect(ModuleCall& call, bool root) {
    std::vector<ValueId>& made = made_[&call - out_.calls.data()];
    std::set<uint32_t> known;
    std::vector<ValueId> sizes;
    if (root) call.arguments = stage_.received;
    for (const ValueId value : call.arguments) known.insert(value.index);
    const auto use = [&](ValueId value) {
      if (!known.insert(value.index).second) return;
      const Type& type = out_.types[value.index];
      if (const auto weight = out_.weights.find(value.index); weight != out_.weights.end()) {
        // Each block numbers its literal tensors differently, so the stage hands them down.
        const bool literal = weight->second.find("lifted_tensor_") != std::string::npos;
        const bool held = !literal && !below(scopes_[call.scope].module, weight->second).empty();
        (root || held ? call.weights : call.keywords).push_back(value);
      } else if (sizes_.contains(value.index)) {
        sizes.push_back(value);
      } else {
        const bool tensor =
            std::holds_alternative<TensorType>(type) || std::holds_alternative<Unknown>(type);
        (tensor ? call.arguments : call.keywords).push_back(value);
      }
    };
    for (const ModuleCall::Step& step : call.steps) {
      for_each_use(step, use);
      call.needs_device |= step.is_call ? out_.calls[step.index].needs_device
                                        : names_device(out_.nodes[step.index], out_.device);
      for (const ValueId value :
           step.is_call ? made_[step.index] : out_.nodes[step.index].outputs) {
        known.insert(value.index);
        made.push_back(value);
      }
    }
    if (root) {
      for (const Argument& output : out_.outputs) for_each_value(output, use);
    }
    if (sizes.empty()) return;
    const SizeSolver solver = solver_of(call.arguments);
    for (const ValueId value : sizes) {
      if (const Expr size = size_of(value); solver.missing(size).empty()) {
        call.sizes.push_back({value, solver.rebuild(size)});
      } else {
        call.keywords.push_back(value);
      }
    }
  }

  /// `wanted` is what the call must have by its end.
  void find_results(const ModuleCall& call, std::set<uint32_t> wanted) {
    for (size_t i = call.steps.size(); i-- > 0;) {
      const ModuleCall::Step& step = call.steps[i];
      if (step.is_call) {
        ModuleCall& inner = out_.calls[step.index];
        std::set<uint32_t> results;
        for (const ValueId value : made_[step.index]) {
          if (!wanted.contains(value.index)) continue;
          inner.results.push_back(value);
          results.insert(value.index);
        }
        put_main_result_first(inner);
        find_results(inner, std::move(results));
      }
      for_each_use(step, [&](ValueId value) { wanted.insert(value.index); });
    }
  }

  /// Hooks and tensor-parallel plans take the first result for a block's new hidden state.
  void put_main_result_first(ModuleCall& call) const {
    if (call.results.size() < 2 || call.arguments.empty()) return;
    const auto* input = std::get_if<TensorType>(&out_.types[call.arguments[0].index]);
    const auto* last = std::get_if<TensorType>(&out_.types[call.results.back().index]);
    const auto* first = std::get_if<TensorType>(&out_.types[call.results.front().index]);
    const auto is_like_input = [&](const TensorType* type) {
      return input != nullptr && type != nullptr &&
             std::ranges::equal(type->shape, input->shape, &Expr::same);
    };
    if (is_like_input(last) && !is_like_input(first)) {
      std::ranges::rotate(call.results, call.results.end() - 1);
    }
  }

  const Flow& flow_;
  const Segment& stage_;
  const std::vector<Scope>& scopes_;
  Outline out_;
  /// By scope: whether it has a node that is this stage's own.
  std::vector<bool> called_;
  /// The integers that each call works out for itself.
  std::set<uint32_t> sizes_;
  /// An inner region comes before its outer one.
  std::vector<Region> regions_;
  /// By call: all that it and its own calls compute.
  std::vector<std::vector<ValueId>> made_;
};

}  // namespace

std::string_view below(std::string_view module, std::string_view name) {
  if (module.empty()) return name;
  const bool inside =
      name.size() > module.size() && name.starts_with(module) && name[module.size()] == '.';
  return inside ? name.substr(module.size() + 1) : std::string_view();
}

Outline outline_of(const Flow& flow, const Segment& stage) { return Outliner(flow, stage).run(); }

}  // namespace preshape
