// preshape plan and preshape show.
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "shape_infer/cut/planner.h"
#include "shape_infer/plan/json.h"
#include "shape_infer/plan/show.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"
#include "tools/cli/command.h"

namespace preshape::cli {
namespace {

void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error("cannot write to standard output");
  }
}

PlanRequest read_request(const Arguments& arguments) {
  PlanRequest request{.rules_only = arguments.has("--rules-only")};
  for (const std::string& list : arguments.all("--split")) {
    for (size_t start = 0; start <= list.size();) {
      const size_t end = std::min(list.find(',', start), list.size());
      const std::string_view name = trim(std::string_view(list).substr(start, end - start));
      if (!name.empty()) request.split.emplace_back(name);
      start = end + 1;
    }
  }
  if (arguments.has("--split") && request.split.empty()) throw Error("--split names no module");
  if (const auto stages = arguments.get("--stages")) {
    const std::string_view digits = trim(*stages);
    const auto parsed = std::from_chars(digits.begin(), digits.end(), request.stages.emplace());
    if (parsed.ec != std::errc() || parsed.ptr != digits.end()) {
      throw Error(cat("--stages needs a whole number, not \"", printable(*stages), '"'));
    }
  }
  return request;
}

int run_plan(const Arguments& arguments) {
  if (const char* level = std::getenv("PRESHAPE_LOG"); level != nullptr && *level != 0) {
    log::set_level(level);
  }
  const auto output = arguments.get("--output");
  std::vector<std::filesystem::path> paths;
  for (const std::string& path : arguments.positional) {
    paths.push_back(expand_home(path));
    std::error_code ignored;
    if (output && std::filesystem::equivalent(expand_home(*output), paths.back(), ignored)) {
      throw Error(cat("the plan would overwrite the model ", printable(path)));
    }
  }
  const Plan plan = plan_files(paths, read_request(arguments), Cache(default_cache_folder()));
  const std::string text = plan_text(plan);
  if (!output || *output == "-") {
    print(text);
    return 0;
  }
  const std::string table = plan_table(plan);
  write_file(expand_home(*output), text);
  print(table);
  return 0;
}

int run_show(const Arguments& arguments) {
  if (arguments.positional.size() != 1) {
    throw Error("show takes one plan file; quote a shape that has spaces: --input '[4, 2048]'");
  }
  const Plan plan = load_plan(expand_home(arguments.positional[0]));
  std::optional<Bindings> values;
  if (arguments.has("--input")) {
    std::vector<std::vector<int64_t>> shapes;
    for (const std::string& shape : arguments.all("--input")) shapes.push_back(parse_shape(shape));
    values = plan.bind(shapes);
  }
  if (arguments.has("--json")) {
    print(values ? pretty(bound_plan_json(plan, *values)) : plan_text(plan));
  } else {
    print(plan_table(plan, values));
  }
  return 0;
}

const bool kPlanAdded = add_command({
    .name = "plan",
    .help = "Infer the tensors that cross each stage boundary of an exported model",
    .positional = "MODEL",
    .positional_help = "A .pt2 file, or one for each stage of a model that is already split",
    .options = {{"--split", "FQN,FQN", "The modules that begin stages 1, 2, ...", true},
                {"--stages", "N", "Cut into N stages of about equal compute"},
                {"-o,--output", "FILE",
                 "Write the plan here and print its table; else print the plan"},
                {"--rules-only", "",
                 "Ignore recorded shapes, and fail on an operator with no rule"}},
    .examples = {"preshape plan model.pt2 --stages 4 -o plan.json",
                 "preshape plan model.pt2 --split layers.8,layers.16 -o plan.json",
                 "preshape plan stage0.pt2 stage1.pt2 -o plan.json"},
    .run = run_plan,
});

const bool kShowAdded = add_command({
    .name = "show",
    .help = "Print a plan's boundaries, as formulas and for given input shapes",
    .positional = "PLAN",
    .positional_help = "A file from `preshape plan`",
    .options = {{"--input", "SHAPE", "A microbatch's shape, once for each model input", true},
                {"--json", "", "Print JSON and not a table"}},
    .examples = {"preshape show plan.json", "preshape show plan.json --input 4x2048 --json"},
    .run = run_show,
});

}  // namespace
}  // namespace preshape::cli
