#include "shape_infer/sym/facts.h"
#include "tests/errors.h"

namespace preshape {
namespace {

std::string canonical(std::string_view text) { return Expr::parse(text).str(); }

Facts sizes(std::string_view assumed = "True") {
  Facts facts;
  facts.declare("b", {1, std::nullopt}, 2);
  facts.declare("s", {1, 512}, 8);
  facts.declare("u0", {0, std::nullopt}, std::nullopt);
  facts.assume(Condition::parse(assumed));
  return facts;
}

TEST(Expr, HasOneFormForTheSizesThatModelsCompute) {
  EXPECT_EQ(canonical("(s + 1)*(s - 1) - s*s"), "-1");
  EXPECT_EQ(canonical("(12*b*s)//(4*b)"), "3*s");
  EXPECT_EQ(canonical("(b*s)//(2*b)"), "s//2");
  EXPECT_EQ(canonical("(b*s + b)//(s + 1)"), "b");
  EXPECT_EQ(canonical("((s - 1)//2 + 1 - 1)//2 + 1"), "(s + 3)//4");
  EXPECT_EQ(canonical("(8*s + 11) % 4"), "3");
  EXPECT_EQ(canonical("min(s, 9223372036854775807)"), "s");
  EXPECT_EQ(canonical("-(s//2)*3"), "-3*(s//2)");
}

TEST(Expr, ReadsSymPy) {
  const std::string s = "Symbol('s', positive=True, integer=True)";
  EXPECT_EQ(canonical("Add(Mul(Integer(2), Pow(" + s + ", Integer(2))), Integer(-1))"),
            "2*s*s - 1");
  EXPECT_EQ(canonical("CeilToInt(IntTrueDiv(Identity(" + s + "), Integer(4)))"), "(s + 3)//4");
  EXPECT_EQ(canonical("FloorToInt(IntTrueDiv(s, 4)) - CleanDiv(s, 4) + CeilDiv(s, 2)"),
            "(s + 1)//2");
  EXPECT_EQ(canonical("TruncToInt(Mul(Float('2.0', precision=53), ToFloat(s)))"), "2*s");
  EXPECT_EQ(canonical("floor(s/2) + Max(1, 2, 3) + PythonMod(-7, 4)"), "s//2 + 4");
  EXPECT_EQ(Condition::parse("And(Equality(Mod(s, 2), 0), Not(StrictLessThan(s, 4)), true)").str(),
            "s % 2 == 0 and s >= 4");
  EXPECT_EQ(Condition::parse("Or(Unequality(s, b), GreaterThan(b, 3), false)").str(),
            "s != b or b >= 3");
}

TEST(Expr, RefusesWhatIsNotAnExactInteger) {
  EXPECT_ERROR(Expr::parse("s/2"), "a fraction is not a size");
  EXPECT_ERROR(Expr::parse("floor(0.1*s)"), "may round");
  EXPECT_ERROR(Expr::parse("int_oo"), "identifier");
  EXPECT_ERROR(Expr::parse("sqrt(s)"), "no function sqrt");
  EXPECT_ERROR(Expr::parse("s//0"), "divided by zero");
  EXPECT_ERROR(Expr::parse("s 2"), "unexpected");
  EXPECT_ERROR(Expr::parse("s < 2"), "expected a number");
  EXPECT_ERROR(Expr::parse("9223372036854775808"), "not a 64-bit integer");
  EXPECT_ERROR(Expr::parse("s").evaluate({}), "s has no value");
}

TEST(Expr, HasLimits) {
  EXPECT_ERROR(Expr::parse(std::string(1000, '(')), "nests deeper");
  EXPECT_ERROR(Expr::parse(std::string(100000, 's')), "longer than");
  EXPECT_ERROR(Expr::parse("(a + b + c + d + e + f)**64"), "exceeds the limit");
  EXPECT_ERROR(Expr::parse("s**1000"), "exponent");
  Expr nested = Expr::symbol("s");
  const auto grow = [&nested] {
    for (int i = 0; i < 100; ++i) nested = mod(nested, Expr::symbol("b") + i);
  };
  EXPECT_ERROR(grow(), "exceeds the limit");
}

TEST(Facts, DecideWhatRulesAsk) {
  for (const char* text : {"b*s >= s", "s//2 <= s", "min(s, 7) <= s", "2*s != 2*b + 1", "s < 513",
                           "b % s < s", "4*((s + 3)//4) >= s", "max(b, s) >= b"}) {
    EXPECT_EQ(sizes().decide(Condition::parse(text)), Truth::kTrue) << text;
    EXPECT_EQ(sizes().decide(negate(Condition::parse(text))), Truth::kFalse) << text;
  }
  for (const char* text : {"b == s", "s > 1", "s % 2 == 0", "u0 > 0"}) {
    EXPECT_EQ(sizes().decide(Condition::parse(text)), Truth::kUnknown) << text;
  }
}

TEST(Facts, UseWhatWasAssumed) {
  const auto simplified = [](std::string_view assumed, std::string_view text) {
    return sizes(assumed).simplify(Expr::parse(text)).str();
  };
  EXPECT_EQ(simplified("True", "min(s, 512) + max(b - 1, 0)"), "b + s - 1");
  EXPECT_EQ(simplified("s % 4 == 0", "8*b*(s//4) + (b*s) % 2"), "2*b*s");
  EXPECT_EQ(simplified("u0 == 2*s", "u0"), "2*s");
  EXPECT_EQ(simplified("s != 1", "max(s, 2)"), "s");
  EXPECT_EQ(simplified("b <= s", "min(b, s)"), "b");
  EXPECT_EQ(sizes("s >= 1 and s % 4 == 0 and s % 2 == 0 and s % 4 == 0").assumed().size(), 1);
  EXPECT_EQ(sizes().hint(Expr::parse("u0 + s")), std::nullopt);
}

}  // namespace
}  // namespace preshape
