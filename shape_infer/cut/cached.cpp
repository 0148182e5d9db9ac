// Plans of files and programs, through the cache. Keys hold content and the rules, never paths.
#include <functional>

#include "shape_infer/cut/planner.h"
#include "shape_infer/plan/json.h"
#include "shape_infer/pt2/reader.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"
#include "shape_infer/support/version.h"

namespace preshape {
namespace {

constexpr uint64_t kMaxScriptBytes = uint64_t{1} << 30U;

/// What an archive's plan depends on, which is all that planning reads of it.
class Source {
 public:
  explicit Source(const std::filesystem::path& path) : archive_(path) {
    if (reads_as_torchscript(archive_)) {
      // Weights are under data/, and the pickles hold their shapes.
      for (const auto& [name, member] : archive_.members()) {
        if (name.starts_with("data/") || name.starts_with(".data/")) continue;
        text_ += cat(name, digest(archive_.read(name, kMaxScriptBytes)));
      }
    } else {
      text_ = program_text(archive_);
      stored_ = stored_tensors(archive_);
    }
  }

  void add_to(CacheKey& key, std::string_view suffix) const {
    std::string weights;
    for (const auto& [name, tensor] : stored_) {
      weights += cat(name, '\n', tensor.member, '\n', tensor.requires_grad ? '1' : '0');
    }
    key.parts.push_back({cat("graph", suffix), digest(text_)});
    key.parts.push_back({cat("frozen and tied parameters", suffix), digest(weights)});
  }

  Model take_model() {
    if (reads_as_torchscript(archive_)) return read_model(archive_);
    try {
      return parse_program(std::exchange(text_, {}), stored_);
    } catch (const Error& error) {
      throw Error(cat("cannot read ", printable(archive_.path().string()), ": ", error.what()));
    }
  }

 private:
  Archive archive_;
  std::string text_;
  StoredTensors stored_;
};

CacheKey request_key(std::string label, const PlanRequest& request) {
  const Json cuts = Json::array({request.split, request.stages});
  return {std::move(label),
          {{"version of the rules", std::string(engine_digest())},
           {"split", digest(one_line(cuts))},
           {"rules only", digest(request.rules_only ? "yes" : "no")}}};
}

Plan through(const Cache& cache, const CacheKey& key, const std::function<Plan()>& make) {
  try {
    if (const auto entry = cache.find(key)) {
      Plan plan = entry->get<Plan>();
      log::debug(cat(printable(key.label), ": cache hit"));
      return plan;
    }
  } catch (const Error& error) {
    log::debug(cat(printable(key.label), ": ", error.what()));
  }
  log::debug(cat(printable(key.label), ": cache miss"));
  Plan plan = make();
  cache.store(key, plan);
  return plan;
}

}  // namespace

Plan plan_files(const std::vector<std::filesystem::path>& paths, const PlanRequest& request,
                const Cache& cache) {
  if (paths.empty()) throw Error("there is no model to plan");
  const bool whole = paths.size() == 1;
  if (!whole && (request.stages || !request.split.empty())) {
    throw Error(
        cat("cannot split ", paths.size(), " files: several files are the stages of a ",
            "model that is already split. If some are module names, join them with commas"));
  }
  std::vector<Source> sources(paths.begin(), paths.end());
  CacheKey key = request_key(cat("plan of ", paths[0].filename().string()), request);
  for (size_t i = 0; i < sources.size(); ++i) {
    sources[i].add_to(key, whole ? "" : cat(" of stage ", i));
  }
  return through(cache, key, [&] {
    std::vector<Model> models;
    models.reserve(sources.size());
    for (Source& source : sources) models.push_back(source.take_model());
    return whole ? make_plan(models[0], request)
                 : join_stages(std::move(models), request.rules_only);
  });
}

Plan plan_program(const std::string& text, const PlanRequest& request, const Cache& cache) {
  CacheKey key = request_key("plan of an ExportedProgram", request);
  key.parts.push_back({"graph", digest(text)});
  return through(cache, key, [&] { return make_plan(parse_program(text, {}), request); });
}

}  // namespace preshape
