#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "shape_infer/sym/condition.h"

/// The values that the parser computes with, and the operators and functions that it knows.
namespace preshape {

/// SymPy writes some integers by way of fractions, as in CeilToInt(IntTrueDiv(s0, 4)).
struct Ratio {
  Expr top;
  Expr bottom = 1;
};

/// A number, a truth value, or a quoted string.
using Formula = std::variant<Ratio, Condition, std::string_view>;

/// These throw Error if the formula is of another kind.
Expr as_integer(const Formula& formula);
Condition as_condition(const Formula& formula);

/// Calls a function by SymPy's, PyTorch's or Python's name. Throws Error if there is none.
Formula call_function(std::string_view name, const std::vector<Formula>& arguments);

}  // namespace preshape
