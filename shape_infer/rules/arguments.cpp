// The part of Call that reads arguments.

#include "shape_infer/rules/call.h"
#include "shape_infer/support/text.h"

namespace preshape::rules {
namespace {

constexpr std::string_view kOtherKind = "its rule does not cover these kinds of argument";

template <typename Literal>
const Literal& literal(const Argument& argument) {
  const auto* value = std::get_if<Literal>(&argument.value);
  if (value == nullptr) Call::refuse(kOtherKind);
  return *value;
}

}  // namespace

const Argument* Call::find(Key key) const {
  const Argument* found = nullptr;
  if (key.position >= 0) {
    const auto position = static_cast<size_t>(key.position);
    if (position < node_.arguments.size()) found = &node_.arguments[position].argument;
  } else {
    for (const NamedArgument& named : node_.arguments) {
      if (named.name == key.name) found = &named.argument;
    }
  }
  return found != nullptr && std::holds_alternative<std::monostate>(found->value) ? nullptr : found;
}

const Argument& Call::at(Key key) const {
  const Argument* argument = find(key);
  if (argument == nullptr) refuse(kOtherKind);
  return *argument;
}

const Type* Call::type_of(const Argument& argument) const {
  const auto* id = std::get_if<ValueId>(&argument.value);
  return id != nullptr ? &types_.at(id->index) : nullptr;
}

const TensorType& Call::as_tensor(const Argument& argument) {
  const auto* tensor = std::get_if<TensorType>(type_of(argument));
  if (tensor == nullptr) refuse(kOtherKind);
  if (cast_device_.empty() || tensor->device != cast_device_ || !is_floating(tensor->dtype) ||
      tensor->dtype == DType::kFloat64) {
    return *tensor;
  }
  TensorType& cast = cast_tensors_.emplace_front(*tensor);
  cast.dtype = cast_dtype_;
  return cast;
}

Expr Call::as_size(const Argument& argument) const {
  if (const auto* value = std::get_if<Expr>(type_of(argument))) return *value;
  if (const auto* value = std::get_if<bool>(&argument.value)) return *value ? 1 : 0;
  return literal<int64_t>(argument);
}

bool Call::has(Key key) const { return find(key) != nullptr; }

bool Call::is_tensor(Key key) const {
  return has(key) && std::get_if<TensorType>(type_of(at(key))) != nullptr;
}

bool Call::is_list(Key key) const {
  return has(key) && std::holds_alternative<Argument::List>(at(key).value);
}

const TensorType& Call::tensor(Key key) { return as_tensor(at(key)); }

std::vector<const TensorType*> Call::tensors(Key key, bool holes) {
  std::vector<const TensorType*> result;
  for (const Argument& item : literal<Argument::List>(at(key))) {
    const bool hole = holes && std::holds_alternative<std::monostate>(item.value);
    result.push_back(hole ? nullptr : &as_tensor(item));
  }
  return result;
}

Operand Call::operand(Key key) {
  static const Shape none;
  const Argument& argument = at(key);
  const Type* type = type_of(argument);
  if (std::get_if<TensorType>(type) != nullptr) {
    const TensorType& value = as_tensor(argument);
    return {&value.shape, value.dtype,
            value.shape.empty() ? Operand::Tier::kZeroDim : Operand::Tier::kDimensioned};
  }
  DType dtype = DType::kInt64;
  if (std::holds_alternative<bool>(argument.value) || std::get_if<Condition>(type) != nullptr) {
    dtype = DType::kBool;
  } else if (std::holds_alternative<double>(argument.value) ||
             std::get_if<FloatType>(type) != nullptr) {
    dtype = DType::kFloat32;
  } else if (std::holds_alternative<std::complex<double>>(argument.value)) {
    dtype = DType::kComplex64;
  } else {
    as_size(argument);
  }
  return {&none, dtype, Operand::Tier::kNumber};
}

Expr Call::size(Key key, std::optional<int64_t> fallback) const {
  return fallback && !has(key) ? *fallback : as_size(at(key));
}

Shape Call::sizes(Key key) const {
  if (!has(key)) return {};
  const auto* list = std::get_if<Argument::List>(&at(key).value);
  if (list == nullptr) return {size(key)};
  Shape result;
  result.reserve(list->size());
  for (const Argument& item : *list) result.push_back(as_size(item));
  return result;
}

int64_t Call::integer(Key key, std::optional<int64_t> fallback) { return fix(size(key, fallback)); }

std::vector<int64_t> Call::integers(Key key) {
  std::vector<int64_t> result;
  for (const Expr& value : sizes(key)) result.push_back(fix(value));
  return result;
}

size_t Call::dim(Key key, size_t rank, std::optional<int64_t> fallback) {
  return wrap(integer(key, fallback), rank);
}

size_t Call::wrap(int64_t dim, size_t rank) const {
  const auto count = static_cast<int64_t>(rank == 0 ? 1 : rank);
  if (dim < -count || dim >= count) reject(cat("a dimension from ", -count, " to ", count - 1));
  return static_cast<size_t>(dim < 0 ? dim + count : dim);
}

bool Call::flag(Key key, bool fallback) {
  if (!has(key)) return fallback;
  const auto* value = std::get_if<bool>(&at(key).value);
  return value != nullptr ? *value : holds(condition(key));
}

Condition Call::condition(Key key) const {
  if (const auto* value = std::get_if<Condition>(type_of(at(key)))) return *value;
  return ne(size(key), 0);
}

std::optional<double> Call::number(Key key) const {
  if (!has(key)) return std::nullopt;
  const Argument& argument = at(key);
  if (const auto* value = std::get_if<double>(&argument.value)) return *value;
  if (const auto* value = std::get_if<bool>(&argument.value)) return *value ? 1.0 : 0.0;
  if (const auto* value = std::get_if<int64_t>(&argument.value)) return static_cast<double>(*value);
  const auto* value = std::get_if<Expr>(type_of(argument));
  if (value == nullptr || !value->constant()) return std::nullopt;
  return static_cast<double>(*value->constant());
}

std::vector<double> Call::numbers(Key key) const {
  std::vector<double> result;
  for (const Argument& item : literal<Argument::List>(at(key))) {
    const auto* whole = std::get_if<int64_t>(&item.value);
    result.push_back(whole != nullptr ? static_cast<double>(*whole) : literal<double>(item));
  }
  return result;
}

std::string_view Call::text(Key key, std::string_view fallback) const {
  return has(key) ? std::string_view(literal<std::string>(at(key))) : fallback;
}

DType Call::dtype(Key key, DType fallback) const {
  return has(key) ? literal<DType>(at(key)) : fallback;
}

std::string_view Call::device(Key key, std::string_view fallback) const {
  return has(key) ? std::string_view(literal<Device>(at(key)).kind) : fallback;
}

std::string Call::describe(const Argument& argument) const {
  const Type* type = type_of(argument);
  if (const auto* value = std::get_if<TensorType>(type)) {
    return cat(dtype_name(value->dtype), ' ', shape_text(value->shape));
  }
  if (const auto* value = std::get_if<Expr>(type)) return value->str();
  if (const auto* value = std::get_if<Condition>(type)) return value->str();
  if (const auto* value = std::get_if<int64_t>(&argument.value)) return cat(*value);
  if (const auto* value = std::get_if<std::string>(&argument.value)) return printable(*value);
  if (const auto* value = std::get_if<DType>(&argument.value)) return cat(dtype_name(*value));
  const auto* list = std::get_if<Argument::List>(&argument.value);
  if (list == nullptr) return "";
  std::vector<std::string> items;
  for (const Argument& item : *list) {
    items.push_back(describe(item));
    if (items.back().empty()) items.back() = "_";
  }
  return shape_text(items);
}

void Call::reject(std::string_view needs) const {
  std::vector<std::string> got;
  for (const NamedArgument& named : node_.arguments) {
    const std::string value = describe(named.argument);
    if (value.empty()) continue;
    const bool bare =
        named.name.empty() || std::get_if<TensorType>(type_of(named.argument)) != nullptr;
    got.push_back(bare ? value : cat(printable(named.name), '=', value));
  }
  if (got.empty()) throw Error(cat("needs ", needs));
  const std::string last = got.back();
  got.pop_back();
  throw Error(cat("needs ", needs, ", but got ", join(got), got.empty() ? "" : " and ", last));
}

}  // namespace preshape::rules
