#include "tools/cli/estimate/reader.h"

#include <algorithm>
#include <map>

#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"

namespace preshape::estimate {

PRESHAPE_JSON_FIELDS(Transfer, boundary, backward, microbatch, sends)
PRESHAPE_JSON_FIELDS(Segment, part, pattern, seconds)
PRESHAPE_JSON_FIELDS(Weights, bytes, trained)
PRESHAPE_JSON_FIELDS(Optimizer, state, temporaries, seconds)

}  // namespace preshape::estimate

namespace preshape::cli {

PRESHAPE_JSON_FIELDS(StageModules::Module, name, has_parameters)
PRESHAPE_JSON_FIELDS(StageModules, container, block_numbers, block_obstacle, modules)

namespace {

using estimate::Action;

constexpr size_t kLargestFile = size_t{1} << 30U;

std::vector<Action> read_actions(const Json& list) {
  using enum Action::Kind;
  static const std::map<std::string, Action::Kind> kinds = {{"forward", kForward},
                                                            {"backward", kBackward},
                                                            {"backward_input", kBackwardInput},
                                                            {"backward_weight", kBackwardWeight},
                                                            {"weights", kWeights},
                                                            {"outputs", kOutputs},
                                                            {"post", kPost},
                                                            {"wait", kWait}};
  std::vector<Action> actions;
  for (const Json& json : list) {
    Action action{kinds.at(json.at("kind").get<std::string>())};
    get_if_present(json, "stage", action.stage);
    get_if_present(json, "microbatch", action.microbatch);
    get_if_present(json, "transfers", action.transfers);
    get_if_present(json, "post", action.post);
    actions.push_back(std::move(action));
  }
  return actions;
}

/// Only the process in which the sending stage really ran knows a transfer's size.
void read_transfer_sizes(const Json& actions, estimate::Measurements& measured) {
  for (const Json& action : actions) {
    for (const Json& json : action.value("transfers", Json::array())) {
      const auto transfer = json.get<estimate::Transfer>();
      auto& sizes = measured.transfers.at(transfer.boundary);
      sizes.resize(std::max<size_t>(sizes.size(), transfer.microbatch + 1));
      estimate::TransferSize& size = sizes.at(transfer.microbatch);
      int64_t& bytes = transfer.backward ? size.backward : size.forward;
      bytes = std::max(bytes, json.at("bytes").get<int64_t>());
    }
  }
}

void read_rank(const Json& json, size_t index, MeasuredJob& job) {
  estimate::Rank& rank = job.measured.ranks[index];
  json.at("weights").get_to(rank.weight_bytes);
  json.at("other").get_to(rank.other_bytes);
  if (json.at("optimizer").is_null()) {
    job.ranks_without_optimizer.push_back(job.ranks[index]);
  } else {
    json.at("optimizer").get_to(rank.optimizer);
  }
  if (const auto capacity = json.at("capacity").get<std::optional<double>>()) {
    job.capacity = std::min(*capacity, job.capacity.value_or(*capacity));
  }
}

void read_stage(const Json& json, size_t rank_index, MeasuredJob& job) {
  estimate::Measurements& measured = job.measured;
  estimate::Rank& rank = measured.ranks[rank_index];
  estimate::Stage stage{.rank = rank_index};
  json.at("weights").get_to(stage.weights);
  json.at("block_weights").get_to(stage.blocks);
  json.at("patterns").get_to(stage.patterns);
  rank.input_bytes.clear();
  measured.lengths.clear();
  for (const Json& batch : json.at("batches")) {
    const std::vector<Action> actions = read_actions(batch.at("actions"));
    if (rank.actions.empty()) rank.actions = actions;
    if (actions != rank.actions) {
      throw Error(cat("the schedule of rank ", job.ranks[rank_index],
                      " did not take the same actions in each run"));
    }
    stage.batches.emplace_back();
    batch.at("segments").get_to(stage.batches.back().segments);
    batch.at("gradients").get_to(stage.batches.back().gradient_bytes);
    rank.input_bytes.push_back(batch.at("inputs").get<int64_t>());
    measured.lengths.push_back(batch.at("length").get<std::optional<int64_t>>());
  }
  read_transfer_sizes(json.at("batches").at(0).at("actions"), measured);
  if (!json.at("rank").is_null()) read_rank(json.at("rank"), rank_index, job);
  measured.stages.push_back(std::move(stage));
  job.stages.push_back(json.get<StageModules>());
  job.is_sharded = job.is_sharded || json.at("sharded").get<bool>();
  json.at("trainer").get_to(job.trainer);
}

}  // namespace

MeasuredJob read_measurements(const std::vector<Json>& results) {
  MeasuredJob job;
  std::map<int64_t, const Json*> stages;
  for (const Json& result : results) {
    const auto stage = result.at("stage").get<int64_t>();
    if (result.contains("not_measured")) {
      throw Error(cat("stage ", stage,
                      " could not be measured: ", result.at("not_measured").get<std::string>()));
    }
    if (result.contains("measurements")) stages.emplace(stage, &result);
  }
  job.measured.transfers.resize(stages.size());
  for (const auto& [stage, result] : stages) {
    const auto rank = result->at("rank").get<int64_t>();
    const size_t index = std::ranges::find(job.ranks, rank) - job.ranks.begin();
    if (index == job.ranks.size()) job.ranks.push_back(rank);
    job.measured.ranks.resize(job.ranks.size());
    job.routes = job.routes || result->at("routes").get<bool>();
    const auto path = result->at("measurements").get<std::string>();
    read_stage(parse_json(read_file(path, kLargestFile)), index, job);
  }
  return job;
}

}  // namespace preshape::cli
