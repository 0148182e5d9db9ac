#include "pp/protocol/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "shape_infer/cache/cache.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

std::string value_of(const std::string& name, const Overrides& overrides) {
  if (overrides.contains(name)) return overrides.at(name);
  const char* value = std::getenv(name.c_str());
  return value == nullptr ? "" : value;
}

std::string word_of(const std::string& name, const Overrides& overrides) {
  std::string word(trim(value_of(name, overrides)));
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  return word;
}

bool parse_switch(const std::string& name, const std::string& word, std::string_view choices) {
  if (word == "1" || word == "true" || word == "on" || word == "yes") return true;
  if (word.empty() || word == "0" || word == "false" || word == "off" || word == "no") return false;
  throw Error(cat(name, "=", printable(word), " is not understood; use ", choices));
}

std::vector<int64_t> parse_dimensions(const std::string& name, const std::string& word) {
  std::vector<int64_t> found;
  for (size_t at = word.find_first_not_of(", []()"); at != std::string::npos;) {
    const size_t end = std::min(word.find_first_of(", []()", at), word.size());
    uint8_t dimension = 0;
    const auto [rest, code] = std::from_chars(word.data() + at, word.data() + end, dimension);
    if (code != std::errc() || rest != word.data() + end) {
      throw Error(cat(name, "=", printable(word),
                      " is not understood; list dimensions, counted from 0, as in 1 or 0,1"));
    }
    found.push_back(dimension);
    at = word.find_first_not_of(", []()", end);
  }
  return found;
}

void warn_about_unknown_variables() {
  const std::vector<std::string> known = {
      "PRESHAPE_CACHE_DIR", "PRESHAPE_CACHE_MB",     "PRESHAPE_FIXED_SHAPES", "PRESHAPE_LOG",
      "PRESHAPE_PLAN",      "PRESHAPE_PRIME",        "PRESHAPE_REPORT",       "PRESHAPE_SAVE_PLAN",
      "PRESHAPE_STRICT",    "PRESHAPE_VARYING_DIMS", "PRESHAPE_BUNDLE",       "PRESHAPE_REHEARSAL"};
  for (char** item = environ; *item != nullptr; ++item) {
    const std::string_view text(*item);
    const std::string name(text.substr(0, text.find('=')));
    if (name.starts_with("PRESHAPE_") && std::ranges::count(known, name) == 0) {
      log::warn(cat(name, " is not a preshape variable; did you mean ", nearest(name, known), "?"));
    }
  }
}

}  // namespace

Activation read_activation(const Overrides& overrides) {
  const std::string name = "PRESHAPE";
  const std::string word = word_of(name, overrides);
  if (word == "shadow") return Activation::kShadow;
  if (word == "measure") return Activation::kMeasure;
  if (!parse_switch(name, word, "1, 0, shadow or measure")) return Activation::kOff;
  const Activation outer = overrides.contains(name) ? read_activation() : Activation::kOn;
  return outer == Activation::kOff ? Activation::kOn : outer;
}

Settings read_settings(const Overrides& overrides) {
  const auto path = [&](const std::string& name) { return expand_home(value_of(name, overrides)); };
  const auto flag = [&](const std::string& name) {
    return parse_switch(name, word_of(name, overrides), "1 or 0");
  };
  if (const std::string level = word_of("PRESHAPE_LOG", overrides); !level.empty()) {
    try {
      log::set_level(level);
    } catch (const Error& error) {
      throw Error(cat("PRESHAPE_LOG: ", error.what()));
    }
  }
  static std::once_flag checked;
  std::call_once(checked, warn_about_unknown_variables);

  Settings settings;
  settings.activation = read_activation(overrides);
  settings.cache_dir = path("PRESHAPE_CACHE_DIR");
  if (settings.cache_dir.empty()) settings.cache_dir = default_cache_folder();
  settings.plan = path("PRESHAPE_PLAN");
  settings.save_plan = path("PRESHAPE_SAVE_PLAN");
  settings.report = path("PRESHAPE_REPORT");
  settings.bundle = path("PRESHAPE_BUNDLE");
  settings.fixed_shapes = flag("PRESHAPE_FIXED_SHAPES");
  settings.strict = flag("PRESHAPE_STRICT");
  settings.varying_dims =
      parse_dimensions("PRESHAPE_VARYING_DIMS", word_of("PRESHAPE_VARYING_DIMS", overrides));
  if (const std::string word = word_of("PRESHAPE_PRIME", overrides);
      !word.empty() && word != "auto") {
    settings.prime =
        parse_switch("PRESHAPE_PRIME", word, "auto, 1 or 0") ? Priming::kAlways : Priming::kNever;
  }
  return settings;
}

}  // namespace preshape
