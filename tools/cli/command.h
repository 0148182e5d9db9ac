#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace preshape::cli {

/// A command line after parsing.
struct Arguments {
  std::vector<std::string> positional;
  /// By long name, such as "--split". A flag that was given has one empty value.
  std::map<std::string, std::vector<std::string>> options;

  bool has(const std::string& name) const { return options.contains(name); }
  std::vector<std::string> all(const std::string& name) const {
    return has(name) ? options.at(name) : std::vector<std::string>();
  }
  std::optional<std::string> get(const std::string& name) const {
    return has(name) ? std::optional(options.at(name).back()) : std::nullopt;
  }
};

struct Option {
  /// "--json", or "-o,--output".
  std::string names;
  /// What the value is called in the help; empty for a flag.
  std::string value;
  std::string help;
  bool repeats = false;
};

/// A subcommand as plain data, so that only main.cpp compiles the argument parser.
struct Command {
  std::string name;
  std::string help;
  /// The required positional arguments: their name in the help, and their description.
  std::string positional;
  std::string positional_help;
  std::vector<Option> options;
  /// Whole command lines, for the end of the help.
  std::vector<std::string> examples;
  /// Returns the exit status. An exception is printed as "preshape: <message>", with status 1.
  std::function<int(const Arguments&)> run;
};

/// Adds a subcommand from a file's static initialiser: `const bool kAdded = add_command({...});`.
bool add_command(Command command);

/// Throws Error, naming the option, unless `text` is a number from 1 to `most`.
int64_t whole_number(const std::string& option, const std::string& text, int64_t most);
/// Checked before the work, which may take hours.
std::optional<std::filesystem::path> output_path(const Arguments& arguments,
                                                 const std::string& option);
/// Progress, on the standard error stream.
void tell(const std::string& text);

}  // namespace preshape::cli
