#pragma once

#include <exception>
#include <optional>
#include <string>
#include <string_view>

namespace preshape {

/// Throws an exception of the JSON library again, as Error.
[[noreturn]] void throw_json_error(const std::exception& error);

}  // namespace preshape

#define JSON_THROW_USER(exception) ::preshape::throw_json_error(exception)
#include <nlohmann/json.hpp>

#include "shape_infer/support/json_fwd.h"

/// Defines to_json and from_json for a struct, with fields that are named as these members are.
#define PRESHAPE_JSON_FIELDS(Type, ...)                                        \
  inline void to_json(Json& nlohmann_json_j, const Type& nlohmann_json_t) {    \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, __VA_ARGS__))   \
  }                                                                            \
  inline void from_json(const Json& nlohmann_json_j, Type& nlohmann_json_t) {  \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_FROM, __VA_ARGS__)) \
  }

namespace preshape {

/// Accepts a UTF-8 byte order mark, and gives the line of a syntax error. Refuses repeated field
/// names, nesting deeper than 64 and more than 1,024 fields in an object.
Json parse_json(std::string_view text);

/// With no spaces. Here and in pretty(), U+FFFD takes the place of invalid UTF-8.
std::string one_line(const Json& json);
/// Indented, with a final newline, and with nothing that could steer a terminal.
std::string pretty(const Json& json);

/// Throws Error, showing `json`, unless it `is` what `expected` says.
void expect(const Json& json, bool is, std::string_view expected);

/// Leaves `value` as it is if the object has no such field.
template <typename Value>
void get_if_present(const Json& object, const char* field, Value& value) {
  if (const auto found = object.find(field); found != object.end()) value = found->get<Value>();
}

template <typename Value, typename>
struct JsonConverter : nlohmann::adl_serializer<Value> {};

/// The library would round 1.5 down, and wrap 2^63 round.
template <>
struct JsonConverter<int64_t> : nlohmann::adl_serializer<int64_t> {
  static void from_json(const Json& json, int64_t& value);
};

template <typename Value>
struct JsonConverter<std::optional<Value>> {
  template <typename Target>
  static void to_json(Target& json, const std::optional<Value>& value) {
    json = value ? Target(*value) : Target();
  }
  template <typename Source>
  static void from_json(const Source& json, std::optional<Value>& value) {
    value = json.is_null() ? std::nullopt : std::optional(json.template get<Value>());
  }
};

}  // namespace preshape
