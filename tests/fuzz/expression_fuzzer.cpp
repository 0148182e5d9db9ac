// Besides crashes, this finds an expression whose printed or simplified form has another value.
#include <cstdlib>

#include "shape_infer/support/error.h"
#include "shape_infer/sym/facts.h"

namespace preshape {
namespace {

template <typename Value>
void check(std::string_view text) try {
  const Value value = Value::parse(text);
  std::set<std::string> names;
  value.collect_symbols(names);
  Bindings values;
  Facts facts;
  for (const std::string& name : names) {
    const auto number = static_cast<int64_t>((text.size() + 5 * values.size()) % 13) - 3;
    values[name] = number;
    facts.declare(name, {number - 2, std::nullopt}, number);
  }
  const auto expected = value.evaluate(values);
  if (Value::parse(value.str()).evaluate(values) != expected) std::abort();
  if constexpr (std::is_same_v<Value, Expr>) {
    if (facts.simplify(value).evaluate(values) != expected) std::abort();
  } else {
    facts.assume(expected ? value : negate(value));
    if (facts.decide(value) == (expected ? Truth::kFalse : Truth::kTrue)) std::abort();
  }
} catch (const Error&) {
  return;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  check<Expr>({data, size});
  check<Condition>({data, size});
  return 0;
}

}  // namespace preshape
