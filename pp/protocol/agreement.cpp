// The course of a step on one rank. What ranks say to each other is in agreement_messages.cpp.
#include "pp/protocol/agreement.h"

#include <algorithm>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr int64_t kCheckpointVersion = 1;

const Call& call_of(const std::vector<Call>& calls, size_t microbatch) {
  return calls.at(calls.size() == 1 ? 0 : microbatch);
}

std::vector<std::vector<int64_t>> shapes_of(const Call& call) {
  std::vector<std::vector<int64_t>> shapes;
  for (const BoundTensor& tensor : call.tensors) shapes.push_back(tensor.shape);
  return shapes;
}

std::string shapes_text(const Call& call) {
  std::vector<std::string> texts;
  for (const BoundTensor& tensor : call.tensors) texts.push_back(shape_text(tensor.shape));
  return join(texts);
}

/// Gives stage 0's arguments new shapes, and with them later stages' arguments of the same names.
void reshape(std::vector<std::vector<Call>>& given, const Agreement::Shapes& shapes) {
  const Signature named = given.front().front().tensors;
  for (std::vector<Call>& calls : given) {
    calls.assign(shapes.size(), Call(calls.front()));
    for (size_t m = 0; m < shapes.size(); ++m) {
      for (size_t i = 0; i < std::min(named.size(), shapes[m].size()); ++i) {
        for (BoundTensor& tensor : calls[m].tensors) {
          if (tensor.name == named[i].name) tensor.shape = shapes[m][i];
        }
      }
    }
  }
}

}  // namespace

Agreement::Agreement(Pipeline pipeline)
    : pipeline_(std::move(pipeline)), books_(pipeline_.stage_ranks.size()) {
  try {
    if (!pipeline_.plan && !pipeline_.settings.plan.empty()) {
      pipeline_.plan = load_plan(pipeline_.settings.plan);
    }
    if (!pipeline_.plan) return;
    plan_digest_ = digest(to_json(*pipeline_.plan).dump());
    if (pipeline_.plan->boundaries.size() + 1 != books_.size()) {
      throw Error(cat("the plan has ", pipeline_.plan->boundaries.size() + 1,
                      " stages, but the pipeline has ", books_.size()));
    }
  } catch (const Error& error) {
    pipeline_.error = error.what();
  }
}

void Agreement::begin(Step step) {
  step_ = std::move(step);
  rounds_ = 0;
  news_ = plans_differ_ = false;
  failures_.clear();
  verdict_.first = !agreed_.contains(step_.training);
  for (StageBook& book : books_) book.begin_step();
  for (const StageStep& stage : step_.stages) {
    if (stage.key) keys_[stage.index] = *stage.key;
  }
  done_ = reuse_announcements();
  if (done_) {
    conclude();
  } else {
    announce();
  }
}

// Whether to skip the exchange may depend only on what all ranks know.
bool Agreement::reuse_announcements() {
  const std::optional<Shapes> bound = std::exchange(bound_, std::nullopt);
  if (verdict_.first || !(fixed_ || bound) || (bound && !verdict_.planned)) return false;
  const auto& [given, ids] = agreed_.at(step_.training);
  given_ = given;
  if (bound) reshape(given_, *bound);
  const auto fits = [this](const std::vector<Call>& calls) {
    return calls.size() == 1 || std::cmp_equal(calls.size(), step_.microbatches);
  };
  if (!std::ranges::all_of(given_, fits)) return false;
  if (!verdict_.planned) return true;
  for (size_t i = 0; i < ids.size(); ++i) books_[i].select(ids[i]);
  try {
    if (!compose(false)) return false;
  } catch (const Error&) {
    return false;  // The exchange finds the same fault, on all ranks at once.
  }
  for (const StageStep& stage : step_.stages) {
    if (std::cmp_equal(stage.index + 1, books_.size())) continue;
    for (int64_t m = 0; m < step_.microbatches; ++m) {
      const Call& promised = call_of(given_[stage.index], m);
      const Call& actual = call_of(stage.given, m);
      if (shapes_of(promised) == shapes_of(actual)) continue;
      throw Error(cat("stage ", stage.index, " was given ", shapes_text(actual), " in microbatch ",
                      m, ", but ", bound ? "bind()" : "PRESHAPE_FIXED_SHAPES", " promised ",
                      shapes_text(promised)));
    }
  }
  return true;
}

void Agreement::announce() {
  news_ = true;
  given_.assign(books_.size(), {});
  for (StageStep& stage : step_.stages) {
    given_.at(stage.index) = std::move(stage.given);
    if (!verdict_.planned) continue;
    if (!stage.refusal.empty()) {
      failures_[stage.index] = stage.refusal;
    } else if (keys_.contains(stage.index) && !pipeline_.plan) {
      books_[stage.index].open(keys_[stage.index], Cache(pipeline_.settings.cache_dir));
    }
  }
}

Agreement::Action Agreement::next() {
  if (done_) return Action::kDone;
  bool complete = !verdict_.planned;
  if (verdict_.planned && failures_.empty() && !plans_differ_ && pipeline_.error.empty()) {
    request_.stage = -1;
    complete = compose(true);
    if (request_.stage >= 0) return Action::kTrace;
  }
  if (news_ || !complete) return Action::kExchange;
  conclude();
  return Action::kDone;
}

// Follows each microbatch as far as the known entries reach. The last stage sends nothing on, so
// it is never traced.
bool Agreement::compose(bool may_trace) {
  routes_.clear();
  bool complete = true;
  std::vector<const Call*> last;
  for (int64_t m = 0; m < step_.microbatches; ++m) {
    std::vector<const Call*> given;
    for (size_t i = 0; i < given_.size() && !given_[i].empty(); ++i) {
      given.push_back(&call_of(given_[i], m));
    }
    const auto same = [](const Call* left, const Call* right) { return *left == *right; };
    if (m > 0 && std::ranges::equal(given, last, same)) {
      routes_.push_back(routes_.back());
      continue;
    }
    last = given;
    Route route;
    if (pipeline_.plan) {
      if (news_) return false;
      route = follow(*pipeline_.plan, given);
    }
    for (size_t i = route.size(); i < given.size() && i + 1 < books_.size(); ++i) {
      Call call = full_call(i == 0 ? Signature() : route.back(), *given[i], step_.training);
      std::optional<Signature> outputs = books_[i].entry().outputs(call);
      if (outputs) {
        route.push_back(std::move(*outputs));
      } else if (may_trace && is_local(i)) {
        request_ = {static_cast<int64_t>(i), call, books_[i].entry().varying(call)};
        return false;
      } else {
        break;
      }
    }
    complete = complete && route.size() + 1 == books_.size();
    for (Signature& boundary : route) {
      for (BoundTensor& tensor : boundary) tensor.gradient = tensor.gradient && step_.training;
    }
    routes_.push_back(std::make_shared<const Route>(std::move(route)));
  }
  return complete;
}

void Agreement::traced(const Json& findings) {
  books_.at(request_.stage)
      .record(make_case(request_.call, findings), Cache(pipeline_.settings.cache_dir));
  news_ = true;
}

void Agreement::trace_failed(const std::string& reason) {
  failures_[request_.stage] = reason;
  news_ = true;
}

void Agreement::fall_back(const std::string& reason, bool warn) {
  if (strict_ && !verdict_.shadow) throw Error(cat(reason, " (PRESHAPE_STRICT is set)"));
  verdict_.planned = false;
  const std::string line = cat(reason, "; every rank uses the warm-up round instead");
  warn ? log::warn(line) : log::debug(line);
}

void Agreement::conclude() {
  done_ = true;
  const auto alike = [](const std::vector<Call>& left, const std::vector<Call>& right) {
    return shapes_of(left.front()) == shapes_of(right.front());
  };
  verdict_.changed = !std::ranges::equal(given_, previous_, alike);
  previous_ = given_;
  std::vector<std::string> ids;
  bool missed = false;
  for (const StageBook& book : books_) {
    ids.push_back(book.id());
    missed = missed || !book.miss().empty();
  }
  agreed_[step_.training] = {given_, std::move(ids)};
  verdict_.cache = !verdict_.planned ? "none" : pipeline_.plan ? "plan" : missed ? "miss" : "hit";
}

const Signature& Agreement::boundary(int64_t stage, int64_t microbatch) const {
  return routes_.at(microbatch)->at(stage);
}

std::string Agreement::summary() const {
  if (pipeline_.plan) return cat("hit: the given plan covers ", books_.size(), " stages");
  std::vector<std::string> misses;
  for (size_t i = 0; i < books_.size(); ++i) {
    if (!books_[i].miss().empty()) misses.push_back(cat("stage ", i, " (", books_[i].miss(), ")"));
  }
  if (misses.empty()) return cat("cache hit for ", books_.size(), " stages");
  if (misses.size() > 4) {
    misses[3] = cat("and ", misses.size() - 3, " more");
    misses.resize(4);
  }
  return cat("cache miss, traced ", join(misses));
}

void Agreement::evict() {
  const Cache cache(pipeline_.settings.cache_dir);
  for (const StageBook& book : books_) {
    if (!book.label().empty()) cache.evict(book.label());
  }
}

Plan Agreement::plan() const {
  if (pipeline_.plan) return *pipeline_.plan;
  if (!done_ || agreed_.empty() || !verdict_.planned) {
    throw Error("there is no plan before the first step, or after a fallback");
  }
  std::vector<const Case*> cases;
  for (size_t i = 0; i + 1 < books_.size(); ++i) {
    const Signature received = i == 0 ? Signature() : routes_.front()->at(i - 1);
    const Call call = full_call(received, given_[i].front(), step_.training);
    cases.push_back(books_[i].find_entry()->find(call));
  }
  return join_cases(cases);
}

Json Agreement::save() const {
  Json::Array entries;
  for (const StageBook& book : books_) book.save(entries);
  return Json::Object{{"format", "preshape-checkpoint"},
                      {"version", kCheckpointVersion},
                      {"plan", pipeline_.plan ? to_json(*pipeline_.plan) : Json()},
                      {"entries", std::move(entries)}};
}

void Agreement::restore(const Json& state, const Settings& settings) {
  if (state.at("format").string() != "preshape-checkpoint") {
    throw Error("this is not a plan from a checkpoint");
  }
  if (const int64_t version = state.at("version").integer(); version != kCheckpointVersion) {
    throw Error(cat("the checkpoint's plan has format version ", version,
                    ", but this release reads up to ", kCheckpointVersion, "; upgrade preshape"));
  }
  for (const Json& entry : state.at("entries").array()) {
    StageBook::restore(entry, Cache(settings.cache_dir));
  }
}

}  // namespace preshape
