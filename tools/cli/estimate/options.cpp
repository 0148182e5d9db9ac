#include "tools/cli/estimate/options.h"

#include <charconv>
#include <map>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::cli {
namespace {

using Units = std::map<std::string, double, std::less<>>;

constexpr double kLargestAmount = 1e18;
const Units kSizes = {{"B", 1},        {"kB", 1e3},     {"MB", 1e6},
                      {"GB", 1e9},     {"TB", 1e12},    {"KiB", 0x1p10},
                      {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};

Units rate_units() {
  Units rates = {{"Mb/s", 1e6 / 8}, {"Gb/s", 1e9 / 8}, {"Tb/s", 1e12 / 8}};
  for (const auto& [name, bytes] : kSizes) rates.emplace(name + "/s", bytes);
  return rates;
}

std::optional<double> read_amount(const Arguments& arguments, const std::string& option,
                                  const Units& units, const char* example) {
  if (!arguments.has(option)) return std::nullopt;
  const std::string text(trim(*arguments.get(option)));
  double number = 0;
  const auto [end, code] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = units.find(trim(end));
  const double amount = code == std::errc() && unit != units.end() ? number * unit->second : 0;
  if (amount >= 1 && amount <= kLargestAmount) return amount;
  throw Error(cat(option, " needs a positive number with a unit, such as ", example, ", but got \"",
                  printable(text), '"'));
}

}  // namespace

std::optional<EstimateOptions> read_estimate_options(const Arguments& arguments) {
  if (arguments.has("--no-estimate")) {
    for (const char* option : {"--memory", "--bandwidth", "--svg", "--trace"}) {
      if (arguments.has(option)) throw Error(cat(option, " cannot be given with --no-estimate"));
    }
    return std::nullopt;
  }
  return EstimateOptions{read_amount(arguments, "--memory", kSizes, "80GiB or 500MB"),
                         read_amount(arguments, "--bandwidth", rate_units(), "25GB/s or 400Gb/s"),
                         output_path(arguments, "--svg"), output_path(arguments, "--trace")};
}

}  // namespace preshape::cli
