#include "pp/replay/python_operators.h"

#include <cmath>
#include <map>

#include "shape_infer/support/error.h"
#include "shape_infer/sym/expr.h"

namespace preshape::pp {
namespace {

using c10::Scalar;
using Scalars = std::vector<Scalar>;

bool are_integers(const Scalars& x) { return x.at(0).isIntegral(true) && x.at(1).isIntegral(true); }

/// Integers go through Expr, which rounds as Python does and checks for overflow.
template <typename OnIntegers, typename OnFloats>
PythonOperator arithmetic(OnIntegers on_integers, OnFloats on_floats) {
  return [=](const Scalars& x) -> Scalar {
    if (are_integers(x)) return *on_integers(Expr(x[0].toLong()), Expr(x[1].toLong())).constant();
    return on_floats(x.at(0).toDouble(), x.at(1).toDouble());
  };
}

template <typename Compare>
Scalar compare(const Scalars& x) {
  if (are_integers(x)) return Compare()(x[0].toLong(), x[1].toLong());
  return Compare()(x.at(0).toDouble(), x.at(1).toDouble());
}

template <typename Combine>
Scalar bitwise(const Scalars& x) {
  const int64_t bits = Combine()(x.at(0).toLong(), x.at(1).toLong());
  return x[0].isBoolean() && x[1].isBoolean() ? Scalar(bits != 0) : Scalar(bits);
}

Expr integer_power(const Expr& base, int64_t exponent) {
  if (exponent < 0) throw Error("a negative shift count");
  if (exponent == 0) return 1;
  const Expr half = integer_power(base, exponent / 2);
  return exponent % 2 == 0 ? half * half : half * half * base;
}

Scalar power(const Scalars& x) {
  if (!are_integers(x) || x[1].toLong() < 0) {
    return std::pow(x.at(0).toDouble(), x.at(1).toDouble());
  }
  return *integer_power(x[0].toLong(), x[1].toLong()).constant();
}

Scalar shift(const Scalars& x, bool left) {
  const Expr value = x.at(0).toLong();
  const Expr factor = integer_power(2, x.at(1).toLong());
  return *(left ? value * factor : floor_div(value, factor)).constant();
}

}  // namespace

PythonOperator find_python_operator(std::string_view target) {
  static const std::map<std::string_view, PythonOperator> operators = {
      {"add", arithmetic(std::plus(), std::plus())},
      {"sub", arithmetic(std::minus(), std::minus())},
      {"mul", arithmetic(std::multiplies(), std::multiplies())},
      {"floordiv", arithmetic(floor_div, [](double a, double b) { return std::floor(a / b); })},
      {"mod", arithmetic(mod, [](double a, double b) { return a - (b * std::floor(a / b)); })},
      {"sym_min", arithmetic(min, [](double a, double b) { return std::min(a, b); })},
      {"sym_max", arithmetic(max, [](double a, double b) { return std::max(a, b); })},
      {"truediv", [](const Scalars& x) { return x.at(0).toDouble() / x.at(1).toDouble(); }},
      {"pow", power},
      {"lshift", [](const Scalars& x) { return shift(x, true); }},
      {"rshift", [](const Scalars& x) { return shift(x, false); }},
      {"eq", compare<std::equal_to<>>},
      {"ne", compare<std::not_equal_to<>>},
      {"lt", compare<std::less<>>},
      {"le", compare<std::less_equal<>>},
      {"gt", compare<std::greater<>>},
      {"ge", compare<std::greater_equal<>>},
      {"and_", bitwise<std::bit_and<>>},
      {"or_", bitwise<std::bit_or<>>},
      {"neg", [](const Scalars& x) { return -x.at(0); }},
      {"pos", [](const Scalars& x) { return x.at(0); }},
      {"trunc", [](const Scalars& x) { return x.at(0).toLong(); }},
      {"sym_int", [](const Scalars& x) { return x.at(0).toLong(); }},
      {"sym_float", [](const Scalars& x) { return x.at(0).toDouble(); }},
      {"sym_not", [](const Scalars& x) { return !x.at(0).toBool(); }},
      {"sym_ite", [](const Scalars& x) { return x.at(x.at(0).toBool() ? 1 : 2); }},
      {"sym_sqrt", [](const Scalars& x) { return std::sqrt(x.at(0).toDouble()); }},
      {"_sym_sqrt", [](const Scalars& x) { return std::sqrt(x.at(0).toDouble()); }},
  };
  const size_t dot = target.find('.');
  const std::string_view module = target.substr(0, dot);
  if (module != "_operator" && module != "torch" && module != "math") return nullptr;
  const auto found = operators.find(target.substr(dot + 1));
  return found == operators.end() ? nullptr : found->second;
}

}  // namespace preshape::pp
