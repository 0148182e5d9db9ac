#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace preshape {

/// A JSON value for small documents: plans, cache entries, messages and reports. Objects keep their
/// order, so output is deterministic. Accessors throw Error on the wrong type or a missing field.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  Json();
  Json(bool value);
  Json(int64_t value);
  template <std::integral Integer>
  Json(Integer value) : Json(static_cast<int64_t>(value)) {}
  Json(double value);
  Json(std::string value);
  Json(std::string_view value);
  Json(const char* value);
  Json(Array value);
  Json(Object value);
  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(const Json& other);
  Json& operator=(Json&& other) noexcept;
  ~Json();

  template <typename Range>
  static Json array_of(const Range& items) {
    return Array(items.begin(), items.end());
  }

  /// Accepts a UTF-8 byte order mark. Refuses nesting deeper than 64 and repeated field names.
  static Json parse(std::string_view text);

  /// One line with no spaces.
  std::string dump() const;
  /// Indented, with arrays of scalars kept on one line, and a final newline.
  std::string pretty() const;

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(value_); }
  bool is_string() const { return std::holds_alternative<std::string>(value_); }
  bool is_array() const { return std::holds_alternative<Array>(value_); }
  bool is_object() const { return std::holds_alternative<Object>(value_); }

  bool boolean() const;
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const Array& array() const;
  const Object& object() const;
  std::vector<int64_t> integers() const;

  /// Null if the object has no such field.
  const Json* find(std::string_view field) const;
  const Json& at(std::string_view field) const;
  /// Adds or replaces a field; a null value becomes an object first.
  Json& set(std::string_view field, Json value);

 private:
  template <typename Type>
  const Type& get(std::string_view expected) const;
  void write(std::string& text, int depth) const;

  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value_;
};

}  // namespace preshape
