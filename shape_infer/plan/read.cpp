// A plan from JSON, which a person may have edited. docs/formats.md describes the format.
#include <algorithm>
#include <cmath>

#include "shape_infer/plan/json.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/files.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

constexpr size_t kMaxPlanBytes = size_t{16} << 20U;

/// An error with the path to the field that caused it, such as boundaries[1][0].shape[2].
class FieldError : public Error {
 public:
  FieldError(const std::string& path, const std::string& cause)
      : Error(cat(path, ": ", cause)), path_size_(path.size()) {}

  FieldError under(std::string_view parent) const {
    const std::string text = what();
    return {cat(parent, text[0] == '[' ? "" : ".", text.substr(0, path_size_)),
            text.substr(path_size_ + 2)};
  }

 private:
  size_t path_size_;
};

template <typename Read>
auto within(const std::string& path, const Read& read) {
  try {
    return read();
  } catch (const FieldError& error) {
    throw error.under(path);
  } catch (const Error& error) {
    throw FieldError(path, error.what());
  }
}

template <typename Read>
auto field(const Json& object, const char* name, const Read& read) {
  if (!object.contains(name)) throw Error(cat("the field \"", name, "\" is missing"));
  return within(name, [&] { return read(object[name]); });
}

template <typename Value, typename Read>
void optional_field(const Json& object, const char* name, Value& value, const Read& read) {
  if (object.contains(name)) value = field(object, name, read);
}

template <typename Read>
auto list_of(Read read) {
  return [read](const Json& json) {
    std::vector<std::decay_t<std::invoke_result_t<Read, const Json&>>> items;
    expect(json, json.is_array(), "a list");
    for (const Json& item : json) {
      items.push_back(within(cat('[', items.size(), ']'), [&] { return read(item); }));
    }
    return items;
  };
}

/// A misspelt optional field would otherwise be ignored in silence.
void allow_fields(const Json& object, const std::vector<std::string>& names) {
  expect(object, object.is_object(), "an object");
  for (const auto& [name, value] : object.items()) {
    if (std::ranges::find(names, name) != names.end()) continue;
    const std::string start = name.substr(0, 60);
    throw Error(cat("there is no field \"", printable(start), "\"; the nearest is \"",
                    nearest(start, names), "\""));
  }
}

std::string read_text(const Json& json) {
  expect(json, json.is_string(), "a string");
  return json.get<std::string>();
}

bool read_flag(const Json& json) {
  expect(json, json.is_boolean(), "true or false");
  return json.get<bool>();
}

/// Some editors save 4 as 4.0.
int64_t read_integer(const Json& json) {
  const double value = json.is_number_float() ? json.get<double>() : NAN;
  const bool whole = std::abs(value) < 0x1p53 && value == std::floor(value);
  return whole ? static_cast<int64_t>(value) : json.get<int64_t>();
}

int64_t read_count(const Json& json) {
  const int64_t count = read_integer(json);
  if (count < 0) throw Error(cat(count, " is negative"));
  return count;
}

Expr read_size(const Json& json) {
  if (!json.is_string()) return read_count(json);
  const Expr size = Expr::parse(read_text(json));
  return size.constant() ? read_count(size.offset()) : size;
}

Sharding read_sharding(const Json& json) {
  allow_fields(json, {"mesh_names", "mesh_shape", "placements"});
  Sharding sharding{field(json, "mesh_names", list_of(read_text)),
                    field(json, "mesh_shape", list_of(read_count)),
                    field(json, "placements", list_of(read_text))};
  const size_t rank = sharding.mesh_shape.size();
  if (sharding.placements.size() != rank ||
      (!sharding.mesh_names.empty() && sharding.mesh_names.size() != rank)) {
    throw Error("each list needs one item for each dimension of the mesh");
  }
  return sharding;
}

template <typename Size>
BasicTensor<Size> read_tensor(const Json& json, Size (*read)(const Json&)) {
  BasicTensor<Size> tensor;
  optional_field(json, "name", tensor.name, read_text);
  tensor.shape = field(json, "shape", list_of(read));
  if (tensor.shape.size() > kMaxRank) throw Error(cat("the limit is ", kMaxRank, " dimensions"));
  tensor.dtype =
      field(json, "dtype", [](const Json& name) { return parse_dtype(read_text(name)); });
  optional_field(json, "requires_grad", tensor.requires_grad, read_flag);
  tensor.gradient = tensor.requires_grad;
  optional_field(json, "gradient", tensor.gradient, read_flag);
  optional_field(json, "sharding", tensor.sharding, read_sharding);
  return tensor;
}

PlanSymbol read_symbol(const Json& json) {
  allow_fields(json, {"name", "min", "max", "hint"});
  PlanSymbol symbol{field(json, "name", read_text)};
  if (!is_symbol_name(symbol.name)) {
    throw Error(cat("\"", printable(symbol.name), "\" is not an identifier"));
  }
  optional_field(json, "min", symbol.range.min, read_integer);
  optional_field(json, "max", symbol.range.max, read_integer);
  optional_field(json, "hint", symbol.hint, read_integer);
  if (symbol.range.max && symbol.range.min > symbol.range.max) throw Error("min is above max");
  return symbol;
}

PlanStage read_stage(const Json& json) {
  allow_fields(json, {"first_module", "parameters"});
  PlanStage stage;
  optional_field(json, "first_module", stage.first_module, read_text);
  optional_field(json, "parameters", stage.parameters, read_count);
  return stage;
}

/// Reads the parts that refer to the plan's symbols and stages.
class PlanReader {
 public:
  Plan read(const Json& json) {
    allow_fields(json, {"format", "version", "model", "symbols", "conditions", "inputs",
                        "boundaries", "stages", "tied"});
    const auto each = [this](auto method) {
      return list_of([this, method](const Json& item) { return (this->*method)(item); });
    };
    optional_field(json, "model", plan_.model, read_text);
    optional_field(json, "symbols", plan_.symbols, list_of(read_symbol));
    for (const PlanSymbol& symbol : plan_.symbols) {
      if (!declared_.insert(symbol.name).second) {
        throw FieldError("symbols", cat(symbol.name, " is declared twice"));
      }
    }
    optional_field(json, "conditions", plan_.conditions, each(&PlanReader::condition));
    plan_.boundaries = field(json, "boundaries", list_of(each(&PlanReader::crossing)));
    plan_.inputs = field(json, "inputs", each(&PlanReader::input));
    optional_field(json, "stages", plan_.stages, list_of(read_stage));
    const size_t stages = plan_.boundaries.size() + 1;
    if (plan_.stages.empty()) plan_.stages.resize(stages);
    if (plan_.stages.size() != stages) {
      throw FieldError("stages", cat("the boundaries make ", stages, " stages, but ",
                                     plan_.stages.size(), " are listed"));
    }
    optional_field(json, "tied", plan_.tied, each(&PlanReader::tied));
    return std::move(plan_);
  }

 private:
  template <typename Value>
  void check_symbols(const Value& value) const {
    std::set<std::string> names;
    value.collect_symbols(names);
    for (const std::string& name : names) {
      if (!declared_.contains(name)) throw Error(cat(name, " is not among the plan's symbols"));
    }
  }

  Condition condition(const Json& json) const {
    Condition result = Condition::parse(read_text(json));
    check_symbols(result);
    return result;
  }

  TensorSpec tensor(const Json& json) const {
    TensorSpec spec = read_tensor(json, read_size);
    for (const Expr& size : spec.shape) within("shape", [&] { check_symbols(size); });
    if ((spec.requires_grad || spec.gradient) && !is_differentiable(spec.dtype)) {
      throw Error(cat("a tensor of dtype ", dtype_name(spec.dtype), " cannot have a gradient"));
    }
    return spec;
  }

  TensorSpec crossing(const Json& json) const {
    allow_fields(json, {"name", "shape", "dtype", "requires_grad", "gradient", "sharding"});
    return tensor(json);
  }

  int64_t stage(const Json& json) const {
    const int64_t index = read_count(json);
    if (static_cast<size_t>(index) > plan_.boundaries.size()) {
      throw Error(cat("the plan has no stage ", index));
    }
    return index;
  }

  PlanInput input(const Json& json) const {
    allow_fields(json,
                 {"name", "shape", "dtype", "requires_grad", "gradient", "sharding", "stage"});
    PlanInput result{tensor(json)};
    optional_field(json, "stage", result.stage, [this](const Json& item) { return stage(item); });
    return result;
  }

  TiedParameter tied(const Json& json) const {
    allow_fields(json, {"names", "stages"});
    TiedParameter result{
        field(json, "names", list_of(read_text)),
        field(json, "stages", list_of([this](const Json& item) { return stage(item); }))};
    if (result.names.empty() || result.stages.size() < 2 ||
        std::ranges::adjacent_find(result.stages, std::greater_equal()) != result.stages.end()) {
      throw Error("a tied parameter needs a name, and two or more stages in rising order");
    }
    return result;
  }

  Plan plan_;
  std::set<std::string> declared_;
};

}  // namespace

void from_json(const Json& json, BoundTensor& tensor) { tensor = read_tensor(json, read_count); }
void from_json(const Json& json, TensorSpec& tensor) { tensor = read_tensor(json, read_size); }

void from_json(const Json& json, Plan& plan) {
  if (!json.contains("format") || json["format"] != Json(kPlanFormat)) {
    throw Error(cat("not a plan: it lacks \"format\": \"", kPlanFormat, "\""));
  }
  const int64_t version = field(json, "version", read_integer);
  if (version > kPlanVersion) {
    throw Error(cat("the plan has format version ", version, ", but this release reads up to ",
                    kPlanVersion, "; upgrade preshape"));
  }
  if (version < 1) throw Error(cat("there is no format version ", version));
  plan = PlanReader().read(json);
}

Plan parse_plan(std::string_view text) { return parse_json(text).get<Plan>(); }

Plan load_plan(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::string name = printable(path.string());
  if (path.extension() == ".pt2" && std::filesystem::exists(path, ignored)) {
    throw Error(cat(name, " is a model, not a plan; `preshape plan` makes a plan from it"));
  }
  const std::string text = read_file(path, kMaxPlanBytes);
  try {
    if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
      throw Error("the file is UTF-16; save it as UTF-8");
    }
    return parse_plan(text);
  } catch (const Error& error) {
    throw Error(cat(name, ": ", error.what()));
  }
}

}  // namespace preshape
