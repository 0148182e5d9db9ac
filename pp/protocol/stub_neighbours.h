#pragma once

#include "pp/protocol/step_machine.h"

namespace preshape {

/// Takes the place of the neighbours of a stage that `preshape warm` rehearses alone, and reports
/// what a job that starts from the filled cache will do. One stage's forecast() and outputs() are
/// passed to hear() and receive() of the next stage, in another process.
class StubNeighbours {
 public:
  /// `machine` and `links` must outlive this.
  StubNeighbours(StepMachine& machine, ControlLinks& links, int64_t stage)
      : machine_(&machine),
        setup_(&machine.setup()),
        upstream_(links, stage - 1, links.rank()),
        stage_(stage) {}

  /// Call hear() before the step begins, and receive() before its first forward.
  void hear(const Json& forecast);
  void receive(const Json& outputs);

  /// The forecast that the real job will send. Null if that is known only once the step is over.
  Json forecast(bool over) const;
  /// What the stage really sent. Call it after the step.
  Json outputs() const;
  /// After each step: {"boundary", "primed", "not_primed"}, for all steps so far. docs/warm.md has
  /// the fields.
  Json findings();

 private:
  Prediction foreseen(int64_t microbatch) const;
  std::vector<TensorSpec> output_formulas() const;

  StepMachine* machine_;
  const Setup* setup_;
  Boundary upstream_;
  int64_t stage_;
  /// These are recorded in the first step.
  std::optional<std::string> not_primed_;
  Signature first_;
  std::vector<TensorSpec> formulas_;
  BoundaryState weakest_ = BoundaryState::kPromised;
  std::string obstacle_;
};

}  // namespace preshape
