#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void require_parameters(Call& call, const Shape& shape, std::string_view needs) {
  for (const char* key : {"weight", "bias", "running_mean", "running_var"}) {
    if (call.has(key)) require_shape(call, call.tensor(key).shape, shape, needs);
  }
}

/// The dtype of the mean and deviation that a native kernel saves for its backward pass.
DType statistics_dtype(Call& call) {
  const TensorType& input = call.tensor(0);
  if (input.device != "cpu") return promote(call, input.dtype, DType::kFloat32);
  for (const char* key : {"weight", "bias", "running_mean"}) {
    if (call.has(key)) return call.tensor(key).dtype;
  }
  return input.dtype;
}

void give_statistics(Call& call, const Shape& shape, DType dtype) {
  call.give_detached(shape, dtype);
  call.give_detached(shape, dtype);
}

void layer_norm(Call& call) {
  const TensorType& input = floating(call, call.tensor(0));
  const Shape normalized = call.sizes(1);
  constexpr std::string_view kNeeds = "the input and the parameters to end in the normalized shape";
  call.check(!normalized.empty() && normalized.size() <= input.shape.size(), kNeeds);
  const size_t kept = input.shape.size() - normalized.size();
  require_shape(call, part(input.shape, kept), normalized, kNeeds);
  require_parameters(call, normalized, kNeeds);
  call.set_work(5);
  call.give(input);
  if (call.name() != "native_layer_norm") return;
  give_statistics(call, concat(part(input.shape, 0, kept), Shape(normalized.size(), 1)),
                  statistics_dtype(call));
}

void batch_norm(Call& call) {
  if (call.tensor(0).shape.size() < 2) refuse_if_empty(call.tensor(0));
  const TensorType& input = floating(call, ranked(call, 0, 2));
  require_parameters(call, {input.shape[1]}, "parameters with one entry for each channel");
  call.set_work(5);
  call.give(input);
  if (!call.name().starts_with('_') && call.name() != "native_batch_norm") return;
  const bool saved = call.flag("training") || input.device != "cpu";
  give_statistics(call, {saved ? input.shape[1] : 0}, statistics_dtype(call));
  if (call.name().ends_with("functional")) {
    give_statistics(call, {input.shape[1]}, call.tensor("running_mean").dtype);
  }
}

void group_norm(Call& call) {
  const TensorType& input = floating(call, ranked(call, 0, 2));
  const bool native = call.name() == "native_group_norm";
  const Expr groups = call.size(native ? "group" : "num_groups");
  call.at_most(1, groups, "a positive number of groups");
  call.equal(mod(input.shape[1], groups), 0, "groups that divide the channels");
  require_parameters(call, {input.shape[1]}, "parameters with one entry for each channel");
  call.set_work(5);
  call.give(input);
  for (int i = 0; native && i < 2; ++i) call.give({input.shape[0], groups}, statistics_dtype(call));
}

void weight_norm(Call& call) {
  call.give(broadcast(call, call.tensor(0).shape, call.tensor(1).shape), result_type(call, {0, 1}));
}

void dropout(Call& call) {
  const double probability = call.number(1).value_or(0.5);
  call.check(probability >= 0 && probability <= 1, "a probability from 0 to 1");
  if (call.name() == "native_dropout") {
    like_first(call);
    return call.give(call.tensor(0).shape, DType::kBool);
  }
  if (probability == 0 || !call.flag(2)) return call.give_alias();
  like_first(call);
}

/// The hidden state, and for an LSTM the cell state too.
std::vector<const TensorType*> states(Call& call) {
  const bool lstm = call.name().starts_with("lstm");
  std::vector<const TensorType*> result = lstm ? call.tensors(1) : std::vector{&call.tensor(1)};
  call.check(!lstm || result.size() == 2, "a hidden state and a cell state");
  return result;
}

void recurrent(Call& call) {
  if (call.overload() != "input") Call::refuse("packed sequences are not covered");
  const TensorType& input = ranked(call, 0, 3, 3);
  if (call.is_autocast()) Call::refuse("its dtype under autocast depends on the kernel chosen");
  const std::vector<const TensorType*> hidden = states(call);
  const std::vector<const TensorType*> weights = call.tensors(2);
  call.check(!weights.empty() && weights[0]->shape.size() == 2, "weight matrices");
  call.equal(input.shape[2], weights[0]->shape[1], "the input's last size to equal the weight's");
  const int64_t directions = call.flag("bidirectional") ? 2 : 1;
  const Expr layers = call.size("num_layers") * directions;
  for (const TensorType* state : hidden) {
    require_shape(call, without(state->shape, 2),
                  {layers, input.shape[call.flag("batch_first") ? 0 : 1]},
                  "a state for each layer, direction and sequence");
  }
  call.set_work(4 * weights[0]->shape[0] * call.size("num_layers"));
  call.give({input.shape[0], input.shape[1], size_at(hidden[0]->shape, 2) * directions},
            input.dtype);
  for (const TensorType* state : hidden) call.give(*state);
}

void recurrent_cell(Call& call) {
  const TensorType& input = ranked(call, 0, 2, 2);
  if (call.is_autocast() && input.device == "cpu") {
    Call::refuse("its dtype under autocast depends on the kernel chosen");
  }
  const Shape& weight = ranked(call, 2, 2, 2).shape;
  call.equal(input.shape[1], weight[1], "the input's last size to equal the weight's");
  call.set_work(4 * weight[0]);
  for (const TensorType* state : states(call)) {
    require_shape(call, state->shape, {input.shape[0], ranked(call, 3, 2, 2).shape[1]},
                  "a state for each sequence");
    call.give(state->shape, input.dtype);
  }
}

}  // namespace

void add_layers(Registry& registry) {
  registry.add("layer_norm native_layer_norm rms_norm", layer_norm);
  registry.add(
      "batch_norm instance_norm native_batch_norm _native_batch_norm_legit "
      "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional",
      batch_norm);
  registry.add("group_norm native_group_norm", group_norm);
  registry.add("_weight_norm", weight_norm);
  registry.add("renorm", like_first);
  registry.add("dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout",
               dropout);
  registry.add("lstm gru rnn_tanh rnn_relu", recurrent);
  registry.add("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", recurrent_cell);
}

}  // namespace preshape::rules
