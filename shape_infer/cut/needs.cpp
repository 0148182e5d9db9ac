#include "shape_infer/cut/needs.h"

#include <algorithm>
#include <unordered_set>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

std::string_view owner(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

/// The unused weights that could be further names of `weight`, as indices into Model::roles.
std::vector<size_t> possible_twins(const Flow& flow, ValueId weight) {
  const Model& model = flow.model();
  const InputRole& role = model.roles[flow.life(weight).input];
  const auto& type = std::get<TensorType>(model.graph.values[weight.index].recorded);
  std::vector<size_t> twins;
  for (size_t input = 0; input < model.roles.size(); ++input) {
    const InputRole& other = model.roles[input];
    const ValueId value = model.graph.inputs[input];
    if (flow.life(value).used || other.kind != role.kind || other.storage != role.storage) continue;
    const auto& other_type = std::get<TensorType>(model.graph.values[value.index].recorded);
    if (other_type.dtype == type.dtype &&
        std::ranges::equal(other_type.shape, type.shape, &Expr::same)) {
      twins.push_back(input);
    }
  }
  return twins;
}

/// The tracer uses one name of a tied parameter everywhere, and leaves the others unused. This
/// finds the name that the module of `user` has for it, which works for meta weights too.
std::string local_name(const Flow& flow, ValueId weight, const Node* user) {
  const Model& model = flow.model();
  const InputRole& role = model.roles[flow.life(weight).input];
  if (user == nullptr || role.kind != InputRole::Kind::kParameter) return role.name;
  const std::string& module = model.scopes[user->scope].module;
  if (owner(role.name) == module) return role.name;
  for (const size_t twin : possible_twins(flow, weight)) {
    if (owner(model.roles[twin].name) == module) return model.roles[twin].name;
  }
  return role.name;
}

}  // namespace

std::vector<std::string> tied_names(const Flow& flow, ValueId weight) {
  const Model& model = flow.model();
  const InputRole& role = model.roles[flow.life(weight).input];
  std::vector<std::string> names = {role.name};
  const std::vector<size_t> twins = possible_twins(flow, weight);
  if (twins.empty()) return names;
  const auto add = [&names](const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  for (const Node& node : model.graph.nodes) {
    for_each_value(node, [&](ValueId value) {
      if (value.index == weight.index) add(local_name(flow, weight, &node));
    });
  }
  // A module may hold it and not use it, as T5's `shared` does, or the parent of BERT's decoder.
  const bool tied = names.size() > 1 || !role.storage.empty();
  for (const size_t twin : twins) {
    const std::string& name = model.roles[twin].name;
    const std::string_view leaf = std::string_view(role.name).substr(owner(role.name).size());
    if (tied || name == cat(owner(owner(role.name)), leaf)) add(name);
  }
  return names;
}

std::vector<ValueId> user_inputs(const Model& model) {
  std::vector<ValueId> inputs;
  for (size_t i = 0; i < model.roles.size(); ++i) {
    if (model.roles[i].kind == InputRole::Kind::kUser) inputs.push_back(model.graph.inputs[i]);
  }
  return inputs;
}

void find_needs(const Flow& flow, uint32_t begin, uint32_t end, Segment& stage) {
  const Graph& graph = flow.model().graph;
  stage.begin = begin;
  std::unordered_set<uint32_t> present;
  for (const ValueId value : stage.received) {
    present.insert(value.index);
    if (begin > 0 && flow.effects().last_write(value) >= begin) stage.written.push_back(value);
  }
  const auto need = [&](ValueId value, const Node* user) {
    const Flow::Life& life = flow.life(value);
    if (life.born > begin || !present.insert(value.index).second) return;
    if (life.carry == Carry::kHold) {
      stage.weights.push_back({life.input, local_name(flow, value, user)});
    } else if (life.carry == Carry::kRebuild) {
      const auto& size = std::get<Expr>(flow.inference().types[value.index]);
      stage.sizes.push_back({value, flow.inference().facts.simplify(size)});
    } else if (life.carry == Carry::kRecompute) {
      stage.nodes.push_back(life.born - 1);
    } else {
      throw Error(cat("it needs ", printable(graph.values[value.index].name),
                      ", which the boundary before it lacks"));
    }
  };
  for (uint32_t index = begin; index < end; ++index) {
    if (!is_annotation(graph.nodes[index])) stage.nodes.push_back(index);
  }
  for (uint32_t index = flow.end(); index < graph.nodes.size(); ++index) {
    if (begin <= flow.place(index) && flow.place(index) < end) stage.nodes.push_back(index);
  }
  for (const ValueId value : stage.sent) need(value, nullptr);
  if (end == flow.end()) {
    for (const Argument& output : graph.outputs) {
      for_each_value(output, [&](ValueId value) { need(value, nullptr); });
    }
  }
  // The list grows as recomputed nodes join it.
  for (size_t next = 0; next < stage.nodes.size();) {
    const Node& node = graph.nodes[stage.nodes[next++]];
    for_each_value(node, [&](ValueId value) { need(value, &node); });
  }
  std::ranges::sort(stage.nodes);
  stage.nodes.erase(std::unique(stage.nodes.begin(), stage.nodes.end()), stage.nodes.end());
  std::ranges::sort(stage.weights, {}, &StageWeight::input);
}

SizeSolver::SizeSolver(const std::vector<Shape>& shapes) {
  for (size_t i = 0; i < shapes.size(); ++i) {
    for (size_t dim = 0; dim < shapes[i].size(); ++dim) {
      const Expr& size = shapes[i][dim];
      if (!size.constant()) dims_.emplace_back(size, Expr::symbol(size_symbol(i, dim)));
    }
  }
  std::ranges::stable_sort(dims_, {}, [](const auto& dim) { return dim.first.weight(); });
  for (size_t known = SIZE_MAX; known != solved_.size();) {
    known = solved_.size();
    for (const auto& [size, symbol] : dims_) {
      const std::set<std::string> open = open_symbols(size);
      const auto value = open.size() == 1 ? solve(size, *open.begin(), symbol) : std::nullopt;
      if (value) solved_[*open.begin()] = value->substitute(solved_);
    }
  }
}

std::set<std::string> SizeSolver::open_symbols(const Expr& size) const {
  std::set<std::string> names;
  size.collect_symbols(names);
  std::erase_if(names, [this](const std::string& name) { return solved_.contains(name); });
  return names;
}

const Expr* SizeSolver::dimension_of(const Expr& size) const {
  const auto same =
      std::ranges::find_if(dims_, [&](const auto& dim) { return dim.first.same(size); });
  return same == dims_.end() ? nullptr : &same->second;
}

std::set<std::string> SizeSolver::missing(const Expr& size) const {
  return dimension_of(size) != nullptr ? std::set<std::string>() : open_symbols(size);
}

Expr SizeSolver::rebuild(const Expr& size) const {
  const Expr* dimension = dimension_of(size);
  return dimension != nullptr ? *dimension : size.substitute(solved_);
}

std::set<std::string> rebuild_sizes(const Flow& flow, Segment& stage) {
  std::vector<Shape> shapes;
  shapes.reserve(stage.received.size());
  for (const ValueId value : stage.received) shapes.push_back(flow.spec(value, 0).shape);
  const SizeSolver solver(shapes);
  std::set<std::string> missing;
  for (const StageSize& each : stage.sizes) missing.merge(solver.missing(each.size));
  if (!missing.empty()) return missing;
  for (StageSize& each : stage.sizes) each.size = solver.rebuild(each.size);
  return {};
}

}  // namespace preshape
