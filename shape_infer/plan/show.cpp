#include "shape_infer/plan/show.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>

#include "shape_infer/plan/json.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/json.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

using Row = std::vector<std::string>;

template <typename Size>
Expr bytes_of(const BasicTensor<Size>& tensor) {
  Expr bytes = dtype_bytes(tensor.dtype);
  for (const Size& size : tensor.shape) bytes = bytes * size;
  return bytes;
}

std::string byte_text(int64_t bytes) {
  if (bytes < 1024) return cat(bytes, " B");
  auto amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", amount, kUnits[unit]);
  return text.data();
}

std::string grouped(int64_t count) {
  std::string text = std::to_string(count);
  for (size_t at = text.size(); at > 3; at -= 3) text.insert(at - 3, 1, ',');
  return text;
}

std::string columns(const std::vector<Row>& rows) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      if (widths[i] > 0) text.append(2, ' ').append(row[i]).append(widths[i] - row[i].size(), ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1).append(1, '\n');
  }
  return text;
}

Row tensor_row(const TensorSpec& tensor) {
  return {printable(tensor.name), std::string(dtype_name(tensor.dtype)), shape_text(tensor.shape),
          tensor.gradient ? "gradient" : "",
          tensor.sharding ? printable(join(tensor.sharding->placements)) : ""};
}

std::optional<Bindings> traced_values(const Plan& plan) {
  Bindings values;
  for (const PlanSymbol& symbol : plan.symbols) {
    if (!symbol.hint) return std::nullopt;
    values[symbol.name] = *symbol.hint;
  }
  return values;
}

std::string validity(const Plan& plan, const std::optional<Bindings>& values, bool traced) {
  if (plan.symbols.empty()) return "The plan is static: it holds for these input shapes only.\n";
  std::vector<Row> rows;
  for (const auto& [name, range, hint] : plan.symbols) {
    const bool known = values && values->contains(name);
    rows.push_back({cat(range.min && range.max ? cat(*range.min, " <= ") : "", name,
                        range.max   ? cat(" <= ", *range.max)
                        : range.min ? cat(" >= ", *range.min)
                                    : ""),
                    known ? cat(traced ? "traced at " : "here ", values->at(name)) : ""});
  }
  std::string text = "Holds if\n" + columns(rows);
  for (const Condition& condition : plan.conditions) text += cat("  ", condition, '\n');
  return text;
}

std::string boundary_text(const Plan& plan, size_t index, const std::optional<Bindings>& values) {
  const Signature bound = values ? plan.evaluate(index, *values) : Signature();
  Expr formula;
  Expr total;
  std::vector<Row> rows;
  for (const TensorSpec& tensor : plan.boundaries[index]) {
    Row& row = rows.emplace_back(tensor_row(tensor));
    formula = formula + bytes_of(tensor);
    if (!values) continue;
    const BoundTensor& concrete = bound[rows.size() - 1];
    const std::string shape = shape_text(concrete.shape);
    row.insert(row.begin() + 3,
               {shape == row[2] ? "" : "= " + shape, byte_text(bytes_of(concrete).offset())});
    total = total + bytes_of(concrete);
  }
  return cat("Boundary ", index, ": ", formula, " bytes",
             values ? " = " + byte_text(total.offset()) : "", '\n', columns(rows));
}

}  // namespace

std::vector<int64_t> parse_shape(std::string_view text) {
  const auto refuse = [text] {
    return Error(cat('"', printable(text), "\" is not a shape; write 4x2048, 4,2048 or [4, 2048]"));
  };
  std::string_view rest = trim(text);
  if (rest.empty()) throw refuse();
  if (rest.starts_with("torch.Size(") && rest.ends_with(')')) {
    rest = rest.substr(11, rest.size() - 12);
  }
  if ((rest.starts_with('[') && rest.ends_with(']')) ||
      (rest.starts_with('(') && rest.ends_with(')'))) {
    rest = trim(rest.substr(1, rest.size() - 2));
  }
  std::vector<int64_t> shape;
  while (!rest.empty()) {
    const auto parsed = std::from_chars(rest.begin(), rest.end(), shape.emplace_back());
    if (parsed.ec != std::errc() || rest[0] == '-') throw refuse();
    rest = trim({parsed.ptr, rest.end()});
    for (const std::string_view sign : {",", "x", "X", "*", "\u00d7"}) {
      if (!rest.starts_with(sign)) continue;
      rest = trim(rest.substr(sign.size()));
      if (rest.empty() && sign != ",") throw refuse();
      break;
    }
  }
  return shape;
}

std::string plan_table(const Plan& plan, const std::optional<Bindings>& values) {
  const std::optional<Bindings> sizes = values ? values : traced_values(plan);
  std::vector<Row> inputs;
  for (const PlanInput& input : plan.inputs) {
    inputs.emplace_back(tensor_row(input.tensor))
        .push_back(input.stage == 0 ? "" : cat("to stage ", input.stage));
  }
  std::string text = cat("Inputs\n", columns(inputs), validity(plan, sizes, !values), '\n');
  for (size_t i = 0; i <= plan.boundaries.size(); ++i) {
    const PlanStage stage = i < plan.stages.size() ? plan.stages[i] : PlanStage();
    text +=
        cat("Stage ", i, stage.first_module.empty() ? "" : ", from ", printable(stage.first_module),
            stage.parameters == 0 ? "" : cat(": ", grouped(stage.parameters), " parameters"), '\n');
    if (i < plan.boundaries.size()) text += boundary_text(plan, i, sizes);
  }
  for (const TiedParameter& tied : plan.tied) {
    text += cat(&tied == plan.tied.data() ? "\n" : "", "Tied across stages ", join(tied.stages),
                ": ", printable(join(tied.names)), '\n');
  }
  return text;
}

Json bound_plan_json(const Plan& plan, const Bindings& values) {
  Json boundaries = Json::array();
  for (size_t i = 0; i < plan.boundaries.size(); ++i) {
    Json& tensors = boundaries.emplace_back(Json::array());
    for (const BoundTensor& tensor : plan.evaluate(i, values)) {
      tensors.emplace_back(tensor)["bytes"] = bytes_of(tensor).offset();
    }
  }
  return {{"symbols", values}, {"boundaries", std::move(boundaries)}};
}

}  // namespace preshape
