#include "shape_infer/support/json.h"

#include <set>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr size_t kMaxDepth = 64;
/// An object finds its fields by a linear search.
constexpr size_t kMaxFields = 1024;
constexpr size_t kMaxMessageBytes = 300;
constexpr auto kReplace = Json::error_handler_t::replace;

/// Without the library's own name for it, and without most of a long token.
std::string message_of(const std::exception& error) {
  const std::string_view text = error.what();
  return printable(text.substr(text.find("] ") + 2, kMaxMessageBytes));
}

/// Reads a text and keeps nothing.
class Checker final : public Json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t size) override { return start_array(size); }
  bool end_object() override { return end_array(); }

  bool start_array(size_t) override {
    if (names_.size() == kMaxDepth) throw Error(cat("the limit for nesting is ", kMaxDepth));
    names_.emplace_back();
    return true;
  }
  bool end_array() override {
    names_.pop_back();
    return true;
  }
  bool key(std::string& name) override {
    if (!names_.back().insert(name).second) {
      throw Error(cat("the field \"", printable(name.substr(0, 60)), "\" is given twice"));
    }
    if (names_.back().size() > kMaxFields) {
      throw Error(cat("the limit is ", kMaxFields, " fields in an object"));
    }
    return true;
  }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    throw Error(cat("not valid JSON (", message_of(error), ")"));
  }

 private:
  /// For each list or object that is open.
  std::vector<std::set<std::string>> names_;
};

}  // namespace

void throw_json_error(const std::exception& error) { throw Error(message_of(error)); }

Json parse_json(std::string_view text) {
  // The library takes this byte for the end of the text.
  if (text.find('\0') != std::string_view::npos) throw Error("not valid JSON (it has a NUL byte)");
  Checker checker;
  Json::sax_parse(text, &checker);
  return Json::parse(text);
}

std::string one_line(const Json& json) { return json.dump(-1, ' ', false, kReplace); }

std::string pretty(const Json& json) {
  const std::string line = one_line(json);
  return json.dump(2, ' ', printable(line) != line, kReplace) + '\n';
}

void expect(const Json& json, bool is, std::string_view expected) {
  if (is) return;
  throw Error(cat("expected ", expected, ", but found ", printable(one_line(json).substr(0, 60))));
}

void JsonConverter<int64_t>::from_json(const Json& json, int64_t& value) {
  const bool huge = json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX;
  expect(json, json.is_number_integer() && !huge, "an integer");
  adl_serializer::from_json(json, value);
}

}  // namespace preshape
