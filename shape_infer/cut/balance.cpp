// Cutting into N stages: first the lightest heaviest stage, then the narrowest boundaries.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "shape_infer/cut/cover.h"
#include "shape_infer/cut/points.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// How much heavier the heaviest stage may be for the sake of narrower boundaries.
constexpr double kSlack = 1.05;
/// Among equally narrow choices, the weight given to spreading the work evenly.
constexpr double kEvenness = 0.01;
/// Blocks are opened up until there are this many layers for each stage, or none is left.
constexpr int64_t kLayersPerStage = 2;
constexpr int kMaxLevel = 3;

/// A place where a stage may begin, with the totals of all that runs before it.
struct Candidate {
  const CutPoint* point = nullptr;
  double cost = 0;
  int64_t weights = 0;
  double width = 0;
};

bool is_index(std::string_view part) {
  return part.find_first_not_of("0123456789") == std::string_view::npos;
}

/// 1 for layers.3 and for lm_head, 2 for layers.3.experts.0, and 0 for a part of a block.
int block_level(std::string_view module) {
  int indices = 0;
  bool last = false;
  for (size_t start = 0; start <= module.size();) {
    const size_t end = std::min(module.find('.', start), module.size());
    last = is_index(module.substr(start, end - start));
    indices += last ? 1 : 0;
    start = end + 1;
  }
  return indices == 0 ? 1 : last ? indices : 0;
}

/// For each position, the uses of weight matrices before it; of any tensor if there are none.
std::vector<int64_t> count_weights(const Flow& flow) {
  const Model& model = flow.model();
  std::vector<int64_t> counts(flow.end() + 1);
  for (uint32_t index = 0; index < flow.end(); ++index) {
    counts[index + 1] = counts[index];
    if (is_annotation(model.graph.nodes[index])) continue;
    for_each_value(model.graph.nodes[index], [&](ValueId value) {
      const Flow::Life& life = flow.life(value);
      if (life.carry == Carry::kHold &&
          model.roles[life.input].kind == InputRole::Kind::kParameter &&
          std::get<TensorType>(flow.inference().types[value.index]).shape.size() > 1) {
        ++counts[index + 1];
      }
    });
  }
  if (counts.back() == 0) std::iota(counts.begin(), counts.end(), 0);
  return counts;
}

/// The start of the model, the possible cuts, and its end.
std::vector<Candidate> candidates(const Flow& flow, const std::vector<CutPoint>& starts,
                                  int level) {
  std::vector<double> costs(flow.end() + 1);
  for (uint32_t index = 0; index < flow.end(); ++index) {
    const double cost = flow.inference().costs[index];
    costs[index + 1] = costs[index] + (cost >= 1 ? std::min(cost, 1e100) : 1);
  }
  const std::vector<int64_t> weights = count_weights(flow);
  std::vector<Candidate> list(1);
  for (const CutPoint& point : starts) {
    const int own = block_level(point.module);
    const auto width = flow.width(point.position);
    if (own == 0 || own > level || point.nested || !width) continue;
    const CutPoint* previous = list.back().point;
    if (previous == nullptr || previous->position != point.position) {
      list.push_back({&point, costs[point.position], weights[point.position], *width});
    } else if (point.module == previous->module + ".0" && !previous->module.ends_with(".0") &&
               own == 1) {
      list.back().point = &point;
    }
  }
  list.push_back({nullptr, costs.back(), weights.back()});
  return list;
}

/// The most stages with weights that the candidates allow.
int64_t count_layers(const std::vector<Candidate>& list) {
  int64_t layers = 0;
  for (size_t i = 1; i < list.size(); ++i) layers += list[i].weights > list[i - 1].weights ? 1 : 0;
  return layers;
}

}  // namespace

std::vector<CutPoint> balanced_cuts(const Flow& flow, int64_t stages) {
  if (stages == 1) return {};
  const std::vector<CutPoint> starts = module_starts(flow.model());
  std::vector<Candidate> list;
  for (int level = 1; level <= kMaxLevel && count_layers(list) / kLayersPerStage < stages;
       ++level) {
    list = candidates(flow, starts, level);
  }
  if (const int64_t layers = count_layers(list); layers < stages) {
    std::string reason;
    for (const CutPoint& point : starts) {
      if (!reason.empty() || block_level(point.module) != 1 || &point == starts.data() ||
          point.position == starts[0].position || (!point.nested && flow.width(point.position))) {
        continue;
      }
      reason = cat(". There can be no cut at ", printable(point.module), ": ",
                   point.nested ? "it begins inside an autocast, no_grad or control-flow region"
                                : flow.obstacle(point.position));
    }
    throw Error(cat("cannot make ", stages, " stages: the model has only ", layers,
                    layers == 1 ? " layer" : " layers", " with weights to share out", reason));
  }
  const double heaviest =
      cover(list, stages, INFINITY, [](double score, double cost, const Candidate&) {
        return std::max(score, cost);
      }).first;
  double narrowest = INFINITY;
  for (const Candidate& candidate : list) {
    if (candidate.point != nullptr) narrowest = std::min(narrowest, std::max(candidate.width, 1.0));
  }
  const auto add = [&](double score, double cost, const Candidate& last) {
    return score + last.width / narrowest + kEvenness * std::pow(cost / heaviest, 2);
  };
  std::vector<CutPoint> cuts;
  for (const size_t index : cover(list, stages, heaviest * kSlack, add).second) {
    cuts.push_back(*list[index].point);
  }
  return cuts;
}

}  // namespace preshape
