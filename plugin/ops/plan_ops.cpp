// Planning, for preshape.plan and preshape.from_pretrained. Plans pass as JSON text.
#include <string>
#include <vector>

#include "plugin/ops/operator.h"
#include "shape_infer/cut/planner.h"
#include "shape_infer/plan/json.h"
#include "shape_infer/plan/show.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape::ops {
namespace {

/// {"split": [...], "stages": N, "rules_only": false}; each field may be absent or null.
PlanRequest read_request(const std::string& text) {
  const Json json = parse_json(text);
  expect(json, json.is_object(), "an object");
  PlanRequest request;
  for (const auto& [name, value] : json.items()) {
    if (value.is_null()) continue;
    if (name == "split") {
      for (const auto& item : value.get<std::vector<std::string>>())
        request.split.emplace_back(trim(item));
    } else if (name == "stages") {
      request.stages = value.get<int64_t>();
    } else if (name == "rules_only") {
      request.rules_only = value.get<bool>();
    } else {
      throw Error(cat("a request has no field \"", printable(name), '"'));
    }
  }
  return request;
}

std::string plan_files(const std::vector<std::string>& paths, const std::string& request) {
  std::vector<std::filesystem::path> files;
  files.reserve(paths.size());
  for (const std::string& path : paths) files.push_back(expand_home(path));
  return plan_text(
      preshape::plan_files(files, read_request(request), Cache(default_cache_folder())));
}

std::string plan_program(const std::string& program, const std::string& request) {
  const Cache cache(default_cache_folder());
  return plan_text(preshape::plan_program(program, read_request(request), cache));
}

std::string plan_load(const std::string& path) { return plan_text(load_plan(expand_home(path))); }

std::string plan_parse(const std::string& plan) { return plan_text(parse_plan(plan)); }

void plan_save(const std::string& plan, const std::string& path) {
  write_file(expand_home(path), plan);
}

std::string plan_table(const std::string& plan) { return preshape::plan_table(parse_plan(plan)); }

std::string plan_boundaries(const std::string& text, const std::string& shapes) {
  const Plan plan = parse_plan(text);
  const auto sizes = parse_json(shapes).get<std::vector<std::vector<int64_t>>>();
  return one_line(bound_plan_json(plan, plan.bind(sizes)).at("boundaries"));
}

/// `parts` is an object of texts: all that the exported graph depends on, by name.
CacheKey export_key(const std::string& model, const std::string& parts) {
  CacheKey key{cat("export of ", model), {}};
  const Json json = parse_json(parts);
  for (const auto& [name, text] : json.items()) {
    key.parts.push_back({name, digest(text.get<std::string>())});
  }
  return key;
}

/// Returns an empty text if the cache has no such export.
std::string export_find(const std::string& model, const std::string& parts) {
  const auto entry = Cache(default_cache_folder()).find(export_key(model, parts));
  return entry && entry->is_string() ? entry->get<std::string>() : "";
}

void export_store(const std::string& model, const std::string& parts, const std::string& text) {
  Cache(default_cache_folder()).store(export_key(model, parts), text);
}

}  // namespace

PRESHAPE_OP(export_find, "(str model, str parts) -> str")
PRESHAPE_OP(export_store, "(str model, str parts, str text) -> ()")
PRESHAPE_OP(plan_files, "(str[] paths, str request) -> str")
PRESHAPE_OP(plan_program, "(str program, str request) -> str")
PRESHAPE_OP(plan_load, "(str path) -> str")
PRESHAPE_OP(plan_parse, "(str plan) -> str")
PRESHAPE_OP(plan_save, "(str plan, str path) -> ()")
PRESHAPE_OP(plan_table, "(str plan) -> str")
PRESHAPE_OP(plan_boundaries, "(str plan, str shapes) -> str")

}  // namespace preshape::ops
