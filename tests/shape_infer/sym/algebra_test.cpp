// Random expression trees, against 128-bit integer arithmetic.
#include <random>

#include "shape_infer/support/text.h"
#include "shape_infer/sym/facts.h"
#include "tests/errors.h"

namespace preshape {
namespace {

using Wide = __int128;

/// An expression, and its value at the generator's point; none if any step divides by zero.
struct Sample {
  Expr expr;
  std::optional<Wide> value;
  std::string text;
};

Wide floor_of(Wide a, Wide b) {
  Wide quotient = a / b;
  while (b > 0 ? quotient * b > a : quotient * b < a) --quotient;
  return quotient;
}

class Generator {
 public:
  Generator(unsigned seed, bool huge) : random_(seed), huge_(huge) {
    for (const char* name : {"a", "b", "c"}) point[name] = number();
  }

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  Sample sample(int depth) {
    if (depth == 0 || between(0, 5) == 0) {
      const std::string name(1, static_cast<char>('a' + between(0, 4)));
      if (point.contains(name)) return {Expr::symbol(name), point[name], name};
      const int64_t value = number();
      return {value, value, cat('(', value, ')')};
    }
    const Sample x = sample(depth - 1);
    const Sample y = sample(between(0, 1) == 0 ? 0 : depth - 1);
    const Wide a = x.value.value_or(0);
    const Wide b = y.value.value_or(0);
    const auto result = [&](const Expr& expr, Wide value, const char* start, const char* sign) {
      // Beyond this a further product would overflow the reference too.
      const bool known = x.value && y.value && value <= -Wide{INT64_MIN} && value >= INT64_MIN;
      if (x.value && y.value && (value > INT64_MAX || value < INT64_MIN)) overflowed = true;
      return Sample{expr, known ? std::optional(value) : std::nullopt,
                    cat(start, x.text, sign, y.text, ')')};
    };
    switch (between(0, b == 0 ? 4 : 7)) {
      case 0:
        return result(x.expr + y.expr, a + b, "(", " + ");
      case 1:
        return result(x.expr - y.expr, a - b, "(", " - ");
      case 2:
        return result(x.expr * y.expr, a * b, "(", " * ");
      case 3:
        return result(min(x.expr, y.expr), a < b ? a : b, "min(", ", ");
      case 4:
        return result(max(x.expr, y.expr), a < b ? b : a, "max(", ", ");
      case 5:
        return result(mod(x.expr, y.expr), a - floor_of(a, b) * b, "(", " % ");
      default:
        return result(floor_div(x.expr, y.expr), floor_of(a, b), "(", " // ");
    }
  }

  /// A comparison, and whether it holds at the point.
  std::pair<Condition, bool> comparison(int depth) {
    const Sample x = sample(depth);
    const Sample y = sample(depth - 1);
    const Wide a = *x.value;
    const Wide b = *y.value;
    const int64_t kind = between(0, 3);
    const std::array holds{a == b, a != b, a < b, a <= b};
    return {std::array{eq, ne, lt, le}[kind](x.expr, y.expr), holds[kind]};
  }

  /// Ranges and assumptions that all hold at the point.
  Facts facts() {
    Facts facts;
    for (const auto& [name, value] : point) {
      Range range;
      if (between(0, 3) > 0) range.min = value - between(0, 3);
      if (between(0, 2) == 0) range.max = value + between(0, 3);
      facts.declare(name, range, between(0, 3) > 0 ? std::optional(value) : std::nullopt);
      if (value % 2 == 0 && between(0, 1) == 0) facts.assume(eq(mod(Expr::symbol(name), 2), 0));
    }
    for (int64_t count = between(0, 3); count > 0; --count) {
      const Sample x = sample(2);
      const auto [condition, holds] = comparison(1);
      facts.assume(between(0, 3) == 0 ? eq(x.expr, static_cast<int64_t>(*x.value))
                   : holds            ? condition
                                      : negate(condition));
    }
    return facts;
  }

  Bindings point;
  bool overflowed = false;

 private:
  int64_t number() {
    if (!huge_ || between(0, 1) == 0) return between(-6, 12);
    const std::array<int64_t, 4> edges{INT64_MAX - 2, INT64_MIN, 4294967296, -3037000500};
    return edges[between(0, 3)] + between(0, 2);
  }

  std::mt19937_64 random_;
  bool huge_;
};

TEST(Algebra, AgreesWithIntegers) {
  for (unsigned seed = 0; seed < 20000; ++seed) {
    Generator generator(seed, false);
    const Sample x = generator.sample(4);
    if (generator.overflowed) continue;
    const auto expected = static_cast<int64_t>(*x.value);
    ASSERT_EQ(x.expr.evaluate(generator.point), expected) << x.text;
    ASSERT_TRUE(Expr::parse(x.text).same(x.expr)) << x.text;
    ASSERT_EQ(Expr::parse(x.expr.str()).evaluate(generator.point), expected) << x.expr.str();
    const Substitution shift{{"a", Expr::symbol("b") + Expr::symbol("d")}};
    Bindings point = generator.point;
    point["d"] = point["a"] - point["b"];
    ASSERT_EQ(x.expr.substitute(shift).evaluate(point), expected) << x.text;
  }
}

TEST(Algebra, IsExactOrReportsOverflow) {
  int exact = 0;
  int reported = 0;
  for (unsigned seed = 0; seed < 20000; ++seed) {
    Generator generator(seed, true);
    try {
      const Sample x = generator.sample(2);
      const int64_t value = x.expr.evaluate(generator.point);
      if (!x.value) continue;
      ASSERT_TRUE(value == *x.value) << x.text;
      ++exact;
    } catch (const Error& error) {
      ASSERT_THAT(error.what(), testing::HasSubstr("overflows")) << seed;
      reported += generator.overflowed ? 1 : 0;
    }
  }
  EXPECT_GT(exact, 10000);
  EXPECT_GT(reported, 500);
}

TEST(Algebra, ReportsEveryResultThatDoesNotFit) {
  for (unsigned seed = 0; seed < 5000; ++seed) {
    Generator generator(seed, true);
    const std::string outcome =
        error_of([&] { generator.sample(1).expr.evaluate(generator.point); });
    if (generator.overflowed) {
      ASSERT_THAT(outcome, testing::HasSubstr("overflows")) << seed;
    }
  }
}

TEST(Facts, NeverContradictAPointThatSatisfiesThem) {
  int decided = 0;
  for (unsigned seed = 0; seed < 20000; ++seed) {
    Generator generator(seed, false);
    const Facts facts = generator.facts();
    const auto [condition, holds] = generator.comparison(2);
    const Truth truth = facts.decide(condition);
    ASSERT_NE(truth, holds ? Truth::kFalse : Truth::kTrue) << seed << ": " << condition.str();
    decided += truth == Truth::kUnknown ? 0 : 1;

    const Sample x = generator.sample(3);
    const auto value = static_cast<int64_t>(*x.value);
    const Range range = facts.range(x.expr);
    ASSERT_EQ(facts.simplify(x.expr).evaluate(generator.point), value) << seed << ": " << x.text;
    ASSERT_LE(range.min.value_or(value), value) << seed << ": " << x.text;
    ASSERT_GE(range.max.value_or(value), value) << seed << ": " << x.text;
    ASSERT_EQ(facts.hint(x.expr).value_or(value), value) << seed << ": " << x.text;
  }
  // Always answering "unknown" would pass all of the above.
  EXPECT_GT(decided, 20000 / 3);
}

}  // namespace
}  // namespace preshape
