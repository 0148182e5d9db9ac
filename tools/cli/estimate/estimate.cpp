#include "tools/cli/estimate/estimate.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "pp/estimate/growth.h"
#include "pp/estimate/search.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tools/cli/estimate/cut_settings.h"
#include "tools/cli/estimate/picture.h"
#include "tools/cli/table.h"

namespace preshape::cli {
namespace {

int64_t whole(double bytes) { return std::llround(bytes); }

std::set<int64_t> measured_lengths(const MeasuredJob& job) {
  std::set<int64_t> lengths;
  for (const std::optional<int64_t>& length : job.measured.lengths) {
    if (length) lengths.insert(*length);
  }
  return lengths;
}

Json growth_findings(const estimate::Growth& growth, const std::vector<int64_t>& lengths,
                     std::optional<double> limit) {
  Json found = {{"formula", Json::array()}, {"lengths", Json::array()}};
  for (const estimate::Polynomial& piece : growth.pieces) {
    found["formula"].push_back({piece.constant, piece.linear, piece.quadratic});
  }
  for (const int64_t length : lengths) {
    found["lengths"].push_back({{"length", length}, {"peak_bytes", whole(growth.at(length))}});
  }
  if (limit) found["longest_length"] = growth.longest_within(*limit);
  return found;
}

Json rank_findings(const MeasuredJob& job, const estimate::Costs& costs, double step_seconds,
                   const std::vector<int64_t>& lengths, std::optional<double> limit) {
  Json ranks = Json::array();
  for (size_t rank = 0; const estimate::Memory& memory : estimate::peak_memory(job.measured)) {
    std::vector<size_t> stages;
    for (size_t stage = 0; stage < job.stages.size(); ++stage) {
      if (job.measured.stages[stage].rank == rank) stages.push_back(stage);
    }
    Json found = {
        {"rank", job.ranks[rank]},
        {"stages", stages},
        {"peak_bytes", whole(memory.peak)},
        {"weight_bytes", whole(memory.weights)},
        {"gradient_bytes", whole(memory.gradients)},
        {"optimizer_bytes", whole(memory.optimizer)},
        {"activation_bytes", whole(memory.activations)},
        {"other_bytes", whole(memory.other)},
        {"fits", limit ? Json(memory.peak <= *limit) : Json()},
        {"formula", nullptr},
        {"lengths", nullptr},
        {"longest_length", nullptr},
        {"idle", std::max(0.0, 1 - (estimate::busy_seconds(costs[rank]) / step_seconds))}};
    if (const auto growth = estimate::growth_of(job.measured, rank)) {
      found.update(growth_findings(*growth, lengths, limit));
    }
    ranks.push_back(std::move(found));
    ++rank;
  }
  return ranks;
}

Json stage_times(const MeasuredJob& job, const estimate::Costs& costs) {
  using enum estimate::Action::Kind;
  Json stages = Json::array();
  for (int64_t index = 0; const estimate::Stage& stage : job.measured.stages) {
    double forward = 0;
    double backward = 0;
    double microbatches = 0;
    for (size_t i = 0; const estimate::Action& action : job.measured.ranks[stage.rank].actions) {
      const double seconds = costs[stage.rank].actions[i++].seconds;
      if (action.stage != index || action.microbatch < 0) continue;
      (action.kind == kForward ? forward : backward) += seconds;
      microbatches += action.kind == kForward ? 1 : 0;
    }
    stages.push_back({{"stage", index++},
                      {"blocks", stage.blocks.size()},
                      {"forward_seconds", forward / microbatches},
                      {"backward_seconds", backward / microbatches}});
  }
  return stages;
}

/// The most that one rank has at the end of a step.
int64_t largest_gradients(const estimate::Measurements& measured) {
  std::vector<int64_t> bytes(measured.ranks.size());
  for (const estimate::Stage& stage : measured.stages) {
    bytes[stage.rank] += stage.batches.at(0).gradient_bytes;
  }
  return std::ranges::max(bytes);
}

std::vector<std::string> notes_on(const MeasuredJob& job, const EstimateOptions& options,
                                  bool overlapped) {
  std::vector<std::string> notes = {
      cat("Memory counts tensors only: no communication buffers, device context or fragmentation",
          job.is_sharded ? ". Activations include FSDP's unsharded copies" : ""),
      cat("Collectives were fake, so their time is missing",
          options.bandwidth ? "" : "; so is that of transfers, without --bandwidth")};
  if (const int64_t bytes = largest_gradients(job.measured); bytes > 0) {
    notes.push_back(cat("Gradients that are kept between steps, to accumulate them, add at most ",
                        bytes_text(static_cast<double>(bytes)), " to a rank"));
  }
  if (!job.ranks_without_optimizer.empty()) {
    notes.push_back(cat("No optimizer is counted on ",
                        job.ranks_without_optimizer.size() > 1 ? "ranks " : "rank ",
                        join(job.ranks_without_optimizer), ", as none was found to train there"));
  }
  if (job.routes) notes.emplace_back("Expert routing was fake, so the experts' load may differ");
  if (overlapped) notes.emplace_back("Under --jobs, other stages ran while each was timed");
  if (measured_lengths(job).size() == 2) {
    notes.emplace_back("Two lengths show no quadratic growth; give --lengths a third");
  }
  return notes;
}

/// A picture that cannot be written does not cost the findings.
void write_pictures(const Timeline& timeline, const EstimateOptions& options, Json& notes) {
  try {
    if (options.svg) write_file(*options.svg, svg_timeline(timeline));
    if (options.trace) write_file(*options.trace, perfetto_trace(timeline));
  } catch (const Error& error) {
    notes.push_back(cat("The step was not drawn: ", error.what()));
  }
}

Json estimated(const MeasuredJob& job, const EstimateOptions& options,
               const std::vector<int64_t>& lengths, bool overlapped) {
  const estimate::Measurements& measured = job.measured;
  const std::optional<double> limit = options.memory ? options.memory : job.capacity;
  const estimate::Simulation simulation(measured, options.bandwidth);
  const estimate::Costs costs = estimate::measured_costs(measured, 0);
  const estimate::SimulatedStep step = simulation.play(costs);
  Json found = {{"failure", ""},
                {"memory_bytes", limit ? Json(whole(*limit)) : Json()},
                {"measured_lengths", measured_lengths(job)},
                {"ranks", rank_findings(job, costs, step.seconds(), lengths, limit)},
                {"stages", stage_times(job, costs)},
                {"step",
                 {{"seconds", step.seconds()},
                  {"schedule_seconds", step.schedule_seconds},
                  {"optimizer_seconds", step.optimizer_seconds},
                  {"noise", estimate::noise_of(measured, simulation)},
                  {"limiting_stage", estimate::limiting_stage(measured, costs)}}},
                {"cut", nullptr},
                {"notes", notes_on(job, options, overlapped)}};
  Timeline timeline = estimated_timeline();
  timeline.panels.push_back(step_panel("As it is cut now", job, costs, step));
  const bool all_fit = std::ranges::none_of(
      found.at("ranks"), [](const Json& rank) { return rank.at("fits") == false; });
  if (const std::string obstacle = cut_obstacle(job); !obstacle.empty()) {
    found["notes"].push_back("No other cut was tried: " + obstacle);
  } else if (const auto cut = estimate::better_cut(measured, simulation, limit)) {
    std::vector<int64_t> peaks(cut->peaks.size());
    std::ranges::transform(cut->peaks, peaks.begin(), whole);
    found["cut"] = {{"blocks", cut->blocks},   {"seconds", step.seconds() / cut->speedup},
                    {"speedup", cut->speedup}, {"peak_bytes", peaks},
                    {"trainer", job.trainer},  {"settings", cut_settings(job.stages, cut->blocks)}};
    timeline.panels.push_back(step_panel(cat("With ", join(cut->blocks), " blocks"), job,
                                         cut->costs, simulation.play(cut->costs)));
  } else if (!all_fit) {
    found["notes"].push_back("No cut was found in which every rank fits");
  }
  write_pictures(timeline, options, found["notes"]);
  return found;
}

}  // namespace

Json estimate_findings(const std::vector<Json>& results, const EstimateOptions& options,
                       const std::vector<int64_t>& lengths, bool overlapped) {
  Json found;
  try {
    found = estimated(read_measurements(results), options, lengths, overlapped);
  } catch (const std::exception& error) {
    found = {{"failure", error.what()}};
  }
  double seconds = 0;
  for (const Json& result : results) seconds += result.value("measuring_seconds", 0.0);
  found["measuring_seconds"] = seconds;
  return found;
}

void check_fit(const Json& estimate, const EstimateOptions& options) {
  if (!options.memory) return;
  if (!estimate.contains("ranks")) throw Error("--memory was not checked, as there is no estimate");
  const Json& ranks = estimate.at("ranks");
  const auto peak = [](const Json& rank) { return rank.at("peak_bytes").get<double>(); };
  const Json& largest = *std::max_element(
      ranks.begin(), ranks.end(), [&](const Json& a, const Json& b) { return peak(a) < peak(b); });
  if (largest.at("fits").get<bool>()) return;
  throw Error(cat("the job does not fit in ", bytes_text(*options.memory), ": rank ",
                  largest.at("rank").get<int64_t>(), " needs ", bytes_text(peak(largest))));
}

}  // namespace preshape::cli
