// What the ranks of an Agreement say to each other. A step's first message holds the rank's terms
// and its stages' arguments; later ones, which only a miss causes, hold new cases and failures.
#include <algorithm>
#include <utility>

#include "pp/protocol/agreement.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"
#include "shape_infer/support/version.h"

namespace preshape {

std::string Agreement::rank_name(size_t rank) const {
  return cat("rank ", rank < pipeline_.members.size() ? pipeline_.members[rank]
                                                      : static_cast<int64_t>(rank));
}

Json Agreement::terms() const {
  const Settings& settings = pipeline_.settings;
  return Json::Object{
      {"version", version()},
      {"step", cat(step_.training ? "a training" : "an evaluation", " step of ", step_.microbatches,
                   " microbatches on ", books_.size(), " stages")},
      {"layout", digest(join(pipeline_.stage_ranks)).substr(0, 8)},
      {"plan", plan_digest_},
      {"error", pipeline_.error},
      {"shadow", settings.activation == Activation::kShadow},
      {"strict", settings.strict},
      {"varies", !settings.fixed_shapes},
      {"shared", step_.shared},
      {"primes", step_.primes}};
}

std::string Agreement::message() {
  if (plans_differ_) return to_json(*pipeline_.plan).dump();
  Json message = rounds_ == 0 ? terms() : Json(Json::Object());
  Json::Array stages;
  for (const StageStep& local : step_.stages) {
    Json stage = books_[local.index].publish().set("index", local.index);
    if (failures_.contains(local.index)) stage.set("failure", failures_.at(local.index));
    if (rounds_ == 0) {
      Json::Array calls;
      for (const Call& call : given_[local.index]) calls.push_back(to_json(call));
      stage.set("given", std::move(calls));
    }
    stages.push_back(std::move(stage));
  }
  return message.set("stages", std::move(stages)).dump();
}

void Agreement::absorb(const std::vector<std::string>& texts) {
  if (plans_differ_) {
    plans_differ_ = false;
    const auto other =
        std::ranges::find_if(texts, [&](const auto& text) { return text != texts[0]; });
    throw Error(cat(
        rank_name(0), " and ", rank_name(other - texts.begin()), " have different plans: ",
        difference(plan_from_json(Json::parse(texts[0])), plan_from_json(Json::parse(*other)))));
  }
  std::vector<Json> messages;
  messages.reserve(texts.size());
  for (const std::string& text : texts) messages.push_back(Json::parse(text));
  news_ = false;
  for (size_t rank = 0; rank < messages.size() && rounds_ == 0; ++rank) {
    check_terms(messages, rank);
  }
  if (rounds_++ == 0) adopt_terms(messages);

  for (size_t rank = 0; rank < messages.size(); ++rank) {
    if (std::cmp_equal(rank, pipeline_.rank)) continue;
    for (const Json& stage : messages[rank].at("stages").array()) absorb_stage(stage);
  }
  for (size_t stage = 0; stage < given_.size(); ++stage) {
    if (given_[stage].empty()) throw Error(cat("no rank holds stage ", stage));
  }
  if (failures_.empty() || plans_differ_) return;

  const auto& [stage, why] = *failures_.begin();
  const std::string reason = cat("stage ", stage, " cannot be planned: ", why);
  if (verdict_.shared && !verdict_.first && !verdict_.shadow) {
    // The warm-up round would run collectives that the other pipelines do not expect.
    throw Error(cat(reason, "; a pipeline with sharded or replicated stages cannot fall back now"));
  }
  fall_back(reason, is_local(stage));
}

void Agreement::check_terms(const std::vector<Json>& messages, size_t rank) {
  const auto ours = [&](std::string_view field) { return messages[0].at(field).string(); };
  const auto theirs = [&](std::string_view field) { return messages[rank].at(field).string(); };
  if (messages[rank].find("version") == nullptr) {
    throw Error(cat(rank_name(rank), " is at another point of the job than the other ranks"));
  }
  if (!theirs("error").empty()) throw Error(cat(rank_name(rank), ": ", theirs("error")));
  const auto clash = [&](std::string_view first, std::string_view second) {
    return Error(cat(rank_name(0), ' ', first, ", but ", rank_name(rank), ' ', second));
  };
  if (ours("version") != theirs("version")) {
    throw clash("has preshape " + ours("version"), "has " + theirs("version"));
  }
  if (ours("step") != theirs("step")) throw clash("runs " + ours("step"), "runs " + theirs("step"));
  if (ours("layout") != theirs("layout")) throw clash("places the stages in one way", "in another");
  if (ours("plan").empty() != theirs("plan").empty()) {
    throw ours("plan").empty() ? clash("has no plan", "has one") : clash("has a plan", "has none");
  }
  // Only digests travel, unless the plans differ: one more round then finds the boundary.
  plans_differ_ = (rank > 0 && plans_differ_) || ours("plan") != theirs("plan");
}

void Agreement::adopt_terms(const std::vector<Json>& messages) {
  const auto any = [&](std::string_view field) {
    return std::ranges::any_of(messages,
                               [&](const Json& terms) { return terms.at(field).boolean(); });
  };
  strict_ = any("strict");
  fixed_ = !any("varies");
  verdict_.shadow = any("shadow");
  verdict_.shared = any("shared");
  verdict_.primes = any("primes");
}

void Agreement::absorb_stage(const Json& stage) {
  const int64_t index = stage.at("index").integer();
  if (index < 0 || std::cmp_greater_equal(index, books_.size())) {
    throw Error(cat("a rank announced stage ", index, " of ", books_.size()));
  }
  books_[index].absorb(stage);
  if (const Json* failure = stage.find("failure")) failures_[index] = failure->string();
  if (const Json* calls = stage.find("given")) {
    given_[index].clear();
    for (const Json& call : calls->array()) given_[index].push_back(call_from_json(call));
  }
}

}  // namespace preshape
