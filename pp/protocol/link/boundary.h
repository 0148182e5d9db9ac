#pragma once

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pp/protocol/link/control_links.h"
#include "pp/protocol/predict/stage_entry.h"
#include "pp/protocol/prime/compile_history.h"
#include "pp/protocol/report/record.h"
#include "pp/protocol/settings.h"
#include "shape_infer/support/error.h"

namespace preshape {

/// The most bytes in a note.
inline constexpr size_t kMaxNoteBytes = size_t{1} << 20U;

enum class Direction : uint8_t { kForward, kBackward };

/// How one tensor travels. Every posted receive is filled, so that the order of transfers holds.
enum class Route : uint8_t {
  /// In the receive at its position, which has its size and dtype.
  kAsIs,
  /// As the first bytes of that receive.
  kPadded,
  /// Through the control link. The receive at its position, if there is one, gets only padding.
  kOutOfBand,
  /// A gradient that must first be given the placements of the receive, which were promised.
  kRedistributed,
};

/// One microbatch's tensors in one direction, as both ends see them.
struct Crossing {
  /// The types of the receives. One of zero bytes is not posted.
  Signature posted;
  Payload actual;
  /// For each tensor of `actual`.
  std::vector<Route> routes;
};

/// An error after which every rank is at the same point, so that the job can go on.
struct Refusal : Error {
  using Error::Error;
};

/// The placements that the gradients of some DTensors had. Only a backward pass shows them.
struct GradientPlacements {
  Signature activations;
  Signature gradients;

  bool operator==(const GradientPlacements&) const = default;
};

/// What a stage tells the next one when a step starts.
struct Forecast {
  std::vector<Prediction> microbatches;
  /// With a plan, for each microbatch: the shapes of the plan's inputs so far.
  std::vector<Shapes> plan_inputs;
  /// Whether it is only a guess, sent while the stage is still being traced.
  bool guess = false;
  /// Whether it rests on an earlier run alone. It could then be too large to allocate, so the first
  /// microbatch has a header, and so have all the others if that one was forecast wrongly.
  bool unchecked = false;
  /// Setup::allows_headers. Without headers, tensors of unknown size travel out of band.
  bool allows_headers = true;
  /// Whether the first stage has a new kind of shape, so that compiled stages may compile.
  bool compiles = false;
  /// In such a step, for each microbatch: the sizes that are known to vary.
  std::vector<Sizes> varying;
  /// In a step that primes: the shapes of the first stage's first microbatch.
  Shapes first_inputs;
  /// The last placements that the sender saw, so that both ends expect the same gradients.
  GradientPlacements placements;

  bool operator==(const Forecast&) const = default;
};

/// What the first stage receives.
inline const Prediction kNoInputs{BoundaryState::kPromised};

/// `incoming` is null on the first stage.
inline const Prediction& received_in(const Forecast* incoming, int64_t microbatch) {
  return incoming ? incoming->microbatches.at(microbatch) : kNoInputs;
}

/// One end of one boundary. Both ends derive the same Crossing from the forecast and the note.
/// Methods that return null or false are waiting for peer().
class Boundary {
 public:
  Boundary(ControlLinks& links, int64_t index, int64_t peer)
      : links_(&links), index_(index), peer_(peer) {}

  int64_t peer() const { return peer_; }
  /// Forgets the last step.
  void reset();

  /// Sends a forecast from the upstream end. Any number of guesses may come before it. `step` names
  /// the step, so that ranks which are in different steps find out.
  void announce(const std::string& step, Forecast forecast);
  /// In place of a forecast: makes the other end throw Refusal.
  void refuse(const std::string& reason);
  /// Reads the forecast at the downstream end. Throws Error if the neighbour is not in the step
  /// that `step` names.
  bool listen(const std::string& step);
  /// Returns the newest guess that listen() has read, and clears it.
  std::optional<Forecast> take_guess() { return std::exchange(guess_, std::nullopt); }
  /// Null until it has been announced or heard.
  const Forecast* forecast() const { return forecast_ ? &*forecast_ : nullptr; }

  /// At the upstream end, for Setup::late_inputs: forecasts a microbatch that the step's forecast
  /// left unknown. It does nothing if the microbatch has been forecast or sent already.
  void announce_late(int64_t microbatch, Prediction prediction);
  /// At the downstream end: the microbatch's real types or else its forecast, once either has come.
  const Payload* listen_late(int64_t microbatch);

  /// Sends the note, if one is due. Throws Error if it is too large.
  const Crossing& send(Direction direction, int64_t microbatch, Payload actual);
  /// The receives to post. Returns null only while a header is awaited.
  const Signature* receives(Direction direction, int64_t microbatch);
  /// Whether receives() is known, and the same, for the activations of all microbatches.
  bool receives_alike() const;
  /// What was really sent.
  const Crossing* arrival(Direction direction, int64_t microbatch);
  /// Null unless the forward crossing is known.
  const Payload* activations(int64_t microbatch) const;

  /// Tensors that take Route::kOutOfBand follow their note, in order.
  void send_out_of_band(Direction direction, std::string_view bytes);
  /// Call this only after arrival() has succeeded.
  std::string take_out_of_band(Direction direction, int64_t microbatch);

  /// Whether this step has sent or awaited any tensor.
  bool touched() const { return touched_; }
  const BoundaryRecord& record() const { return record_; }

 private:
  struct Slot {
    std::optional<Prediction> expected;
    std::optional<Crossing> crossing;
    std::deque<std::string> out_of_band;
  };

  Slot& slot(Direction direction, int64_t microbatch);
  void open(Forecast forecast);
  void expect_late(int64_t microbatch, Prediction prediction);
  void record_state();
  bool is_unknown(Direction direction, const Prediction& expected) const;
  Prediction expect_gradients(int64_t microbatch);
  const Crossing& settle(Direction direction, int64_t microbatch, Payload actual);
  bool read_note(Direction direction);
  Topic topic(Direction direction, bool out_of_band) const;

  ControlLinks* links_;
  int64_t index_;
  int64_t peer_;
  std::optional<Forecast> forecast_;
  std::optional<Forecast> guess_;
  std::array<std::vector<Slot>, 2> slots_;
  /// The last forecast with its text. Most steps repeat it, and need no encoding or parsing.
  std::pair<Forecast, std::string> last_;
  GradientPlacements seen_;
  /// Whether the first microbatch that crossed in this step had its forecast types.
  std::optional<bool> first_was_right_;
  /// For each direction: the microbatch that still lacks out-of-band tensors, and how many.
  std::array<std::pair<int64_t, int64_t>, 2> awaited_;
  bool touched_ = false;
  BoundaryRecord record_;
};

}  // namespace preshape
