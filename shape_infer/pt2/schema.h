#pragma once

#include <simdjson.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "shape_infer/graph/dtype.h"

/// Checked access to PyTorch's export schema. Everything here throws Error on the wrong type.
namespace preshape::pt2 {

using Element = simdjson::dom::element;

/// The elements live as long as `parser`.
Element parse_json(simdjson::dom::parser& parser, const std::string& text);

/// Absent if the field is missing or null.
std::optional<Element> find(Element object, std::string_view field);
Element at(Element object, std::string_view field);
simdjson::dom::array items(Element list);
simdjson::dom::object fields(Element object);
std::string_view text_of(Element value);
int64_t integer_of(Element value);
bool boolean_of(Element value);
/// Infinities and NaN are strings.
double float_of(Element value);
/// The tag and content of a union, such as {"as_int": 3}.
std::pair<std::string_view, Element> choice(Element value);

/// Absent for a dtype that preshape does not know.
std::optional<DType> dtype_of(Element code);

}  // namespace preshape::pt2
