#include "shape_infer/sym/formula.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using Arguments = std::vector<Formula>;
constexpr int64_t kMaxPower = 64;

const Ratio& as_ratio(const Formula& formula) {
  if (const auto* ratio = std::get_if<Ratio>(&formula)) return *ratio;
  throw Error("expected a number");
}

std::string_view as_text(const Formula& formula) {
  if (const auto* text = std::get_if<std::string_view>(&formula)) return *text;
  throw Error("expected a quoted string");
}

Ratio divide(const Ratio& a, const Ratio& b) {
  if (b.top.constant() == 0) throw Error("a size is divided by zero");
  return {a.top * b.bottom, a.bottom * b.top};
}

Ratio power(const Ratio& base, const Expr& exponent) {
  const int64_t count = exponent.constant().value_or(INT64_MAX);
  if (count > kMaxPower || count < -kMaxPower) {
    throw Error(cat("an exponent must be a constant of at most ", kMaxPower));
  }
  Ratio result{1};
  for (int64_t i = 0; i < std::abs(count); ++i) {
    result = {result.top * base.top, result.bottom * base.bottom};
  }
  return count < 0 ? divide({1}, result) : result;
}

/// Only floats that multiply a size without rounding, such as 0.5 and 2.0, have a fraction here.
Ratio exact_float(std::string_view text) {
  constexpr int64_t kScale = 1024;
  double value = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), value);
  value *= kScale;
  if (parsed.ec != std::errc() || parsed.ptr != text.end() || !(std::abs(value) < 0x1p40) ||
      value != std::floor(value)) {
    throw Error(cat("the float ", printable(text), " may round"));
  }
  Expr top = static_cast<int64_t>(value);
  Expr bottom = kScale;
  while (bottom.offset() > 1 && top.offset() % 2 == 0) {
    top = top.offset() / 2;
    bottom = bottom.offset() / 2;
  }
  return {top, bottom};
}

Condition compare(Condition::Kind kind, const Formula& left, const Formula& right) {
  const Ratio& a = as_ratio(left);
  const Ratio& b = as_ratio(right);
  if (!(a.bottom.constant() > 0 && b.bottom.constant() > 0)) {
    throw Error("a comparison of fractions needs constant positive denominators");
  }
  return {kind, a.top * b.bottom, b.top * a.bottom};
}

Expr ceil_div(const Expr& a, const Expr& b) {
  return b.constant() > 0 ? floor_div(a + b - 1, b) : -floor_div(-a, b);
}

/// Whether `name` is one of the space-separated `names`.
bool among(std::string_view name, std::string_view names) {
  for (size_t at = names.find(name); at != std::string_view::npos; at = names.find(name, at + 1)) {
    const size_t end = at + name.size();
    if ((at == 0 || names[at - 1] == ' ') && (end == names.size() || names[end] == ' '))
      return true;
  }
  return false;
}

std::optional<Formula> call_unary(std::string_view name, const Formula& x) {
  if (name == "Symbol") {
    if (!is_symbol_name(as_text(x))) throw Error("a symbol's name must be an identifier");
    return Ratio{Expr::symbol(as_text(x))};
  }
  if (among(name, "Integer Identity ToFloat float torch.sym_float")) return as_ratio(x);
  if (name == "Float") return exact_float(as_text(x));
  if (among(name, "Not torch.sym_not")) return negate(as_condition(x));
  if (among(name, "Abs abs")) return Ratio{max(as_integer(x), -as_integer(x))};
  const bool down = among(name, "floor FloorToInt math.floor");
  const bool up = among(name, "ceiling CeilToInt math.ceil");
  if (!down && !up && !among(name, "TruncToInt math.trunc int")) return std::nullopt;
  const auto& [top, bottom] = as_ratio(x);
  if (down || bottom.constant() == 1) return Ratio{floor_div(top, bottom)};
  if (up) return Ratio{ceil_div(top, bottom)};
  return Ratio{max(floor_div(top, bottom), 0) + min(ceil_div(top, bottom), 0)};
}

std::optional<Formula> call_binary(std::string_view name, const Formula& x, const Formula& y) {
  using Kind = Condition::Kind;
  if (among(name, "FloorDiv CleanDiv")) return Ratio{floor_div(as_integer(x), as_integer(y))};
  if (name == "CeilDiv") return Ratio{ceil_div(as_integer(x), as_integer(y))};
  if (among(name, "Mod PythonMod")) return Ratio{mod(as_integer(x), as_integer(y))};
  if (among(name, "Rational IntTrueDiv FloatTrueDiv")) return divide(as_ratio(x), as_ratio(y));
  if (among(name, "Pow PowByNatural")) return power(as_ratio(x), as_integer(y));
  if (among(name, "Eq Equality")) return compare(Kind::kEqual, x, y);
  if (among(name, "Ne Unequality")) return compare(Kind::kNotEqual, x, y);
  if (among(name, "Lt StrictLessThan")) return compare(Kind::kLess, x, y);
  if (among(name, "Le LessThan")) return compare(Kind::kLessEqual, x, y);
  if (among(name, "Gt StrictGreaterThan")) return compare(Kind::kLess, y, x);
  if (among(name, "Ge GreaterThan")) return compare(Kind::kLessEqual, y, x);
  return std::nullopt;
}

std::optional<Formula> call_variadic(std::string_view name, const Arguments& arguments) {
  if (name == "And" || name == "Or") {
    std::vector<Condition> parts;
    for (const Formula& argument : arguments) parts.push_back(as_condition(argument));
    return name == "And" ? all_of(std::move(parts)) : any_of(std::move(parts));
  }
  const bool lowest = among(name, "Min min torch.sym_min");
  if (!lowest && !among(name, "Add Mul Max max torch.sym_max")) return std::nullopt;
  Ratio a = as_ratio(arguments[0]);
  for (size_t i = 1; i < arguments.size(); ++i) {
    const Ratio& b = as_ratio(arguments[i]);
    if (name == "Add") {
      a = {a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom};
    } else if (name == "Mul") {
      a = {a.top * b.top, a.bottom * b.bottom};
    } else {
      a = {lowest ? min(as_integer(a), as_integer(b)) : max(as_integer(a), as_integer(b))};
    }
  }
  return a;
}

}  // namespace

Expr as_integer(const Formula& formula) {
  const auto& [top, bottom] = as_ratio(formula);
  if (bottom.constant() == 1) return top;
  if (mod(top, bottom).constant() != 0)
    throw Error("a fraction is not a size; // divides integers");
  return floor_div(top, bottom);
}

Condition as_condition(const Formula& formula) {
  if (const auto* condition = std::get_if<Condition>(&formula)) return *condition;
  throw Error("expected a comparison");
}

Formula call_function(std::string_view name, const Arguments& arguments) {
  std::optional<Formula> result;
  if (arguments.size() == 1) result = call_unary(name, arguments[0]);
  if (!result && !arguments.empty()) result = call_variadic(name, arguments);
  if (!result && arguments.size() == 2) result = call_binary(name, arguments[0], arguments[1]);
  if (name == "ModularIndexing" && arguments.size() == 3) {
    result = Ratio{mod(floor_div(as_integer(arguments[0]), as_integer(arguments[1])),
                       as_integer(arguments[2]))};
  }
  if (result) return std::move(*result);
  throw Error(cat("there is no function ", name, " of ", arguments.size(), " arguments"));
}

}  // namespace preshape
