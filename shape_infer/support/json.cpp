#include "shape_infer/support/json.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr size_t kMaxDepth = 64;
constexpr int kOneLine = -1;

Json convert(simdjson::dom::element element) {
  using Type = simdjson::dom::element_type;
  switch (element.type()) {
    case Type::ARRAY: {
      Json::Array items;
      for (const auto item : simdjson::dom::array(element)) items.push_back(convert(item));
      return items;
    }
    case Type::OBJECT: {
      Json::Object fields;
      std::set<std::string_view> names;
      for (const auto field : simdjson::dom::object(element)) {
        if (!names.insert(field.key).second) {
          throw Error(cat("the field \"", printable(field.key), "\" is given twice"));
        }
        fields.emplace_back(field.key, convert(field.value));
      }
      return fields;
    }
    case Type::INT64:
      return int64_t(element);
    case Type::UINT64:
    case Type::DOUBLE:
      return double(element);
    case Type::STRING:
      return std::string_view(element);
    case Type::BOOL:
      return bool(element);
    default:
      return {};
  }
}

void write_string(std::string& text, std::string_view value) {
  std::string repaired;
  if (!simdjson::validate_utf8(value.data(), value.size())) value = repaired = printable(value);
  text += '"';
  for (size_t i = 0; i < value.size(); ++i) {
    auto byte = static_cast<unsigned char>(value[i]);
    // U+0080 to U+009F are controls too, and a terminal may act on them.
    const bool high_control = byte == 0xc2 && static_cast<unsigned char>(value[i + 1]) < 0xa0;
    if (high_control) byte = value[++i];
    if (byte < 0x20 || byte == 0x7f || high_control) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      text += cat("\\u00", kDigits[byte / 16], kDigits[byte % 16]);
    } else {
      if (byte == '"' || byte == '\\') text += '\\';
      text += value[i];
    }
  }
  text += '"';
}

void new_line(std::string& text, int depth) {
  if (depth != kOneLine) text.append(1, '\n').append(size_t{2} * depth, ' ');
}

}  // namespace

Json::Json() = default;
Json::Json(bool value) : value_(value) {}
Json::Json(int64_t value) : value_(value) {}
Json::Json(double value) : value_(value) {}
Json::Json(std::string value) : value_(std::move(value)) {}
Json::Json(std::string_view value) : value_(std::string(value)) {}
Json::Json(const char* value) : value_(std::string(value)) {}
Json::Json(Array value) : value_(std::move(value)) {}
Json::Json(Object value) : value_(std::move(value)) {}
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json& Json::operator=(const Json& other) = default;
Json& Json::operator=(Json&& other) noexcept = default;
Json::~Json() = default;

Json Json::parse(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  auto error = parser.allocate(text.size(), kMaxDepth);
  if (!error) error = parser.parse(text.empty() ? "" : text.data(), text.size()).get(root);
  if (error) throw Error(cat("not valid JSON (", simdjson::error_message(error), ")"));
  return convert(root);
}

void Json::write(std::string& text, int depth) const {
  const int inner = depth == kOneLine ? kOneLine : depth + 1;
  if (const auto* items = std::get_if<Array>(&value_)) {
    const bool flat = std::ranges::none_of(
        *items, [](const Json& item) { return item.is_array() || item.is_object(); });
    text += '[';
    for (const Json& item : *items) {
      if (&item != items->data()) text += flat && depth != kOneLine ? ", " : ",";
      if (!flat) new_line(text, inner);
      item.write(text, inner);
    }
    if (!flat) new_line(text, depth);
    text += ']';
  } else if (const auto* fields = std::get_if<Object>(&value_)) {
    text += '{';
    for (const auto& field : *fields) {
      if (&field != fields->data()) text += ',';
      new_line(text, inner);
      write_string(text, field.first);
      text += depth == kOneLine ? ":" : ": ";
      field.second.write(text, inner);
    }
    if (!fields->empty()) new_line(text, depth);
    text += '}';
  } else if (is_string()) {
    write_string(text, string());
  } else if (is_integer()) {
    text += std::to_string(integer());
  } else if (const auto* flag = std::get_if<bool>(&value_)) {
    text += *flag ? "true" : "false";
  } else if (!is_null() && std::isfinite(number())) {
    std::array<char, 32> digits{};
    text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number()).ptr);
  } else {
    text += "null";
  }
}

std::string Json::dump() const {
  std::string text;
  write(text, kOneLine);
  return text;
}

std::string Json::pretty() const {
  std::string text;
  write(text, 0);
  return text + '\n';
}

template <typename Type>
const Type& Json::get(std::string_view expected) const {
  if (const auto* value = std::get_if<Type>(&value_)) return *value;
  throw Error(cat("expected ", expected, ", but found ", printable(dump().substr(0, 60))));
}

bool Json::boolean() const { return get<bool>("true or false"); }
int64_t Json::integer() const { return get<int64_t>("an integer"); }
const std::string& Json::string() const { return get<std::string>("a string"); }
const Json::Array& Json::array() const { return get<Array>("a list"); }
const Json::Object& Json::object() const { return get<Object>("an object"); }

double Json::number() const {
  return is_integer() ? static_cast<double>(integer()) : get<double>("a number");
}

std::vector<int64_t> Json::integers() const {
  std::vector<int64_t> values;
  for (const Json& item : array()) values.push_back(item.integer());
  return values;
}

const Json* Json::find(std::string_view field) const {
  for (const auto& [name, value] : object()) {
    if (name == field) return &value;
  }
  return nullptr;
}

const Json& Json::at(std::string_view field) const {
  if (const Json* value = find(field)) return *value;
  throw Error(cat("the field \"", field, "\" is missing"));
}

Json& Json::set(std::string_view field, Json value) {
  if (is_null()) value_ = Object();
  auto& fields = std::get<Object>(value_);
  const auto found = std::ranges::find(fields, field, &Object::value_type::first);
  if (found == fields.end()) {
    fields.emplace_back(field, std::move(value));
  } else {
    found->second = std::move(value);
  }
  return *this;
}

}  // namespace preshape
