#include <CLI/CLI.hpp>
#include <iostream>

#include "shape_infer/support/text.h"
#include "shape_infer/support/version.h"
#include "tools/cli/command.h"
#include "tools/cli/process.h"

namespace preshape::cli {
namespace {

std::map<std::string, Command>& commands() {
  static std::map<std::string, Command> all;
  return all;
}

void declare(CLI::App& app, const Command& command, Arguments& arguments) {
  CLI::App& parser = *app.add_subcommand(command.name, command.help);
  parser.footer(cat("Examples:\n  ", join(command.examples, "\n  ")));
  parser.add_option(command.positional, arguments.positional, command.positional_help);
  for (const Option& option : command.options) {
    const std::string name = option.names.substr(option.names.find("--"));
    if (option.value.empty()) {
      parser.add_flag_callback(
          option.names, [&arguments, name] { arguments.options[name] = {""}; }, option.help);
      continue;
    }
    const auto keep = [&arguments, name](const CLI::results_t& values) {
      arguments.options[name] = values;
      return true;
    };
    parser.add_option(option.names, keep, option.help)
        ->type_name(option.value)
        ->multi_option_policy(option.repeats ? CLI::MultiOptionPolicy::TakeAll
                                             : CLI::MultiOptionPolicy::Throw);
  }
}

int run(int argc, char** argv) {
  CLI::App app("Static shapes for pipeline-parallel training.", "preshape");
  app.set_version_flag("--version", cat("preshape ", version()));
  app.footer("Run `preshape COMMAND --help` for a command's options and examples.");
  app.require_subcommand(0, 1);
  Arguments arguments;
  for (const auto& [name, command] : commands()) declare(app, command, arguments);
  // What follows "--" belongs to another program, and is passed on untouched.
  char** const end = argv + argc;
  char** const rest = std::find(argv, end, std::string_view("--"));
  try {
    app.parse(static_cast<int>(rest - argv), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return 2;
  }
  const Command& command = commands().at(app.get_subcommands().front()->get_name());
  if (rest != end) arguments.positional.insert(arguments.positional.end(), rest + 1, end);
  if (arguments.positional.empty()) {
    throw std::invalid_argument(
        cat(command.name, " needs ", command.positional, ", as in: ", command.examples.front()));
  }
  return command.run(arguments);
}

}  // namespace

bool add_command(Command command) {
  const std::string name = command.name;
  return commands().emplace(name, std::move(command)).second;
}

}  // namespace preshape::cli

int main(int argc, char** argv) {
  try {
    return preshape::cli::run(argc, argv);
  } catch (const preshape::cli::Interrupted& interrupted) {
    std::cerr << "interrupted\n";
    return 128 + interrupted.signal;
  } catch (const std::exception& error) {
    std::cerr << "preshape: " << error.what() << '\n';
    return 1;
  }
}
