#pragma once

#include <span>
#include <string>
#include <vector>

#include "plugin/ops/handles.h"
#include "pp/protocol/step.h"

/// How a step's data crosses to and from Python: as lists of integers, which cost no parsing.
/// preshape/_runtime/words.py is the other side. Texts that recur are given numbers.
///
///     tensor  = dtype, requires a gradient, text of its sharding, rank, sizes...
///     tensors = count, tensor...
///     payload = tensors, text of the nesting, count, values...
///     inputs  = context, integers, count, (text of the name, tensor)...
namespace preshape::ops {

using Words = std::vector<int64_t>;

/// The empty text has the number 0.
int64_t number_of(const std::string& text);
std::string text_of(int64_t number);

/// One for each module that has been a stage.
Handles<Warmth>& warmths();

void write(Words& words, const action::Prime& prime);
void write(Words& words, const Signature& tensors);
void write(Words& words, const Payload& payload);

/// Throws Error if the list ends too soon.
class WordReader {
 public:
  explicit WordReader(std::span<const int64_t> words) : rest_(words) {}

  int64_t next() { return take(1)[0]; }
  Words list();
  Signature tensors();
  Payload payload();
  Step step();

 private:
  std::span<const int64_t> take(int64_t count);
  BoundTensor tensor();
  StageInputs inputs();

  std::span<const int64_t> rest_;
};

}  // namespace preshape::ops
