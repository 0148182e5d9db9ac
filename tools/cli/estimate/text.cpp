#include "tools/cli/estimate/text.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <set>

#include "pp/estimate/growth.h"
#include "shape_infer/support/text.h"
#include "tools/cli/table.h"

namespace preshape::cli {
namespace {

constexpr size_t kRanksShown = 8;

std::string bytes_at(const Json& object, const char* field) {
  return bytes_text(object.at(field).get<double>());
}

std::string percent(const Json& share) { return fixed(100 * share.get<double>(), 0) + '%'; }

/// The piece of the formula that holds at `length`, without terms that are too small to matter.
std::string formula_text(const Json& formula, int64_t length) {
  estimate::Growth growth;
  for (const Json& piece : formula) {
    growth.pieces.push_back(
        {piece.at(0).get<double>(), piece.at(1).get<double>(), piece.at(2).get<double>()});
  }
  const estimate::Polynomial& piece = growth.piece_at(length);
  std::string text;
  double power = 1;
  for (const auto& [factor, name] : {std::pair(piece.constant, ""), std::pair(piece.linear, " * L"),
                                     std::pair(piece.quadratic, " * L^2")}) {
    const double size = std::abs(factor);
    if (size * power >= 1e-3 * growth.at(length)) {
      text += cat(factor < 0 ? " - " : " + ", size < 10 ? fixed(size, 2) + " B" : bytes_text(size),
                  name);
    }
    power *= static_cast<double>(length);
  }
  return text.starts_with(" + ") ? text.substr(3) : std::string(trim(text));
}

std::string longest_text(int64_t longest, int64_t measured) {
  if (longest == 0) return "none";
  if (longest == estimate::kLongestLength) return "any";
  return cat(longest, longest > measured ? " (extrapolated)" : "");
}

/// In a deep pipeline: the first and the last rank, and those that need the most memory.
std::set<size_t> shown_ranks(const Json& ranks) {
  std::multimap<double, size_t, std::greater<>> by_peak;
  for (size_t i = 0; i < ranks.size(); ++i) {
    by_peak.emplace(ranks[i].at("peak_bytes").get<double>(), i);
  }
  std::set<size_t> shown = {0, ranks.size() - 1};
  for (const auto& [peak, index] : by_peak) {
    if (shown.size() < kRanksShown) shown.insert(index);
  }
  return shown;
}

std::string ranks_table(const Json& estimate) {
  const Json& ranks = estimate.at("ranks");
  const bool has_limit = !estimate.at("memory_bytes").is_null();
  const bool has_formula = !ranks.at(0).at("formula").is_null();
  const int64_t length = has_formula ? estimate.at("measured_lengths").back().get<int64_t>() : 0;
  Table table = {{"rank", "idle", "weights", "gradients", "optimizer", "activations", "other",
                  has_formula ? cat("peak at ", length) : "peak"}};
  if (has_limit) table[0].push_back("fits " + bytes_at(estimate, "memory_bytes"));
  if (has_limit && has_formula) table[0].emplace_back("longest length");
  if (has_formula) table[0].emplace_back("peak at length L");
  for (const size_t index : shown_ranks(ranks)) {
    const Json& rank = ranks[index];
    std::vector<std::string> row = {cat(rank.at("rank").get<int64_t>()), percent(rank.at("idle"))};
    for (const char* field : {"weight_bytes", "gradient_bytes", "optimizer_bytes",
                              "activation_bytes", "other_bytes", "peak_bytes"}) {
      row.push_back(bytes_at(rank, field));
    }
    if (has_limit) row.emplace_back(rank.at("fits").get<bool>() ? "yes" : "NO");
    if (has_limit && has_formula) {
      row.push_back(longest_text(rank.at("longest_length").get<int64_t>(), length));
    }
    if (has_formula) row.push_back(formula_text(rank.at("formula"), length));
    table.push_back(std::move(row));
  }
  const size_t hidden = ranks.size() + 1 - table.size();
  return cat(aligned(table),
             hidden > 0 ? cat("and ", hidden, " ranks that need less, which --json lists\n") : "");
}

std::string step_text(const Json& estimate) {
  const Json& step = estimate.at("step");
  const Json& stage = estimate.at("stages").at(step.at("limiting_stage").get<size_t>());
  const auto time = [](const Json& object, const char* field) {
    return duration_text(object.at(field).get<double>());
  };
  return cat("A step of the first batch takes ", time(step, "seconds"), " (simulated), ",
             time(step, "optimizer_seconds"), " of it in the optimizer. Stage ",
             stage.at("stage").get<int64_t>(), " limits it: forward ",
             time(stage, "forward_seconds"), ", backward ", time(stage, "backward_seconds"), ".\n");
}

/// A word that a shell takes as it is.
std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == ',';
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  std::string word = "'";
  for (const char letter : printable(text)) word += letter == '\'' ? "'\\''" : cat(letter);
  return word + '\'';
}

std::string cut_text(const Json& estimate) {
  const Json& cut = estimate.at("cut");
  if (cut.is_null()) return "";
  std::vector<int64_t> now;
  for (const Json& stage : estimate.at("stages")) now.push_back(stage.at("blocks").get<int64_t>());
  const Json& settings = cut.at("settings");
  std::string text = cat(
      "With ", join(cut.at("blocks").get<std::vector<int64_t>>()), " blocks in place of ",
      join(now), " it takes ", duration_text(cut.at("seconds").get<double>()), " (",
      fixed(cut.at("speedup").get<double>(), 2), " times as fast), and no rank needs more than ",
      bytes_text(std::ranges::max(cut.at("peak_bytes").get<std::vector<double>>())),
      ":\n  --split ", shell_word(settings.at("split").get<std::string>()), '\n');
  const auto trainer = cut.at("trainer").get<std::string>();
  if (trainer.empty()) {
    const Json& layout = settings.at("megatron").at("pipeline_model_parallel_layout");
    return cat(text, "  Megatron: --pipeline-model-parallel-layout ",
               shell_word(layout.get<std::string>()),
               " (--json has torchtitan's and NeMo Automodel's setting)\n");
  }
  const auto setting = settings.at(trainer).begin();
  return cat(text, "  ", setting.key(), trainer == "torchtitan" ? " = " : ": ",
             printable(one_line(setting.value())), '\n');
}

}  // namespace

std::string estimate_text(const Json& estimate) {
  if (estimate.is_null()) return "";
  if (!estimate.contains("ranks")) {
    return cat("\nThere is no estimate of memory and time: ",
               printable(estimate.at("failure").get<std::string>()), '\n');
  }
  std::string notes;
  for (const Json& note : estimate.at("notes")) notes += printable(note.get<std::string>()) + ".\n";
  return cat('\n', ranks_table(estimate), '\n', step_text(estimate), cut_text(estimate), notes);
}

}  // namespace preshape::cli
