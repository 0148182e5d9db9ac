#include "plugin/ops/words.h"

#include <deque>
#include <map>
#include <mutex>

#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape::ops {
namespace {

std::mutex mutex;
std::deque<std::string> texts = {""};
std::map<std::string, int64_t> numbers = {{"", 0}};
std::vector<std::pair<Sharding, int64_t>> shardings;

/// A sharding's text is a tensor of the plan format that has it.
Sharding sharding_of(int64_t number) {
  std::unique_lock lock(mutex);
  for (const auto& [sharding, known] : shardings) {
    if (known == number) return sharding;
  }
  lock.unlock();
  Sharding sharding = parse_json(text_of(number)).get<BoundTensor>().sharding.value();
  lock.lock();
  return shardings.emplace_back(std::move(sharding), number).first;
}

int64_t number_of_sharding(const BoundTensor& tensor) {
  std::unique_lock lock(mutex);
  for (const auto& [sharding, known] : shardings) {
    if (sharding == tensor.sharding) return known;
  }
  lock.unlock();
  const int64_t number = number_of(one_line(tensor));
  sharding_of(number);
  return number;
}

}  // namespace

int64_t number_of(const std::string& text) {
  if (text.empty()) return 0;
  const std::scoped_lock lock(mutex);
  const auto [found, added] = numbers.emplace(text, std::ssize(texts));
  if (added) texts.push_back(text);
  return found->second;
}

std::string text_of(int64_t number) {
  const std::scoped_lock lock(mutex);
  return texts.at(number);
}

Handles<Warmth>& warmths() {
  static auto* const all = new Handles<Warmth>;
  return *all;
}

void write(Words& words, const action::Prime& prime) {
  const auto list = [&](const auto& items) {
    words.push_back(std::ssize(items));
    words.insert(words.end(), items.begin(), items.end());
  };
  words.insert(words.end(), {prime.opening ? 1 : 0, std::ssize(prime.cues)});
  for (const Cue& cue : prime.cues) {
    words.insert(words.end(), {cue.stage, cue.reads_ranges ? 1 : 0, std::ssize(cue.dynamic)});
    for (const Sizes& sizes : cue.dynamic) list(sizes);
  }
  for (const Rehearsal& each : prime.rehearsals) {
    words.insert(words.end(), {each.stage, each.microbatch, each.alone ? 1 : 0});
    write(words, each.received);
    list(each.values);
  }
}

void write(Words& words, const Signature& tensors) {
  words.push_back(std::ssize(tensors));
  for (const BoundTensor& tensor : tensors) {
    words.insert(words.end(),
                 {static_cast<int64_t>(tensor.dtype), tensor.gradient ? 1 : 0,
                  tensor.sharding ? number_of_sharding(tensor) : 0, std::ssize(tensor.shape)});
    words.insert(words.end(), tensor.shape.begin(), tensor.shape.end());
  }
}

void write(Words& words, const Payload& payload) {
  write(words, payload.tensors);
  words.insert(words.end(), {number_of(payload.nesting), std::ssize(payload.values)});
  words.insert(words.end(), payload.values.begin(), payload.values.end());
}

std::span<const int64_t> WordReader::take(int64_t count) {
  if (count < 0 || count > std::ssize(rest_)) throw Error("the request ends too soon");
  const std::span<const int64_t> taken = rest_.first(count);
  rest_ = rest_.subspan(count);
  return taken;
}

Words WordReader::list() {
  const std::span<const int64_t> items = take(next());
  return {items.begin(), items.end()};
}

BoundTensor WordReader::tensor() {
  BoundTensor found{.dtype = static_cast<DType>(next())};
  found.requires_grad = found.gradient = next() != 0;
  if (const int64_t sharding = next()) found.sharding = sharding_of(sharding);
  found.shape = list();
  return found;
}

Signature WordReader::tensors() {
  Signature found;
  for (int64_t count = next(); count > 0; --count) found.push_back(tensor());
  return found;
}

Payload WordReader::payload() { return {tensors(), text_of(next()), list()}; }

StageInputs WordReader::inputs() {
  const int64_t context = next();
  StageInputs found{{}, context == 0 ? "" : cat(context), next()};
  for (int64_t count = next(); count > 0; --count) {
    const std::string name = text_of(next());
    found.tensors.push_back(tensor());
    found.tensors.back().name = name;
    found.tensors.back().gradient = false;
  }
  return found;
}

Step WordReader::step() {
  Step found{.training = next() != 0, .microbatches = next(), .captured = next() != 0};
  for (int64_t stages = next(); stages > 0; --stages) {
    StageStep& stage = found.stages.emplace_back(StageStep{.index = next(), .condition = next()});
    stage.warmth = warmths().at(next());
    stage.warmth->compilations.dynamism = static_cast<Dynamism>(next());
    for (bool* flag :
         {&stage.slow_at_first, &stage.compiled, &stage.stock_probes, &stage.has_sample}) {
      *flag = next() != 0;
    }
    for (std::optional<Signature>* outputs : {&stage.declared, &stage.stock_outputs}) {
      if (next() != 0) *outputs = tensors();
    }
    for (int64_t count = next(); count > 0; --count) stage.given.push_back(inputs());
  }
  return found;
}

}  // namespace preshape::ops
