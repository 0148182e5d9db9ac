#include "shape_infer/graph/dtype.h"

#include <array>
#include <string>
#include <vector>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

struct Row {
  std::string_view name;
  int64_t bytes;
};

// In the order of DType.
constexpr auto kRows = std::to_array<Row>({
    {"bool", 1},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
});
static_assert(kRows.size() == static_cast<size_t>(DType::kComplex128) + 1);

}  // namespace

std::string_view dtype_name(DType dtype) { return kRows.at(static_cast<size_t>(dtype)).name; }

int64_t dtype_bytes(DType dtype) { return kRows.at(static_cast<size_t>(dtype)).bytes; }

DType parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kRows.size(); ++i) {
    if (kRows[i].name == name) return static_cast<DType>(i);
  }
  std::vector<std::string> names;
  names.reserve(kRows.size());
  for (const Row& row : kRows) names.emplace_back(row.name);
  throw Error(
      cat("\"", printable(name), "\" is not a dtype; the nearest is ", nearest(name, names)));
}

}  // namespace preshape
