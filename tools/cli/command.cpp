#include "tools/cli/command.h"

#include <unistd.h>

#include <charconv>
#include <cstdio>

#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/text.h"

namespace preshape::cli {

int64_t whole_number(const std::string& option, const std::string& text, int64_t most) {
  const std::string digits(trim(text));
  int64_t value = 0;
  const auto [end, code] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (code != std::errc() || *end != '\0' || value < 1 || value > most) {
    throw Error(cat(option, " needs a whole number from 1 ",
                    most < INT32_MAX ? cat("to ", most) : "up", ", but got \"", printable(digits),
                    '"'));
  }
  return value;
}

std::optional<std::filesystem::path> output_path(const Arguments& arguments,
                                                 const std::string& option) {
  if (!arguments.has(option)) return std::nullopt;
  std::filesystem::path path = std::filesystem::absolute(expand_home(*arguments.get(option)));
  const std::filesystem::path written = std::filesystem::is_other(path) ? path : path.parent_path();
  if (std::filesystem::is_directory(path) || ::access(written.c_str(), W_OK) != 0) {
    throw Error(cat(option, " cannot write ", printable(path.string())));
  }
  return path;
}

void tell(const std::string& text) { std::fputs(text.c_str(), stderr); }

}  // namespace preshape::cli
