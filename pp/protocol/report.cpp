#include "pp/protocol/report.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>

#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr int64_t kVersion = 1;
constexpr size_t kMaxReportBytes = size_t{1} << 30U;
constexpr std::array kModeNames = {"planned", "shadow", "fallback", "stock"};
constexpr std::array kOutcomeNames = {"none", "hit", "miss", "plan"};

template <typename Enum>
Enum parse_name(const Json& name, const std::array<const char*, 4>& names) {
  const auto found = std::ranges::find(names, name.string());
  if (found == names.end()) throw Error(cat(printable(name.dump()), " is none of ", join(names)));
  return static_cast<Enum>(found - names.begin());
}

void read_report(const std::filesystem::path& path, std::vector<StepRecord>& records) {
  const std::string text = read_file(path, kMaxReportBytes);
  // A rank that was killed may have left a last line with no end, which is no record.
  size_t start = 0;
  for (size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
    try {
      records.push_back(
          step_record_from_json(Json::parse(std::string_view(text).substr(start, end - start))));
    } catch (const Error& error) {
      throw Error(cat(printable(path.string()), " is not a report: ", error.what()));
    }
  }
}

}  // namespace

std::string_view mode_name(StepMode mode) { return kModeNames.at(static_cast<size_t>(mode)); }

std::string_view outcome_name(CacheOutcome outcome) {
  return kOutcomeNames.at(static_cast<size_t>(outcome));
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

double seconds_in(const std::vector<Span>& spans, std::string_view phase) {
  double total = 0;
  for (const Span& span : spans) total += span.phase == phase ? span.seconds : 0;
  return total;
}

Json to_json(const StepRecord& record) {
  Json::Array boundaries;
  for (const BoundaryRecord& each : record.boundaries) {
    boundaries.emplace_back(Json::Object{{"boundary", each.boundary},
                                         {"state", state_name(each.state)},
                                         {"notes", each.notes},
                                         {"headers", each.headers},
                                         {"corrections", each.corrections}});
  }
  Json shadow;
  if (record.shadow) {
    shadow = Json::Object{{"agrees", record.shadow->agrees},
                          {"saved_seconds", record.shadow->saved_seconds},
                          {"stock_obstacle", record.shadow->stock_obstacle}};
  }
  Json::Array spans;
  for (const Span& span : record.spans) {
    spans.emplace_back(
        Json::Object{{"phase", span.phase}, {"start", span.start}, {"seconds", span.seconds}});
  }
  return Json::Object{{"version", kVersion},
                      {"rank", record.rank},
                      {"step", record.step},
                      {"training", record.training},
                      {"mode", mode_name(record.mode)},
                      {"cache", outcome_name(record.cache)},
                      {"start", record.start},
                      {"seconds", record.seconds},
                      {"own_seconds", record.own_seconds},
                      {"traces", record.traces},
                      {"compiles", record.compiles},
                      {"warmup_messages", record.warmup_messages},
                      {"probe_forwards", record.probe_forwards},
                      {"spans", std::move(spans)},
                      {"shadow", std::move(shadow)},
                      {"boundaries", std::move(boundaries)}};
}

StepRecord step_record_from_json(const Json& json) {
  if (const Json* version = json.find("version"); version && version->integer() > kVersion) {
    throw Error(
        cat("the record has version ", version->integer(), ", and this preshape reads ", kVersion));
  }
  StepRecord record{.rank = json.at("rank").integer(),
                    .step = json.at("step").integer(),
                    .training = json.at("training").boolean(),
                    .mode = parse_name<StepMode>(json.at("mode"), kModeNames),
                    .cache = parse_name<CacheOutcome>(json.at("cache"), kOutcomeNames),
                    .start = json.at("start").number(),
                    .seconds = json.at("seconds").number(),
                    .own_seconds = json.at("own_seconds").number(),
                    .traces = json.at("traces").integer(),
                    .warmup_messages = json.at("warmup_messages").integer(),
                    .probe_forwards = json.at("probe_forwards").integer()};
  if (const Json* compiles = json.find("compiles")) record.compiles = compiles->integer();
  for (const Json& span : json.at("spans").array()) {
    record.spans.push_back(
        {span.at("phase").string(), span.at("start").number(), span.at("seconds").number()});
  }
  if (const Json* shadow = json.find("shadow"); shadow && !shadow->is_null()) {
    const Json* obstacle = shadow->find("stock_obstacle");
    record.shadow = {shadow->at("agrees").boolean(), shadow->at("saved_seconds").number(),
                     obstacle ? obstacle->string() : ""};
  }
  if (const Json* boundaries = json.find("boundaries")) {
    for (const Json& each : boundaries->array()) {
      record.boundaries.push_back({each.at("boundary").integer(),
                                   parse_state(each.at("state").string()),
                                   each.at("notes").integer(), each.at("headers").integer(),
                                   each.at("corrections").integer()});
    }
  }
  return record;
}

void append_report(const std::filesystem::path& folder, const StepRecord& record) {
  const std::filesystem::path path = folder / cat("rank", record.rank, ".jsonl");
  const std::string line = to_json(record).dump() + '\n';
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  const ssize_t written = file < 0 ? -1 : ::write(file, line.data(), line.size());
  const int code = written < 0 ? errno : ENOSPC;
  if (file >= 0) ::close(file);
  static std::atomic_flag warned;
  if (written != std::ssize(line) && !warned.test_and_set()) {
    log::warn(cat("cannot write the report ", path.string(), ": ",
                  std::generic_category().message(code)));
  }
}

std::vector<StepRecord> read_reports(const std::filesystem::path& folder) {
  std::vector<StepRecord> records;
  std::error_code missing;
  for (const auto& item : std::filesystem::directory_iterator(folder, missing)) {
    const std::string name = item.path().filename();
    if (name.starts_with("rank") && name.ends_with(".jsonl")) read_report(item.path(), records);
  }
  std::ranges::stable_sort(records, {}, &StepRecord::rank);
  return records;
}

}  // namespace preshape
