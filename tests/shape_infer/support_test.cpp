#include <gmock/gmock.h>

#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"
#include "tests/errors.h"

namespace preshape {
namespace {

TEST(Json, KeepsOrderAndRoundTrips) {
  const std::string text = R"({"b":[1,-2,0.5],"a":{"x":null,"y":true},"s":"q\"\\\u001b\u009bé"})";
  EXPECT_EQ(Json::parse(text).dump(), text);
  EXPECT_EQ(Json::parse(Json::parse(text).pretty()).dump(), text);
}

TEST(Json, AcceptsAByteOrderMark) { EXPECT_EQ(Json::parse("\xef\xbb\xbf 7\r\n").integer(), 7); }

TEST(Json, NamesWhatIsWrong) {
  EXPECT_ERROR(Json::parse(""), "not valid JSON");
  EXPECT_ERROR(Json::parse(std::string(100, '[') + std::string(100, ']')), "not valid JSON");
  EXPECT_ERROR(Json::parse(R"({"a":1,"a":2})"), "\"a\" is given twice");
  EXPECT_ERROR(Json::parse("{}").at("shape"), "\"shape\" is missing");
  EXPECT_ERROR(Json::parse("1.5").integer(), "expected an integer, but found 1.5");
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
