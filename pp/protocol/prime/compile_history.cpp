#include "pp/protocol/prime/compile_history.h"

#include <algorithm>
#include <utility>

namespace preshape {
namespace {

/// torch.compile stops compiling a function after this many variants.
constexpr int64_t kMaxPatterns = 8;
constexpr size_t kMaxHistories = 64;
/// How many steps of one size make a size static again in the next run: when it has varied in this
/// run, and when only an earlier run says so.
constexpr int64_t kStepsToForget = 500;
constexpr int64_t kStepsToDisbelieve = 2;

}  // namespace

Dimensions differences(const Shapes& left, const Shapes& right) {
  Dimensions found;
  for (size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
    for (size_t d = 0; d < left[i].size(); ++d) {
      if (left[i][d] != right[i].at(d)) found.emplace(i, d);
    }
  }
  return found;
}

bool Compilations::covers(int64_t setting, const StageInputs& inputs) const {
  const std::string layout = layout_of(inputs);
  const Shapes shapes = inputs.shapes();
  const auto fits = [&](const Pattern& pattern) {
    const auto is_dynamic = [&](const Dimension& at) {
      const bool dynamic = dynamism == Dynamism::kAlways || pattern.dynamic.contains(at);
      return dynamic && dynamism != Dynamism::kNever &&
             std::min(pattern.shapes[at.first][at.second], shapes[at.first][at.second]) > 1;
    };
    return pattern.setting == setting && pattern.layout == layout &&
           std::ranges::all_of(differences(pattern.shapes, shapes), is_dynamic);
  };
  return std::ranges::any_of(patterns_, fits) ||
         std::ranges::count(patterns_, setting, &Pattern::setting) >= kMaxPatterns;
}

void Compilations::add(int64_t setting, const StageInputs& inputs, const Sizes& hinted) {
  if (covers(setting, inputs)) return;
  Pattern added{setting, layout_of(inputs), inputs.shapes()};
  for (const Pattern& earlier : patterns_) {
    if (earlier.layout != added.layout) continue;
    added.dynamic.merge(differences(earlier.shapes, added.shapes));
  }
  for (size_t i = 0; i < added.shapes.size() && dynamism == Dynamism::kHinted; ++i) {
    for (size_t d = 0; d < added.shapes[i].size(); ++d) {
      if (hinted.contains(added.shapes[i][d])) added.dynamic.emplace(i, d);
    }
  }
  patterns_.push_back(std::move(added));
}

void CompileHistory::inherit(bool training, const InputProfiles& profiles) {
  for (const auto& [layout, profile] : profiles) {
    History& history = histories_[{training, layout}];
    history.values = {{}, profile.shapes, profile.ranges};
    for (size_t i = 0; i < profile.varying.size(); ++i) {
      for (const int64_t d : profile.varying[i]) history.varied[{i, d}] = kStepsToDisbelieve;
    }
  }
}

// Evaluation follows training, but a length that only evaluation changes leaves training static.
Dimensions CompileHistory::varying(bool training, const StageInputs& inputs) const {
  Dimensions found;
  const Shapes shapes = inputs.shapes();
  for (const bool mode : {true, training}) {
    const auto history = histories_.find({mode, layout_of(inputs)});
    if (history == histories_.end()) continue;
    if (mode == training) found.merge(differences(history->second.last, shapes));
    for (const auto& [at, steps] : history->second.varied) {
      if (at.first < shapes.size() && at.second < shapes[at.first].size()) found.insert(at);
    }
  }
  return found;
}

const InputProfile* CompileHistory::valid_values(const StageInputs& inputs,
                                                 const Signature& received) const {
  for (const bool mode : {true, false}) {
    const auto found = histories_.find({mode, layout_of(inputs)});
    if (found != histories_.end() && found->second.values.is_valid_for(received)) {
      return &found->second.values;
    }
  }
  return nullptr;
}

void CompileHistory::observe(bool training, const std::vector<StageInputs>& microbatches) {
  for (const StageInputs& inputs : microbatches) {
    const std::pair key(training, layout_of(inputs));
    if (histories_.size() >= kMaxHistories && !histories_.contains(key)) continue;
    History& history = histories_[key];
    const Shapes before = std::exchange(history.last, inputs.shapes());
    for (const Dimension& at : differences(before, history.last)) {
      changes_ += history.varied.insert_or_assign(at, kStepsToForget).second ? 1 : 0;
    }
  }
  for (auto& [key, history] : histories_) {
    if (key.first != training) continue;
    for (auto& [at, steps] : history.varied) --steps;
    const auto is_over = [](const auto& item) { return item.second <= 0; };
    changes_ += static_cast<int64_t>(std::erase_if(history.varied, is_over));
  }
}

void CompileHistory::observe(bool training, const StageInputs& inputs, const Signature& received,
                             const std::vector<ValueRange>& ranges) {
  InputProfile& known = histories_[{training, layout_of(inputs)}].values;
  const auto overlap = [](const ValueRange& left, const ValueRange& right) {
    return left.least <= right.greatest && right.least <= left.greatest;
  };
  if (known.is_valid_for(received) && std::ranges::equal(known.ranges, ranges, overlap)) return;
  known = {{}, StageInputs{received}.shapes(), ranges};
  ++changes_;
}

InputProfiles CompileHistory::profiles(bool training) const {
  InputProfiles found;
  for (const auto& [key, history] : histories_) {
    InputProfile profile = history.values;
    for (const auto& [at, steps] : history.varied) {
      profile.varying.resize(at.first + 1);
      profile.varying[at.first].push_back(static_cast<int64_t>(at.second));
    }
    if (key.first == training && profile != InputProfile()) found[key.second] = std::move(profile);
  }
  return found;
}

}  // namespace preshape
