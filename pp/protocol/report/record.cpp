#include "pp/protocol/report/record.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>

#include "pp/protocol/json.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr int64_t kVersion = 1;
constexpr size_t kMaxReportBytes = size_t{1} << 30U;

void read_report(const std::filesystem::path& path, std::vector<StepRecord>& records) {
  const std::string text = read_file(path, kMaxReportBytes);
  // A rank that was killed may have left a last line with no end, which is no record.
  size_t start = 0;
  for (size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
    try {
      records.push_back(parse_record(std::string_view(text).substr(start, end - start)));
    } catch (const Error& error) {
      throw Error(cat(printable(path.string()), " is not a report: ", error.what()));
    }
  }
}

}  // namespace

std::string_view mode_name(StepMode mode) { return names_of(mode).at(static_cast<size_t>(mode)); }

std::string_view state_name(BoundaryState state) {
  return names_of(state).at(static_cast<size_t>(state));
}

std::string_view outcome_name(CacheOutcome outcome) {
  return names_of(outcome).at(static_cast<size_t>(outcome));
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

double seconds_in(const std::vector<Span>& spans, std::string_view phase) {
  double total = 0;
  for (const Span& span : spans) total += span.phase == phase ? span.seconds : 0;
  return total;
}

PRESHAPE_JSON_FIELDS(Span, phase, start, seconds)
PRESHAPE_JSON_FIELDS(BoundaryRecord, boundary, state, notes, headers, corrections)
PRESHAPE_JSON_FIELDS(ShadowRecord, agrees, saved_seconds, stock_obstacle)
PRESHAPE_JSON_FIELDS(StepRecord, rank, step, training, mode, cache, start, seconds, own_seconds,
                     traces, compiles, warmup_messages, probe_forwards, spans, shadow, boundaries)

std::string record_text(const StepRecord& record) {
  Json json = {{"version", kVersion}};
  json.update(record);
  return one_line(json);
}

StepRecord parse_record(std::string_view text) {
  Json json = parse_json(text);
  if (const int64_t version = json.value("version", kVersion); version > kVersion) {
    throw Error(cat("the record has version ", version, ", and this preshape reads ", kVersion));
  }
  // A trainer that was linked with preshape 0.1 leaves these out.
  json.emplace("compiles", 0);
  json.emplace("boundaries", Json::array());
  if (Json& shadow = json["shadow"]; shadow.is_object()) shadow.emplace("stock_obstacle", "");
  return json.get<StepRecord>();
}

void append_report(const std::filesystem::path& folder, const StepRecord& record) {
  const std::filesystem::path path = folder / cat("rank", record.rank, ".jsonl");
  const std::string line = record_text(record) + '\n';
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
