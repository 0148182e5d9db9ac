#include "pp/protocol/link/handshake.h"

#include <algorithm>

#include "pp/protocol/link/boundary.h"
#include "pp/protocol/predict/plans.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"
#include "shape_infer/support/version.h"

namespace preshape {
namespace {

bool is_on(const Settings& settings) {
  return settings.activation == Activation::kOn || settings.activation == Activation::kShadow;
}

std::string message_of(const Setup& setup) {
  const Settings& settings = setup.settings;
  const std::string schedule = cat(setup.schedule, " on ", setup.stage_ranks.size(),
                                   " stages with preshape ", is_on(settings) ? "on" : "off");
  return one_line({{"version", version()},
                   {"schedule", schedule},
                   {"layout", digest(join(setup.stage_ranks))},
                   {"plan", setup.plan ? digest(one_line(*setup.plan)) : ""},
                   {"error", printable(setup.error)},
                   {"obstacle", printable(setup.obstacle)},
                   {"shadow", settings.activation == Activation::kShadow},
                   {"strict", settings.strict},
                   {"varies", !settings.fixed_shapes || setup.late_inputs},
                   {"forbids headers", !setup.allows_headers},
                   {"compiles", setup.compiles && !setup.late_inputs}});
}

}  // namespace

Handshake::Handshake(ControlLinks& links, const Setup& setup)
    : links_(&links), setup_(&setup), round_(links, message_of(setup)) {}

std::optional<int64_t> Handshake::missing() {
  if (const auto rank = round_.missing()) return rank;
  const std::vector<std::string>& texts = round_.messages();
  std::vector<Json> all;
  all.reserve(texts.size());
  for (const std::string& text : texts) all.push_back(parse_json(text));
  if (comparing_plans_) {
    const auto other = std::ranges::find_if(texts, [&](const auto& t) { return t != texts[0]; });
    const int64_t rank = other - texts.begin();
    throw Refusal(cat(links_->name(0), " and ", links_->name(rank), " have different plans: ",
                      difference(all[0].get<Plan>(), all.at(rank).get<Plan>())));
  }
  check(all);
  const auto plan = [](const Json& each) { return each.at("plan").get<std::string>(); };
  if (std::ranges::count(all, plan(all[0]), plan) != std::ssize(all)) {
    comparing_plans_ = true;
    round_ = Round(*links_, one_line(*setup_->plan));
    return missing();
  }
  adopt(all);
  return std::nullopt;
}

void Handshake::check(const std::vector<Json>& all) const {
  for (int64_t rank = 0; rank < std::ssize(all); ++rank) {
    const auto error = all[rank].at("error").get<std::string>();
    if (!error.empty()) throw Refusal(cat(links_->name(rank), ": ", error));
  }
  for (int64_t rank = 1; rank < std::ssize(all); ++rank) {
    const auto ours = [&](const char* field) { return all[0].at(field).get<std::string>(); };
    const auto theirs = [&](const char* field) { return all[rank].at(field).get<std::string>(); };
    const auto clash = [&](std::string_view first, std::string_view second) {
      return Refusal(cat(links_->name(0), ' ', first, ", but ", links_->name(rank), ' ', second));
    };
    if (ours("version") != theirs("version")) {
      throw clash("has preshape " + ours("version"), "has " + theirs("version"));
    }
    if (ours("schedule") != theirs("schedule")) {
      throw clash("runs " + ours("schedule"), "runs " + theirs("schedule"));
    }
    if (ours("layout") != theirs("layout")) {
      throw clash("places the stages in one way", "in another");
    }
    if (ours("plan").empty() != theirs("plan").empty()) {
      throw ours("plan").empty() ? clash("has no plan", "has one")
                                 : clash("has a plan", "has none");
    }
  }
}

void Handshake::adopt(const std::vector<Json>& all) {
  const auto any = [&](const char* field) {
    return std::ranges::any_of(all, [&](const Json& each) { return each.at(field).get<bool>(); });
  };
  if (!is_on(setup_->settings)) return;
  const bool shadow = any("shadow");
  config_ = {shadow ? StepMode::kShadow : StepMode::kPlanned, any("strict") && !shadow,
             !any("varies") && !shadow, !any("forbids headers"), any("compiles") && !shadow};
  for (int64_t rank = 0; rank < std::ssize(all); ++rank) {
    const auto obstacle = all[rank].at("obstacle").get<std::string>();
    if (obstacle.empty()) continue;
    if (config_.strict) throw Refusal(cat(obstacle, " (PRESHAPE_STRICT is set)"));
    const char* instead = setup_->late_inputs ? "runs without preshape" : "uses the warm-up round";
    if (rank == links_->rank()) log::warn(cat(obstacle, "; every rank ", instead));
    config_.mode = StepMode::kFallback;
    return;
  }
}

}  // namespace preshape
