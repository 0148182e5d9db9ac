// Trains an exported language model as a pipeline with one stage on each rank, and no Python.

#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>

#include <cstdio>
#include <map>
#include <sstream>

#include "cuda/nccl.h"
#include "pp/archive_stage.h"
#include "pp/pipeline.h"
#include "pp/script_stage.h"
#include "shape_infer/support/files.h"

namespace {

namespace pp = preshape::pp;

constexpr const char* kUsage = R"(usage: torchrun --nproc-per-node N --no-python train [OPTION]...
  --model PATH        an exported .pt2, or a folder of TorchScript stage0.pt, stage1.pt, ...
  --plan FILE         from `preshape plan`; TorchScript stages need none
  --preshape          skip the warm-up round, as PRESHAPE=1 does
  --schedule NAME     1f1b (default) or gpipe
  --device KIND       cpu (default, on Gloo) or cuda (on NCCL)
  --mode NAME         train or eval, for dropout and batch norm; default: as exported
  --evaluate          evaluate on the last batch at the end
  --steps N           default 5
  --microbatches N    default 4
  --batch N           sequences in a microbatch; default 2
  --lengths N,N...    their lengths, used by the microbatches in turn; default 32
  --timeout SECONDS   default 600
  --gradients FOLDER  write the last step's gradients there, as raw bytes)";

using Options = std::map<std::string, std::string>;

Options parse(const std::vector<std::string>& words) {
  Options options = {{"--model", ""},     {"--plan", ""},      {"--schedule", "1f1b"},
                     {"--device", "cpu"}, {"--steps", "5"},    {"--microbatches", "4"},
                     {"--batch", "2"},    {"--lengths", "32"}, {"--timeout", "600"},
                     {"--gradients", ""}, {"--preshape", ""},  {"--mode", ""},
                     {"--evaluate", ""}};
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& name = words[i];
    const bool flag = name == "--preshape" || name == "--evaluate";
    if (!options.contains(name) || (!flag && ++i == words.size())) {
      throw std::invalid_argument("cannot read " + name + '\n' + kUsage);
    }
    options[name] = flag ? "1" : words[i];
  }
  if (options["--model"].empty() ||
      (options["--schedule"] != "1f1b" && options["--schedule"] != "gpipe") ||
      (!options["--mode"].empty() && options["--mode"] != "train" && options["--mode"] != "eval") ||
      (options["--device"] != "cpu" && options["--device"] != "cuda")) {
    throw std::invalid_argument(kUsage);
  }
  return options;
}

std::vector<int64_t> numbers(const Options& options, const std::string& name) {
  std::vector<int64_t> values;
  std::istringstream text(options.at(name) + ',');
  int64_t value = 0;
  for (char comma = 0; text >> value >> comma && comma == ',' && value > 0;) {
    values.push_back(value);
    if (text.peek() == EOF) return values;
  }
  throw std::invalid_argument(name + " needs positive whole numbers, but got " + options.at(name));
}

pp::Stage load_stage(const std::filesystem::path& model, const std::filesystem::path& plan,
                     const pp::Group& group) {
  const c10::Device device = group.transport().device();
  if (std::filesystem::is_directory(model)) {
    return pp::script_stage(model / ("stage" + std::to_string(group.rank()) + ".pt"), device);
  }
  if (plan.empty()) throw std::invalid_argument("an exported model needs --plan or PRESHAPE_PLAN");
  return pp::archive_stage(model, preshape::load_plan(plan), group.rank(), device);
}

/// Stands in for a data loader: rows of tokens that count upwards by 7, modulo 97.
pp::Microbatch microbatch(int64_t index, int64_t rows, int64_t length, c10::Device device) {
  const at::Tensor tokens = at::arange(rows * length, at::device(device).dtype(at::kLong))
                                .mul(7)
                                .add(index)
                                .view({rows, length});
  return {.inputs = {tokens.remainder(97)}, .target = tokens.add(7).remainder(97)};
}

at::Tensor next_token_loss(const pp::Tensors& outputs, const at::Tensor& target) {
  return at::cross_entropy_loss(outputs.at(0).flatten(0, 1), target.flatten());
}

void save_gradients(const pp::Stage& stage, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  for (const auto& [name, parameter] : stage.parameters) {
    if (!parameter.grad().defined() || name.find('/') != std::string::npos) continue;
    const at::Tensor bytes = pp::bytes_of(parameter.grad().cpu());
    preshape::write_file(folder / name, {static_cast<char*>(bytes.data_ptr()), bytes.nbytes()});
  }
}

void descend(const pp::Stage& stage, double rate) {
  for (const auto& [name, parameter] : stage.parameters) {
    if (parameter.grad().defined()) parameter.detach().sub_(parameter.grad(), rate);
    parameter.mutable_grad().reset();
  }
}

void train(const Options& options) {
  const auto number = [&](const std::string& name) { return numbers(options, name).front(); };
  preshape::Overrides overrides;
  if (!options.at("--preshape").empty()) overrides["PRESHAPE"] = "1";
  if (!options.at("--plan").empty()) overrides["PRESHAPE_PLAN"] = options.at("--plan");
  const preshape::Settings settings = preshape::read_settings(overrides);

  pp::Group group(options.at("--device") == "cuda" ? pp::nccl_transport() : pp::gloo_transport(),
                  std::chrono::seconds(number("--timeout")));
  pp::Stage stage;
  try {
    stage = load_stage(options.at("--model"), settings.plan, group);
    if (!options.at("--mode").empty()) stage.train(options.at("--mode") == "train");
  } catch (const std::exception& error) {
    throw std::runtime_error(group.abort(error.what()));
  }
  const bool gpipe = options.at("--schedule") == "gpipe";
  pp::Pipeline pipeline(group, stage, gpipe ? pp::Schedule::kGPipe : pp::Schedule::k1F1B, settings);

  const std::vector<int64_t> lengths = numbers(options, "--lengths");
  int64_t index = 0;
  for (int step = 1; step <= number("--steps"); ++step) {
    std::vector<pp::Microbatch> batch;
    for (; std::ssize(batch) < number("--microbatches"); ++index) {
      batch.push_back(microbatch(index, number("--batch"), lengths[index % lengths.size()],
                                 group.transport().device()));
    }
    const pp::Tensors losses = pipeline.step(batch, next_token_loss);
    if (step == number("--steps") && !options.at("--gradients").empty()) {
      save_gradients(
          stage, std::filesystem::path(options.at("--gradients")) / std::to_string(group.rank()));
    }
    descend(stage, 1e-3);

    double mean = 0;
    for (const at::Tensor& loss : losses) mean += loss.item<double>() / double(losses.size());
    if (!losses.empty()) std::printf("step %d: loss %.7f\n", step, mean);
    if (step == number("--steps") && !options.at("--evaluate").empty()) {
      const std::vector<pp::Tensors> outputs = pipeline.evaluate(batch);
      if (!outputs.empty()) {
        std::printf("evaluation: %.7f\n",
                    next_token_loss(outputs[0], batch[0].target).item<double>());
      }
    }
    std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(parse({argv + 1, argv + argc}));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "preshape: %s\n", pp::message_of(error).c_str());
    return 1;
  }
}
