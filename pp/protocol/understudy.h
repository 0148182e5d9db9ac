#pragma once

#include "pp/protocol/step_machine.h"

namespace preshape {

/// Plays the neighbours of a stage that is rehearsed alone (Setup::alone), and says what a job that
/// starts from the filled cache will make of it. One stage's forecast() and outputs() are the next
/// one's hear() and receive(), in another process.
class Understudy {
 public:
  /// `machine` and `links` must outlive this.
  Understudy(StepMachine& machine, ControlLinks& links, int64_t stage)
      : machine_(&machine), upstream_(links, stage - 1, links.rank()), stage_(stage) {}

  /// Before the step begins, and before its first forward.
  void hear(const Json& forecast);
  void receive(const Json& outputs);

  /// The forecast that the real job will send. Null if that is known only once the step is over.
  Json forecast(bool over) const;
  /// After the step.
  Json outputs() const;
  /// After each step: {"boundary", "primed", "not_primed"}, for all steps so far. docs/warm.md has
  /// the fields.
  Json findings();

 private:
  Prediction foreseen(int64_t microbatch) const;

  StepMachine* machine_;
  Boundary upstream_;
  int64_t stage_;
  /// From the first step.
  std::optional<std::string> not_primed_;
  Signature first_;
  std::vector<TensorSpec> formulas_;
  BoundaryState weakest_ = BoundaryState::kPromised;
  std::string obstacle_;
};

}  // namespace preshape
