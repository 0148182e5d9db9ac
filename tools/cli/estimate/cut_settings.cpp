#include "tools/cli/estimate/cut_settings.h"

#include <algorithm>

#include "shape_infer/support/text.h"

namespace preshape::cli {
namespace {

bool holds(const std::string& outer, const std::string& inner) {
  return outer.empty() || inner == outer || inner.starts_with(outer + '.');
}

std::string container_of(const std::vector<StageModules>& stages) {
  const auto count = [](const StageModules& stage) { return stage.block_numbers.size(); };
  return std::ranges::max_element(stages, {}, count)->container;
}

/// A trainer that slices a list numbers each stage's blocks from 0 again.
std::vector<std::string> block_names(const std::vector<StageModules>& stages,
                                     const std::string& container) {
  std::vector<int64_t> numbers;
  for (const StageModules& stage : stages) {
    numbers.insert(numbers.end(), stage.block_numbers.begin(), stage.block_numbers.end());
  }
  const bool are_kept = std::ranges::adjacent_find(numbers, std::greater_equal()) == numbers.end();
  std::vector<std::string> names;
  names.reserve(numbers.size());
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    names.push_back(cat(container, container.empty() ? "" : ".", are_kept ? numbers[i] : i));
  }
  return names;
}

/// The outermost modules beside the container: those before it, and those after it.
std::pair<std::vector<StageModules::Module>, std::vector<StageModules::Module>> beside(
    const StageModules& stage, const std::string& container) {
  std::vector<StageModules::Module> before;
  std::vector<StageModules::Module> after;
  const std::string* latest = nullptr;
  bool has_passed = false;
  for (const StageModules::Module& module : stage.modules) {
    has_passed = has_passed || module.name == container;
    if (holds(module.name, container) || (latest != nullptr && holds(*latest, module.name)))
      continue;
    (has_passed ? after : before).push_back(module);
    latest = &module.name;
  }
  return {before, after};
}

}  // namespace

std::string cut_obstacle(const MeasuredJob& job) {
  const std::string container = container_of(job.stages);
  bool has_blocks = false;
  for (size_t index = 0; index < job.stages.size(); ++index) {
    const StageModules& stage = job.stages[index];
    if (stage.block_numbers.empty()) continue;
    has_blocks = true;
    if (!stage.block_obstacle.empty()) return cat("in stage ", index, ", ", stage.block_obstacle);
    if (stage.container != container) {
      return cat("the stages keep their blocks in different modules, \"",
                 printable(stage.container), "\" and \"", printable(container), '"');
    }
  }
  return has_blocks ? "" : "no stage has a list of blocks";
}

Json cut_settings(const std::vector<StageModules>& stages, const estimate::Cut& cut) {
  const std::string container = container_of(stages);
  const std::vector<std::string> blocks = block_names(stages, container);
  std::vector<std::vector<std::string>> parts;
  std::vector<std::string> split;
  std::vector<std::string> layout;
  auto next = blocks.begin();
  for (size_t index = 0; index < stages.size(); ++index) {
    const auto [before, after] = beside(stages[index], container);
    std::vector<std::string>& part = parts.emplace_back();
    for (const StageModules::Module& module : before) part.push_back(module.name);
    part.insert(part.end(), next, next + cut[index]);
    for (const StageModules::Module& module : after) part.push_back(module.name);
    // A stage with no block begins at its first other module that has weights.
    std::string first;
    for (const auto* modules : {&before, &after}) {
      const auto found = std::ranges::find(*modules, true, &StageModules::Module::has_parameters);
      if (found != modules->end()) first = found->name;
    }
    if (index > 0) split.push_back(cut[index] > 0 ? *next : first);
    next += cut[index];
    layout.push_back(cut[index] > 0 ? cat("t*", cut[index]) : "");
  }
  layout.front().insert(0, "E");
  layout.back() += layout.back().empty() ? "L" : ",L";
  return {{"split", join(split, ",")},
          {"torchtitan", {{"pipeline_parallel_module_fqns_per_model_part", parts}}},
          {"nemo_automodel", {{"module_fqns_per_model_part", parts}}},
          {"megatron", {{"pipeline_model_parallel_layout", join(layout, "|")}}}};
}

}  // namespace preshape::cli
