#include "shape_infer/cut/points.h"

#include <algorithm>
#include <unordered_set>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

class StartFinder {
 public:
  explicit StartFinder(const Model& model) : scopes_(model.scopes), seen_(model.scopes.size()) {}

  void add(const Node& node, uint32_t position, bool nested) {
    // A region takes its scope from any one of its nodes, so theirs are what counts.
    const bool region = region_of(node) != nullptr;
    if (!region) add_scope(node.scope, position, nested);
    for (const NamedArgument& named : node.arguments) {
      const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&named.argument.value);
      if (graph == nullptr) continue;
      for (const Node& inner : (*graph)->nodes) {
        add(inner, position, nested || !region || &inner != (*graph)->nodes.data());
      }
    }
  }

  std::vector<CutPoint> take() { return std::move(points_); }

 private:
  void add_scope(uint32_t scope, uint32_t position, bool nested) {
    if (scope == 0 || seen_[scope]) return;
    seen_[scope] = true;
    add_scope(scopes_[scope].parent, position, nested);
    // A ModuleList is never called, so it has no scope of its own.
    const std::string_view module = scopes_[scope].module;
    for (size_t end = 0; end != std::string_view::npos;) {
      end = module.find('.', end + 1);
      const std::string_view name = module.substr(0, end);
      if (names_.insert(name).second) points_.push_back({std::string(name), position, nested});
    }
  }

  const std::vector<Scope>& scopes_;
  std::vector<bool> seen_;
  std::unordered_set<std::string_view> names_;
  std::vector<CutPoint> points_;
};

std::string unknown_module(const std::string& name, const std::vector<CutPoint>& starts) {
  std::vector<std::string> names;
  names.reserve(starts.size());
  for (const CutPoint& start : starts) names.push_back(start.module);
  return cat("cannot cut at \"", printable(name),
             "\": the traced graph runs no module of that name",
             names.empty() ? "" : "; the nearest is " + printable(nearest(name, names)));
}

std::string nearest_cut(const Flow& flow, const std::vector<CutPoint>& starts, uint32_t position) {
  const CutPoint* best = nullptr;
  const auto distance = [position](const CutPoint& point) {
    return std::abs(int64_t{point.position} - position);
  };
  for (const CutPoint& point : starts) {
    if (point.nested || !flow.width(point.position)) continue;
    // Of the modules that begin together, name a block, and not the list that holds it.
    const bool block =
        best != nullptr && point.position == best->position && point.module == best->module + ".0";
    if (best == nullptr || block || distance(point) < distance(*best)) best = &point;
  }
  return best == nullptr ? "No cut of this model works"
                         : cat("The nearest cut that works is ", printable(best->module));
}

}  // namespace

std::vector<CutPoint> module_starts(const Model& model) {
  StartFinder finder(model);
  for (uint32_t index = 0; index < model.graph.nodes.size(); ++index) {
    finder.add(model.graph.nodes[index], index, false);
  }
  return finder.take();
}

std::vector<CutPoint> named_cuts(const Flow& flow, const std::vector<std::string>& modules) {
  const std::vector<CutPoint> starts = module_starts(flow.model());
  std::vector<CutPoint> cuts;
  for (const std::string& module : modules) {
    const auto found = std::ranges::find(starts, module, &CutPoint::module);
    if (found == starts.end()) throw Error(unknown_module(module, starts));
    const std::string start = cat("cannot cut at ", printable(module), ": ");
    if (found->nested || !flow.width(found->position)) {
      throw Error(cat(start,
                      found->nested ? "it begins inside an autocast, no_grad or control-flow region"
                                    : flow.obstacle(found->position),
                      ". ", nearest_cut(flow, starts, found->position)));
    }
    if (!cuts.empty() && found->position <= cuts.back().position) {
      const std::string previous = printable(cuts.back().module);
      throw Error(found->position == cuts.back().position
                      ? cat(start, "it begins where ", previous, " does, so a stage would be empty")
                      : cat(start, "it runs before ", previous,
                            "; name the modules in the order in which they run"));
    }
    cuts.push_back(*found);
  }
  return cuts;
}

}  // namespace preshape
