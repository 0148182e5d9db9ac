// One grammar for Python's infix syntax and for SymPy's `str` and `srepr`:
//
//   or      = and {("or" | "|") and}
//   and     = not {("and" | "&") not}
//   not     = ("not" | "~") not | sum {("==" | "!=" | "<=" | ">=" | "<" | ">") sum}
//   sum     = product {("+" | "-") product}
//   product = unary {("*" | "//" | "/" | "%") unary}
//   unary   = ("-" | "+") unary | primary ["**" unary]
//   primary = number | string | name | name "(" [[name "="] or {"," [name "="] or}] ")" | "(" or
//   ")"
#include <algorithm>
#include <charconv>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"
#include "shape_infer/sym/formula.h"

namespace preshape {
namespace {

constexpr size_t kMaxLength = 65536;
constexpr int kMaxNesting = 200;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(trim(text)) {
    if (text.size() > kMaxLength) throw Error(cat("it is longer than ", kMaxLength, " bytes"));
  }

  Formula whole() {
    Formula result = disjunction();
    if (!rest_.empty()) unexpected();
    return result;
  }

 private:
  using Rule = Formula (Parser::*)();

  [[noreturn]] void unexpected() const {
    if (rest_.empty()) throw Error("it ends too early");
    throw Error(cat("\"", printable(rest_.substr(0, 12)), "\" is unexpected"));
  }

  std::string_view take(size_t count) {
    const std::string_view token = rest_.substr(0, count);
    rest_ = trim(rest_.substr(count));
    return token;
  }

  /// The name or number that comes next, dots included.
  std::string_view word() const {
    const auto* end = std::ranges::find_if_not(
        rest_, [](char c) { return is_letter(c) || is_digit(c) || c == '.'; });
    return {rest_.begin(), end};
  }

  bool accept(std::string_view token) {
    if (is_letter(token[0]) ? word() != token : !rest_.starts_with(token)) return false;
    take(token.size());
    return true;
  }

  Formula nested(Rule rule) {
    if (++nesting_ > kMaxNesting) throw Error(cat("it nests deeper than ", kMaxNesting));
    Formula result = (this->*rule)();
    --nesting_;
    return result;
  }

  Formula chain(Rule rule, std::string_view word, std::string_view sign, std::string_view name) {
    std::vector<Formula> parts;
    do {
      parts.push_back((this->*rule)());
    } while (accept(word) || accept(sign));
    return parts.size() == 1 ? std::move(parts[0]) : call_function(name, parts);
  }

  Formula disjunction() { return chain(&Parser::conjunction, "or", "|", "Or"); }
  Formula conjunction() { return chain(&Parser::comparison, "and", "&", "And"); }

  Formula comparison() {
    if (accept("not") || accept("~")) return call_function("Not", {nested(&Parser::comparison)});
    Formula left = sum();
    std::vector<Formula> links;
    while (const char* name = accept("==")   ? "Eq"
                              : accept("!=") ? "Ne"
                              : accept("<=") ? "Le"
                              : accept(">=") ? "Ge"
                              : accept("<")  ? "Lt"
                              : accept(">")  ? "Gt"
                                             : nullptr) {
      Formula right = sum();
      links.push_back(call_function(name, {left, right}));
      left = std::move(right);
    }
    return links.empty() ? std::move(left) : call_function("And", links);
  }

  static Formula negative(const Formula& value) { return call_function("Mul", {Ratio{-1}, value}); }

  Formula sum() {
    Formula total = product();
    while (rest_.starts_with('+') || rest_.starts_with('-')) {
      const bool minus = take(1) == "-";
      total = call_function("Add", {total, minus ? negative(product()) : product()});
    }
    return total;
  }

  Formula product() {
    Formula total = unary();
    while (const char* name = accept("*")    ? "Mul"
                              : accept("//") ? "FloorDiv"
                              : accept("/")  ? "IntTrueDiv"
                              : accept("%")  ? "Mod"
                                             : nullptr) {
      total = call_function(name, {total, unary()});
    }
    return total;
  }

  Formula unary() {
    if (accept("+")) return nested(&Parser::unary);
    if (accept("-")) {
      if (word() != "9223372036854775808") return negative(nested(&Parser::unary));
      take(word().size());
      return Ratio{INT64_MIN};
    }
    Formula base = primary();
    return accept("**") ? call_function("Pow", {base, nested(&Parser::unary)}) : std::move(base);
  }

  Formula primary() {
    if (accept("(")) {
      Formula inner = nested(&Parser::disjunction);
      if (!accept(")")) unexpected();
      return inner;
    }
    if (rest_.starts_with('\'')) {
      const size_t end = rest_.find('\'', 1);
      if (end == std::string_view::npos) unexpected();
      return take(end + 1).substr(1, end - 1);
    }
    if (word().empty()) unexpected();
    const std::string_view name = take(word().size());
    if (is_digit(name[0])) return number(name);
    if (accept("(")) return call_function(name, arguments());
    if (name == "True" || name == "true") return all_of({});
    if (name == "False" || name == "false") return any_of({});
    return call_function("Symbol", {name});
  }

  static Formula number(std::string_view digits) {
    if (digits.find('.') != std::string_view::npos) return call_function("Float", {digits});
    int64_t value = 0;
    const auto parsed = std::from_chars(digits.begin(), digits.end(), value);
    if (parsed.ec != std::errc() || parsed.ptr != digits.end()) {
      throw Error(cat(digits.substr(0, 40), " is not a 64-bit integer"));
    }
    return Ratio{value};
  }

  /// Keyword arguments hold only SymPy's assumptions, and are dropped.
  std::vector<Formula> arguments() {
    std::vector<Formula> values;
    if (accept(")")) return values;
    do {
      const std::string_view after = trim(rest_.substr(word().size()));
      const bool keyword = !word().empty() && after.starts_with('=') && !after.starts_with("==");
      if (keyword) rest_ = trim(after.substr(1));
      Formula value = nested(&Parser::disjunction);
      if (!keyword) values.push_back(std::move(value));
    } while (accept(","));
    if (!accept(")")) unexpected();
    return values;
  }

  std::string_view rest_;
  int nesting_ = 0;
};

template <typename Result>
Result parse_as(std::string_view text, Result (*convert)(const Formula&)) {
  try {
    return convert(Parser(text).whole());
  } catch (const Error& error) {
    throw Error(cat("cannot read \"", printable(text.substr(0, 120)),
                    text.size() > 120 ? "...\": " : "\": ", error.what()));
  }
}

}  // namespace

bool is_symbol_name(std::string_view name) {
  // "oo" and its kin are SymPy's infinities, which must not pass for symbols.
  for (const char* word :
       {"and", "or", "not", "True", "true", "False", "false", "oo", "zoo", "int_oo", "nan"}) {
    if (name == word) return false;
  }
  return !name.empty() && is_letter(name[0]) &&
         std::ranges::all_of(name, [](char c) { return is_letter(c) || is_digit(c); });
}

Expr Expr::parse(std::string_view text) { return parse_as(text, as_integer); }

Condition Condition::parse(std::string_view text) { return parse_as(text, as_condition); }

}  // namespace preshape
