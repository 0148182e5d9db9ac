#include <gmock/gmock.h>

#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

TEST(Json, KeepsOrderAndRoundTrips) {
  const std::string text = R"({"b":[1,-2,0.5],"a":{"x":null,"y":true},"s":"q\"\\\u001bé"})";
  EXPECT_EQ(one_line(parse_json(text)), text);
  EXPECT_EQ(one_line(parse_json(pretty(parse_json(text)))), text);
}

TEST(Json, PrintsTextAsTextAndControlsAsEscapes) {
  EXPECT_EQ(pretty("é"), "\"é\"\n");
  EXPECT_EQ(pretty("\u009b\x7f"), "\"\\u009b\\u007f\"\n");
  EXPECT_EQ(one_line("\xff"), "\"\ufffd\"");
}

TEST(Json, AcceptsAByteOrderMark) { EXPECT_EQ(parse_json("\xef\xbb\xbf 7\r\n").get<int64_t>(), 7); }

TEST(Json, NamesWhatIsWrong) {
  EXPECT_ERROR(parse_json(""), "not valid JSON");
  EXPECT_ERROR(parse_json("[1,\r\n 2,\r\n]"), "not valid JSON (parse error at line 3, column 1");
  EXPECT_ERROR(parse_json({"[]\0[]", 5}), "NUL");
  EXPECT_ERROR(parse_json(R"({"a":1,"a":2})"), "\"a\" is given twice");
  EXPECT_ERROR(parse_json("{}").at("shape"), "'shape' not found");
  EXPECT_ERROR(parse_json("1.5").get<int64_t>(), "expected an integer, but found 1.5");
  EXPECT_ERROR(parse_json("[9223372036854775808]").get<std::vector<int64_t>>(), "an integer");
}

TEST(Json, RefusesWhatWouldExhaustTheStackOrTakeLong) {
  EXPECT_ERROR(parse_json(std::string(1000000, '[')), "the limit for nesting is 64");
  std::string text = "{";
  for (int i = 0; i < 2000; ++i) text += cat('"', i, "\":0,");
  EXPECT_ERROR(parse_json(text), "the limit is 1024 fields");
}

TEST(Text, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(printable("a\x1b[2Jé\xff"), "a\\x1b[2Jé\\xff");
}

TEST(Text, FindsTheNearestName) {
  EXPECT_EQ(nearest("layer.2", {"norm", "layers.2", "layers.12"}), "layers.2");
  EXPECT_EQ(nearest("layers.2", {"layers", "model.layers.2"}), "model.layers.2");
}

}  // namespace
}  // namespace preshape
