#include "shape_infer/pt2/schema.h"

#include <array>
#include <cmath>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pt2 {
namespace {

/// A nested graph takes seven levels.
constexpr size_t kMaxDepth = 256;

template <typename Value>
Value get(Element element, std::string_view expected) {
  Value value{};
  if (element.get(value) != simdjson::SUCCESS) {
    throw Error(cat("the graph is not in torch.export's schema: expected ", expected));
  }
  return value;
}

}  // namespace

Element parse_json(simdjson::dom::parser& parser, const std::string& text) {
  Element root;
  auto error = parser.allocate(text.size(), kMaxDepth);
  if (error == simdjson::SUCCESS) error = parser.parse(text).get(root);
  if (error == simdjson::DEPTH_ERROR) throw Error(cat("the JSON nests deeper than ", kMaxDepth));
  if (error != simdjson::SUCCESS) {
    throw Error(cat("the graph is not valid JSON (", simdjson::error_message(error), ")"));
  }
  return root;
}

std::optional<Element> find(Element object, std::string_view field) {
  Element value;
  if (fields(object).at_key(field).get(value) != simdjson::SUCCESS || value.is_null()) {
    return std::nullopt;
  }
  return value;
}

Element at(Element object, std::string_view field) {
  if (const auto value = find(object, field)) return *value;
  throw Error(cat("the graph is not in torch.export's schema: \"", field, "\" is missing"));
}

simdjson::dom::array items(Element list) { return get<simdjson::dom::array>(list, "a list"); }
simdjson::dom::object fields(Element object) {
  return get<simdjson::dom::object>(object, "an object");
}
std::string_view text_of(Element value) { return get<std::string_view>(value, "a string"); }
int64_t integer_of(Element value) { return get<int64_t>(value, "an integer"); }
bool boolean_of(Element value) { return get<bool>(value, "true or false"); }

double float_of(Element value) {
  if (!value.is_string()) return get<double>(value, "a number");
  if (text_of(value) == "NaN") return std::nan("");
  if (text_of(value) == "Infinity") return HUGE_VAL;
  if (text_of(value) == "-Infinity") return -HUGE_VAL;
  return get<double>(value, "a number");
}

std::pair<std::string_view, Element> choice(Element value) {
  const simdjson::dom::object object = fields(value);
  if (object.size() != 1)
    throw Error("the graph is not in torch.export's schema: expected a union");
  return {object.begin().key(), object.begin().value()};
}

std::optional<DType> dtype_of(Element code) {
  using enum DType;
  constexpr std::array kFirst{kUInt8,      kInt8,    kInt16,   kInt32,     kInt64,
                              kFloat16,    kFloat32, kFloat64, kComplex32, kComplex64,
                              kComplex128, kBool,    kBFloat16};
  constexpr std::array kLater{kUInt16,         kFloat8E4M3FN,  kFloat8E5M2, kFloat8E4M3FNUZ,
                              kFloat8E5M2FNUZ, kFloat8E8M0FNU, kUInt32,     kUInt64};
  const auto number = static_cast<uint64_t>(integer_of(code));
  if (number - 1 < kFirst.size()) return kFirst[number - 1];
  if (number - 28 < kLater.size()) return kLater[number - 28];
  return std::nullopt;
}

}  // namespace preshape::pt2
