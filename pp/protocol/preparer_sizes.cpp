// Which of a stage's sizes vary, and which others follow from them.
#include <algorithm>

#include "pp/protocol/preparer.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// The values of those `formulas` of `found` that depend on the `varying` dimensions. Nothing if
/// the case has a fixed size in one of those.
std::optional<Sizes> dependent(const Case& found, const std::vector<Expr>& formulas,
                               const StageInputs& inputs, const Dimensions& varying) {
  std::set<std::string> moving;
  for (const auto& [i, d] : varying) {
    const Expr& size = found.plan.inputs.at(i).tensor.shape.at(d);
    if (size.constant() > 1) return std::nullopt;
    size.collect_symbols(moving);
  }
  const Bindings values = found.plan.bind(StageInputs{inputs.tensors}.shapes());
  Sizes sizes;
  for (const Expr& formula : formulas) {
    std::set<std::string> symbols;
    formula.collect_symbols(symbols);
    if (std::ranges::none_of(symbols, [&](const auto& name) { return moving.contains(name); }))
      continue;
    try {
      sizes.insert(formula.evaluate(values));
    } catch (const Error&) {
      return std::nullopt;
    }
  }
  return sizes;
}

/// Without a trace: halves, and a length that is flattened with the sizes before it.
Sizes likely_dependent(const StageInputs& inputs, const Dimensions& varying) {
  const Shapes shapes = inputs.shapes();
  Sizes sizes;
  for (const auto& [i, d] : varying) {
    const int64_t size = shapes[i][d];
    sizes.insert({size / 2, (size + 1) / 2, d > 0 ? size * shapes[i][d - 1] : size});
  }
  for (const auto& shape : shapes) {
    for (const int64_t size : shape) sizes.erase(size);
  }
  return sizes;
}

}  // namespace

Dimensions Preparer::announced_dimensions(int64_t microbatch) const {
  Dimensions found;
  const Shapes shapes = inputs_[microbatch].shapes();
  if (setup_->plan) {
    std::vector<const TensorSpec*> specs;
    if (step().index > 0) {
      for (const TensorSpec& each : setup_->plan->boundaries.at(step().index - 1))
        specs.push_back(&each);
    }
    for (const PlanInput& input : setup_->plan->inputs) {
      if (input.stage == 0 && step().index == 0) specs.push_back(&input.tensor);
    }
    for (size_t i = 0; i < std::min(specs.size(), shapes.size()); ++i) {
      const std::string& name = inputs_[microbatch].tensors[i].name;
      const auto named = std::ranges::find(specs, name, &TensorSpec::name);
      const TensorSpec& spec = named == specs.end() || name.empty() ? *specs[i] : **named;
      for (size_t d = 0; d < std::min(spec.shape.size(), shapes[i].size()); ++d) {
        if (!spec.shape[d].constant()) found.emplace(i, d);
      }
    }
  }
  if (step().index > 0 || shapes.empty()) return found;
  for (const int64_t d : setup_->settings.varying_dims) {
    if (d < std::ssize(shapes[0])) {
      found.emplace(0, d);
    } else if (microbatch == 0 && !warmth().has_run()) {
      log::warn(cat("PRESHAPE_VARYING_DIMS names dimension ", d, ", but the first input is ",
                    shape_text(shapes[0])));
    }
  }
  return found;
}

Dimensions Preparer::varying_dimensions(int64_t microbatch, const Forecast* incoming) const {
  if (!is_known(microbatch)) return {};
  const Shapes shapes = inputs_[microbatch].shapes();
  Dimensions found;
  if (!rules_->terms.fixed_shapes) {
    found = warmth().varying(rules_->training, inputs_[microbatch]);
    found.merge(announced_dimensions(microbatch));
  }
  // Those that have, in every microbatch, a size that varies upstream.
  Dimensions passed;
  for (size_t i = 0; i < shapes.size() && incoming && !incoming->varying.empty(); ++i) {
    for (size_t d = 0; d < shapes[i].size(); ++d) passed.emplace(i, d);
  }
  const std::string layout = layout_of(inputs_[microbatch]);
  for (int64_t m = 0; m < rules_->microbatches; ++m) {
    if (!is_known(m) || layout_of(inputs_[m]) != layout) continue;
    const Shapes other = inputs_[m].shapes();
    found.merge(differences(shapes, other));
    std::erase_if(passed, [&](const Dimension& at) {
      return !incoming->varying.at(m).contains(other[at.first][at.second]);
    });
  }
  found.merge(passed);
  return found;
}

void Preparer::pass_on(Forecast& outgoing) const {
  outgoing.compiles = compiles_;
  outgoing.varying = brief_.varying;
  const Predictor* predictor = stage_->predictor();
  for (size_t m = 0; m < varying_.size() && predictor && !outgoing.guess; ++m) {
    const Case* found =
        varying_[m].empty() ? nullptr : predictor->formula(predictor->canonical(inputs_[m]));
    if (found == nullptr) continue;
    std::vector<Expr> formulas;
    for (const TensorSpec& tensor : found->plan.boundaries[0]) {
      formulas.insert(formulas.end(), tensor.shape.begin(), tensor.shape.end());
    }
    outgoing.varying[m].merge(
        dependent(*found, formulas, inputs_[m], varying_[m]).value_or(Sizes()));
  }
}

Sizes Preparer::dynamic_sizes(int64_t microbatch) const {
  const StageInputs& inputs = inputs_[microbatch];
  const Dimensions& varying = varying_[microbatch];
  const Predictor* predictor = varying.empty() ? nullptr : stage_->predictor();
  const Case* found = predictor ? predictor->traced(predictor->canonical(inputs)) : nullptr;
  const std::optional<Sizes> inner =
      found ? dependent(*found, found->inner, inputs, varying) : std::nullopt;
  Sizes sizes = inner ? *inner : likely_dependent(inputs, varying);
  sizes.insert(brief_.varying[microbatch].begin(), brief_.varying[microbatch].end());
  std::erase_if(sizes, [](int64_t size) { return size < 2; });
  return sizes;
}

}  // namespace preshape
