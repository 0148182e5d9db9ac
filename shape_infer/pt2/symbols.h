#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shape_infer/graph/graph.h"
#include "shape_infer/pt2/schema.h"

namespace preshape::pt2 {

/// A program's symbols under readable names, and the types that are written with them.
class Symbols {
 public:
  /// Names the symbols in the sizes of the user's next input. `sizes` is absent for a constant.
  void add_input(std::string_view name, std::optional<Element> sizes);

  /// These give Unknown where the algebra cannot express what was recorded.
  Type tensor(Element meta);
  Type integer(Element sym_int);
  Type boolean(Element sym_bool) const;

  /// The ranges and guards of `program`, once all its inputs are added.
  Facts facts(Element program) const;

 private:
  struct Input {
    std::string name;
    Shape shape;
  };

  const Input* input_at(const std::vector<std::string>& path) const;
  void assume_guard(std::string_view code, Facts& facts) const;

  Substitution renamed_;
  Bindings hints_;
  std::vector<Input> inputs_;
  /// A graph repeats a few expressions thousands of times.
  std::unordered_map<std::string_view, Type> parsed_;
};

}  // namespace preshape::pt2
