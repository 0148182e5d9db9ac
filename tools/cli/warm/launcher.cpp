#include "tools/cli/warm/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <fstream>
#include <list>
#include <set>

#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"
#include "tools/cli/command.h"
#include "tools/cli/process.h"
#include "tools/cli/table.h"

namespace preshape::cli {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr size_t kLinesShown = 40;
/// A measured step is given up after this long, plus a few times the stage's whole rehearsal.
constexpr double kMeasuringTimeout = 60;

double seconds_since(Clock::time_point then) {
  return std::chrono::duration<double>(Clock::now() - then).count();
}

/// One process, which rehearses one stage.
struct Turn {
  int64_t rank = 0;
  int64_t stage = 0;
  fs::path folder;
  pid_t process = 0;
  std::optional<Clock::time_point> began;
  /// When it last reported an event, or still had to wait for the stage before it.
  Clock::time_point heard = Clock::now();
  std::string phase;
  /// The last exception that nothing caught.
  std::string exception;
  size_t events = 0;
  bool measures = false;
  /// Its place among the results, once it has been rehearsed and is being measured.
  std::optional<size_t> result;
};

/// Rehearses pipelines one after another. It starts with that of rank 0, and those of the ranks
/// that differ from it in their place in a tensor-parallel mesh or on a host. The other
/// data-parallel replicas follow only if they could not use the graphs that those compiled.
class Launcher {
 public:
  Launcher(const Job& job, fs::path workspace, Supervisor& supervisor)
      : job_(job), workspace_(std::move(workspace)), supervisor_(supervisor) {}

  std::vector<Json> run() {
    int64_t replicas = 0;
    for (int64_t rank = 0; rank < job_.world_size; ++rank) {
      if (covered_.contains(rank)) continue;
      const bool is_required = rank < (job_.each_local_rank ? job_.local_ranks : 1);
      if (!is_required && (replicas >= job_.max_replicas ||
                           std::ranges::none_of(results_, has_rank_specific_graphs))) {
        break;
      }
      if (!is_required) {
        tell(cat("the compiled graphs name their process groups, so the replica of rank ", rank,
                 " is rehearsed too (see --replicas)\n"));
      }
      run_replica(rank);
      ++replicas;
    }
    return std::move(results_);
  }

 private:
  void run_replica(int64_t member) {
    for (wanted_ = {member}; !wanted_.empty(); wanted_.pop_front()) {
      if (!covered_.contains(wanted_.front())) run_pipeline(wanted_.front());
    }
  }

  void run_pipeline(int64_t member) {
    layout_.clear();
    last_folder_.clear();
    next_stage_ = 0;
    start(member);
    while (!turns_.empty() || next_stage_ < std::ssize(layout_)) {
      // One more process does its imports, and then waits until it may take memory.
      while (next_stage_ < std::ssize(layout_) && std::ssize(turns_) <= job_.processes) {
        start(layout_[next_stage_]);
      }
      for (int64_t place = 0; Turn& turn : turns_) {
        if (place > 0) turn.heard = Clock::now();
        if (place++ < job_.processes && !turn.began) begin(turn);
      }
      supervisor_.serve();
      throw_if_interrupted();
      // A stage that fails takes the later ones with it, and its error is the one to show.
      turns_.remove_if([this](Turn& turn) {
        const bool is_over = follow(turn);
        if (is_over) supervisor_.kill(turn.process);
        return is_over;
      });
    }
    measures_ = false;
  }

  std::map<std::string, std::string> variables(int64_t rank, const fs::path& task) const {
    const int64_t hosts = (job_.world_size + job_.local_ranks - 1) / job_.local_ranks;
    std::map<std::string, std::string> all = {{"RANK", cat(rank)},
                                              {"ROLE_RANK", cat(rank)},
                                              {"WORLD_SIZE", cat(job_.world_size)},
                                              {"ROLE_WORLD_SIZE", cat(job_.world_size)},
                                              {"LOCAL_RANK", cat(rank % job_.local_ranks)},
                                              {"LOCAL_WORLD_SIZE", cat(job_.local_ranks)},
                                              {"GROUP_RANK", cat(rank / job_.local_ranks)},
                                              {"GROUP_WORLD_SIZE", cat(hosts)},
                                              {"ROLE_NAME", "default"},
                                              {"MASTER_ADDR", "127.0.0.1"},
                                              {"MASTER_PORT", "0"},
                                              {"TORCHELASTIC_RUN_ID", "preshape-warm"},
                                              {"TORCHELASTIC_RESTART_COUNT", "0"},
                                              {"TORCHELASTIC_MAX_RESTARTS", "0"},
                                              {"TORCH_DEVICE_BACKEND_AUTOLOAD", "1"},
                                              {"PYTHONUNBUFFERED", "1"},
                                              {"PRESHAPE", "1"},
                                              {"PRESHAPE_BUNDLE", ""},
                                              {"PRESHAPE_REHEARSAL", task}};
    // As torchrun does for several ranks on a host. Kernels for the CPU depend on it.
    if (std::getenv("OMP_NUM_THREADS") == nullptr &&
        (job_.local_ranks > 1 || !job_.each_local_rank)) {
      all["OMP_NUM_THREADS"] = "1";
    }
    return all;
  }

  void start(int64_t rank) {
    const fs::path folder = workspace_ / cat(started_++);
    fs::create_directory(folder);
    const Json task = {{"stage", next_stage_},
                       {"layout", layout_},
                       {"upstream", next_stage_ > 0 ? last_folder_.string() : ""},
                       {"lengths", job_.lengths},
                       {"evaluate", job_.evaluate},
                       {"measure", measures_},
                       {"measured_lengths", job_.measured_lengths},
                       {"staging", job_.staging.string()},
                       {"launcher", ::getpid()}};
    write_file(folder / "task.json", one_line(task));
    turns_.push_back(
        {rank, next_stage_++, folder,
         supervisor_.start(job_.command, variables(rank, folder / "task.json"), folder / "log")});
    turns_.back().measures = measures_;
    last_folder_ = folder;
  }

  void begin(Turn& turn) const {
    turn.began = Clock::now();
    write_file(turn.folder / "turn", "");
    tell(cat(name(turn), ": starting the trainer\n"));
  }

  std::string name(const Turn& turn) const {
    if (layout_.empty()) return cat("rank ", turn.rank);
    return cat("stage ", turn.stage, " of ", layout_.size(), " (rank ", turn.rank, ')');
  }

  [[noreturn]] void fail(Turn& turn, const std::string& what) const {
    show_log(turn.folder / "log", kLinesShown);
    throw Error(cat(name(turn), ' ', what));
  }

  std::string because(const std::string& cause) const {
    return cat("failed under --world-size ", job_.world_size, ": ", printable(cause));
  }

  void adopt_layout(const Json& event) {
    layout_ = event.at("layout").get<std::vector<int64_t>>();
    covered_.insert(layout_.begin(), layout_.end());
    for (const Json& peer : event.at("peers")) wanted_.push_back(peer.get<int64_t>());
    if (layout_.at(0) != turns_.front().rank) next_stage_ = 0;
  }

  /// `failure` is empty if the measurements were taken. The rehearsal's result stands either way.
  void end_measuring(const Turn& turn, const std::string& failure) {
    Json& result = results_[turn.result.value()];
    const double seconds = seconds_since(turn.began.value());
    result["measuring_seconds"] = seconds - result.at("seconds").get<double>();
    if (failure.empty()) {
      result["measurements"] = (turn.folder / "measurements").string();
    } else {
      result["not_measured"] = printable(failure);
      measures_ = false;
    }
    tell(cat(name(turn), ": done in ", duration_text(seconds), '\n'));
  }

  /// Why a turn that is being measured will send nothing more; else empty.
  std::string measuring_failure(const Turn& turn, const std::optional<std::string>& ending) const {
    if (ending) return cat("its process ", ending->empty() ? "ended" : *ending);
    const auto rehearsed = results_[turn.result.value()].at("seconds").get<double>();
    const double limit = std::min(job_.timeout_seconds, kMeasuringTimeout + (3 * rehearsed));
    return seconds_since(turn.heard) > limit ? "it made no progress for " + duration_text(limit)
                                             : "";
  }

  /// Returns whether the turn is over.
  bool follow(Turn& turn) {
    const std::optional<std::string> ending = supervisor_.ending(turn.process);
    std::ifstream file(turn.folder / "events");
    size_t number = 0;
    for (std::string line; std::getline(file, line) && !file.eof();) {
      if (number++ < turn.events) continue;
      ++turn.events;
      turn.heard = Clock::now();
      Json event = parse_json(line);
      if (turn.result) {
        if (!event.contains("measured") && !event.contains("error")) continue;
        end_measuring(turn, event.value("error", ""));
        return true;
      }
      if (event.contains("layout")) {
        if (layout_.empty()) adopt_layout(event);
        if (layout_.at(turn.stage) != turn.rank) return true;
      } else if (event.contains("error")) {
        fail(turn, because(event.at("error").get<std::string>()));
      } else if (event.contains("exception")) {
        turn.exception = event.at("exception").get<std::string>();
      } else if (event.contains("phase")) {
        turn.phase = printable(event.at("phase").get<std::string>());
        tell(cat(name(turn), ": ", turn.phase, '\n'));
      } else if (event.contains("alive")) {
        // The trainer's workers say this too, when they import torch.
        if (turn.phase.empty()) turn.phase = "running the trainer up to its first step";
      } else {
        event.update({{"stage", turn.stage},
                      {"rank", turn.rank},
                      {"seconds", seconds_since(turn.began.value())}});
        results_.push_back(std::move(event));
        if (turn.measures) {
          turn.result = results_.size() - 1;
          tell(cat(name(turn), ": measuring memory and time\n"));
          continue;
        }
        tell(cat(name(turn), ": done in ", duration_text(seconds_since(turn.began.value())), '\n'));
        return true;
      }
    }
    if (turn.result) {
      const std::string failure = measuring_failure(turn, ending);
      if (!failure.empty()) end_measuring(turn, failure);
      return !failure.empty();
    }
    const std::string where = turn.phase.empty() ? "without loading preshape; the command must be "
                                                   "a Python trainer whose environment has it"
                                                 : cat("while ", turn.phase);
    if (ending && !turn.exception.empty()) fail(turn, because(turn.exception));
    if (ending == "" && !turn.phase.empty()) {
      fail(turn,
           "ended without a step of a torch.distributed.pipelining schedule that has preshape on");
    }
    if (ending) fail(turn, cat(ending->empty() ? "ended" : *ending, ' ', where));
    if (seconds_since(turn.heard) > job_.timeout_seconds) {
      fail(turn, cat("made no progress for ", duration_text(job_.timeout_seconds), " (--timeout) ",
                     where));
    }
    return false;
  }

  const Job& job_;
  fs::path workspace_;
  Supervisor& supervisor_;
  /// Only the first pipeline is measured, and only until one of its stages cannot be.
  bool measures_ = job_.measure;
  /// Ranks whose pipelines are to be rehearsed, and those of the pipelines that were.
  std::deque<int64_t> wanted_;
  std::set<int64_t> covered_;
  /// For each stage of the current pipeline, its rank; empty until a process has said.
  std::vector<int64_t> layout_;
  int64_t next_stage_ = 0;
  int64_t started_ = 0;
  fs::path last_folder_;
  std::list<Turn> turns_;
  std::vector<Json> results_;
};

}  // namespace

bool has_rank_specific_graphs(const Json& result) {
  return result.at("cached_graphs") != 0 && result.at("graphs_name_ranks").get<bool>();
}

std::vector<Json> rehearse(const Job& job, const fs::path& workspace, Supervisor& supervisor) {
  return Launcher(job, workspace, supervisor).run();
}

}  // namespace preshape::cli
