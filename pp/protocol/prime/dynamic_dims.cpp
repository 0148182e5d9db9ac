#include "pp/protocol/prime/dynamic_dims.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// Evaluates those `formulas` of `found` that depend on the `varying` dimensions. Returns nullopt
/// if the case has a fixed size in one of those dimensions.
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

/// Guesses at the same without a trace: half a length, and a length times the size before it.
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

Dimensions DynamicDims::announced_dimensions(const StageStep& step, int64_t microbatch) const {
  Dimensions found;
  const Shapes shapes = inputs_[microbatch].shapes();
  if (setup_->plan) {
    std::vector<const TensorSpec*> specs;
    if (step.index > 0) {
      for (const TensorSpec& each : setup_->plan->boundaries.at(step.index - 1))
        specs.push_back(&each);
    }
    for (const PlanInput& input : setup_->plan->inputs) {
      if (input.stage == 0 && step.index == 0) specs.push_back(&input.tensor);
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
  if (step.index > 0 || shapes.empty()) return found;
  for (const int64_t d : setup_->settings.varying_dims) {
    if (d < std::ssize(shapes[0])) {
      found.emplace(0, d);
    } else if (microbatch == 0 && !step.history->has_run()) {
      log::warn(cat("PRESHAPE_VARYING_DIMS names dimension ", d, ", but the first input is ",
                    shape_text(shapes[0])));
    }
  }
  return found;
}

Dimensions DynamicDims::varying_dimensions(const StageStep& step, int64_t microbatch,
                                           const Forecast* incoming) const {
  if (!received_[microbatch].known()) return {};
  const Shapes shapes = inputs_[microbatch].shapes();
  Dimensions found;
  if (!context_->config.fixed_shapes) {
    found = step.history->varying(context_->training, inputs_[microbatch]);
    found.merge(announced_dimensions(step, microbatch));
  }
  // These are the dimensions whose size, in every microbatch, is one that varies upstream.
  Dimensions passed;
  for (size_t i = 0; i < shapes.size() && incoming && !incoming->varying.empty(); ++i) {
    for (size_t d = 0; d < shapes[i].size(); ++d) passed.emplace(i, d);
  }
  const std::string layout = layout_of(inputs_[microbatch]);
  for (int64_t m = 0; m < context_->microbatches; ++m) {
    if (!received_[m].known() || layout_of(inputs_[m]) != layout) continue;
    const Shapes other = inputs_[m].shapes();
    found.merge(differences(shapes, other));
    std::erase_if(passed, [&](const Dimension& at) {
      return !incoming->varying.at(m).contains(other[at.first][at.second]);
    });
  }
  found.merge(passed);
  return found;
}

void DynamicDims::assess(const StageStep& step, const StageEntry* entry, const Forecast* incoming) {
  const int64_t count = context_->microbatches;
  compiles_ = incoming && incoming->compiles;
  dimensions_.clear();
  sizes_.clear();
  hinted_.clear();
  fresh_.clear();
  untraced_.clear();
  ranges_.clear();
  if (!context_->tracks_inputs()) return;
  CompileHistory& history = *step.history;
  const bool first_call = !history.has_run(context_->training);
  if (entry && first_call) history.inherit(context_->training, entry->profiles());
  received_ = incoming ? incoming->microbatches : std::vector(count, kNoInputs);
  first_inputs_ = incoming ? incoming->first_inputs : Shapes();
  inputs_.clear();
  bool is_new = compiles_ || first_call;
  for (int64_t m = 0; m < count; ++m) {
    inputs_.push_back(all_inputs(received_[m].payload, step.given_for(m)));
    if (is_new || !context_->config.compiles || (m > 0 && inputs_[m] == inputs_[m - 1])) continue;
    is_new = received_[m].known() && !history.compilations.covers(setting(step), inputs_[m]);
  }
  if (!is_new) return;

  Compilations expected = history.compilations;
  for (int64_t m = 0; m < count; ++m) {
    dimensions_.push_back(context_->config.compiles ? varying_dimensions(step, m, incoming)
                                                    : Dimensions());
    Sizes& sizes = sizes_.emplace_back();
    if (incoming && !incoming->varying.empty()) sizes = incoming->varying.at(m);
    for (const auto& [i, d] : dimensions_[m]) sizes.insert(inputs_[m].tensors[i].shape[d]);
    std::erase_if(sizes, [](int64_t size) { return size < 2; });
    if (!received_[m].known() || expected.covers(setting(step), inputs_[m])) continue;
    expected.add(setting(step), inputs_[m], sizes);
    fresh_.push_back(m);
    if (step.compiled && !dimensions_[m].empty()) untraced_.push_back(m);
  }
  // Only the first stage may say that the step compiles, since then every rank hears of it.
  if (!incoming) compiles_ = context_->config.compiles && !fresh_.empty();
}

bool DynamicDims::any_varies() const { return !std::ranges::all_of(sizes_, &Sizes::empty); }

void DynamicDims::pass_on(const StageEntry* entry, Forecast& outgoing) const {
  outgoing.compiles = compiles_;
  outgoing.varying = sizes_;
  for (size_t m = 0; m < dimensions_.size() && entry && !outgoing.guess; ++m) {
    const Case* found =
        dimensions_[m].empty() ? nullptr : entry->formula(entry->canonical(inputs_[m]));
    if (found == nullptr) continue;
    std::vector<Expr> formulas;
    for (const TensorSpec& tensor : found->plan.boundaries[0]) {
      formulas.insert(formulas.end(), tensor.shape.begin(), tensor.shape.end());
    }
    outgoing.varying[m].merge(
        dependent(*found, formulas, inputs_[m], dimensions_[m]).value_or(Sizes()));
  }
}

std::optional<action::CompileHint> DynamicDims::hint(const StageStep& step,
                                                     const StageEntry* entry) {
  if (dimensions_.empty()) return std::nullopt;
  for (size_t m = 0; m < dimensions_.size(); ++m) {
    const StageInputs& inputs = inputs_[m];
    const Dimensions& varying = dimensions_[m];
    const Case* found =
        entry && !varying.empty() ? entry->traced(entry->canonical(inputs)) : nullptr;
    const std::optional<Sizes> inner =
        found ? dependent(*found, found->inner, inputs, varying) : std::nullopt;
    Sizes& sizes = hinted_.emplace_back(inner ? *inner : likely_dependent(inputs, varying));
    sizes.insert(sizes_[m].begin(), sizes_[m].end());
    std::erase_if(sizes, [](int64_t size) { return size < 2; });
  }
  // While a CUDA graph is captured, the host cannot read what has not run yet.
  return action::CompileHint{step.index, hinted_, step.index > 0 && !context_->captured};
}

void DynamicDims::learn(const StageStep& step, StageEntry* entry, const Boundary* upstream) {
  CompileHistory& history = *step.history;
  const bool training = context_->training;
  history.note_run(training);
  if (!context_->tracks_inputs()) return;
  std::vector<StageInputs> met;
  for (int64_t m = 0; m < context_->microbatches; ++m) {
    const Payload* received = upstream ? upstream->activations(m) : &kNoInputs.payload;
    if (received == nullptr) continue;
    StageInputs inputs = all_inputs(*received, step.given_for(m));
    if (m == 0 && !ranges_.empty() && ranges_.size() == received->tensors.size()) {
      history.observe(training, inputs, received->tensors, ranges_);
    }
    if (!context_->config.compiles || (!met.empty() && inputs == met.back())) continue;
    history.compilations.add(setting(step), inputs, hinted_.empty() ? Sizes() : hinted_[m]);
    met.push_back(std::move(inputs));
  }
  if (context_->config.compiles) history.observe(training, met);
  const std::pair<const StageEntry*, int64_t> now(entry, history.changes());
  if (entry && std::exchange(remembered_, now) != now) entry->remember(history.profiles(training));
}

}  // namespace preshape
