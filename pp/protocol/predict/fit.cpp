#include "pp/protocol/predict/fit.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <utility>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape {
namespace {

/// Products are tried among this many sizes at most.
constexpr size_t kMaxFactors = 8;
constexpr std::array<int64_t, 13> kDivisors = {2, 3, 4, 5, 6, 7, 8, 14, 16, 32, 64, 128, 256};

/// A formula in the inputs' sizes, and its value in each sample.
struct Feature {
  Expr formula;
  std::vector<int64_t> values;
};

template <typename Size>
std::vector<int64_t> column(const Samples& samples, const Size& size) {
  std::vector<int64_t> values;
  for (const Sample& sample : samples) values.push_back(size(sample));
  return values;
}

bool is_constant(const std::vector<int64_t>& values) {
  return std::ranges::count(values, values[0]) == std::ssize(values);
}

/// Fills in the plan's inputs, and returns the sizes that vary.
std::vector<Feature> add_inputs(const Samples& samples, Plan& plan) {
  const StageInputs& last = samples.back().inputs;
  std::vector<Feature> features;
  for (size_t i = 0; i < last.tensors.size(); ++i) {
    const BoundTensor& given = last.tensors[i];
    TensorSpec spec{given.name, {}, given.dtype, given.requires_grad, false, given.sharding};
    const bool integer = std::cmp_greater_equal(i + last.integers, last.tensors.size());
    for (size_t d = 0; d < given.shape.size(); ++d) {
      auto values = column(samples, [&](const Sample& s) { return s.inputs.tensors[i].shape[d]; });
      if (is_constant(values) && !integer) {
        spec.shape.emplace_back(values[0]);
        continue;
      }
      const std::string name = cat('s', plan.symbols.size());
      plan.symbols.push_back({name, {}, values.back()});
      spec.shape.push_back(Expr::symbol(name));
      if (!is_constant(values)) features.push_back({spec.shape.back(), std::move(values)});
    }
    plan.inputs.push_back({std::move(spec)});
  }
  return features;
}

/// Simpler ones first.
std::vector<Feature> candidates(const std::vector<Feature>& sizes) {
  std::vector<Feature> found = sizes;
  const size_t count = std::min(sizes.size(), kMaxFactors);
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = i; j < count; ++j) {
      Feature product{sizes[i].formula * sizes[j].formula, sizes[i].values};
      bool overflows = false;
      for (size_t s = 0; s < product.values.size(); ++s) {
        overflows |=
            __builtin_mul_overflow(sizes[i].values[s], sizes[j].values[s], &product.values[s]);
      }
      if (!overflows) found.push_back(std::move(product));
    }
  }
  for (size_t i = 0; i < count; ++i) {
    for (const int64_t divisor : kDivisors) {
      for (const int64_t extra : {int64_t{0}, divisor - 1}) {
        Feature& rounded = found.emplace_back(
            Feature{floor_div(sizes[i].formula + extra, divisor), sizes[i].values});
        for (int64_t& value : rounded.values) value = (value + extra) / divisor;
      }
    }
  }
  return found;
}

/// Any two points lie on a line, so two are believed only for `slope * x` and, if `shifted`, for
/// `x + offset`.
std::optional<Expr> line(const Feature& feature, const std::vector<int64_t>& sizes, bool shifted) {
  std::map<int64_t, int64_t> points;
  for (size_t s = 0; s < sizes.size(); ++s) {
    if (points.emplace(feature.values[s], sizes[s]).first->second != sizes[s]) return std::nullopt;
  }
  const auto [x0, y0] = *points.begin();
  const auto [x1, y1] = *points.rbegin();
  if (x0 == x1 || (y1 - y0) % (x1 - x0) != 0) return std::nullopt;
  const int64_t slope = (y1 - y0) / (x1 - x0);
  const auto off_line = [&, x0 = x0, y0 = y0](const auto& point) {
    return static_cast<__int128>(slope) * (point.first - x0) != point.second - y0;
  };
  if (std::ranges::any_of(points, off_line)) return std::nullopt;
  const bool proportional = static_cast<__int128>(slope) * x0 == y0;
  if (shifted ? points.size() < 3 && (slope != 1 || !feature.formula.as_symbol()) : !proportional) {
    return std::nullopt;
  }
  return slope * (feature.formula - x0) + y0;
}

std::optional<Expr> formula_for(const std::vector<int64_t>& sizes,
                                const std::vector<Feature>& features) {
  if (is_constant(sizes)) return Expr(sizes[0]);
  for (const Feature& feature : features) {
    for (const bool shifted : {false, true}) {
      if (auto formula = line(feature, sizes, shifted)) return formula;
    }
  }
  return std::nullopt;
}

double elements(const StageInputs& inputs) {
  double total = 0;
  for (const auto& shape : inputs.shapes()) {
    total += std::accumulate(shape.begin(), shape.end(), 1.0, [](double product, int64_t size) {
      return product * static_cast<double>(size);
    });
  }
  return total;
}

}  // namespace

std::optional<Case> fit(const Samples& samples) {
  const Payload& last = samples.back().outputs;
  const auto alike = [&](const Sample& sample) { return same_but_sizes(sample.outputs, last); };
  if (!std::ranges::all_of(samples, alike)) return std::nullopt;
  Case fitted{samples.back().inputs.context, {}, last.nesting};
  fitted.plan.stages.resize(2);
  try {
    const std::vector<Feature> features = candidates(add_inputs(samples, fitted.plan));
    auto& outputs = fitted.plan.boundaries.emplace_back();
    for (size_t i = 0; i < last.tensors.size(); ++i) {
      const BoundTensor& seen = last.tensors[i];
      outputs.push_back(
          {cat("output", i), {}, seen.dtype, seen.gradient, seen.gradient, seen.sharding});
      for (size_t d = 0; d < seen.shape.size(); ++d) {
        const auto size = [&](const Sample& sample) { return sample.outputs.tensors[i].shape[d]; };
        std::optional<Expr> formula = formula_for(column(samples, size), features);
        if (!formula) return std::nullopt;
        outputs.back().shape.push_back(std::move(*formula));
      }
    }
  } catch (const Error&) {
    return std::nullopt;  // A coefficient overflowed.
  }
  return fitted;
}

Payload upper_bound(const Samples& samples) {
  const Payload& last = samples.back().outputs;
  Payload bound = last;
  for (const Sample& sample : samples) {
    if (!same_but_sizes(sample.outputs, last)) continue;
    for (size_t i = 0; i < last.tensors.size(); ++i) {
      for (size_t d = 0; d < last.tensors[i].shape.size(); ++d) {
        const int64_t size = sample.outputs.tensors[i].shape[d];
        if (size == last.tensors[i].shape[d]) continue;
        const int64_t larger = std::max(size, last.tensors[i].shape[d]);
        bound.tensors[i].shape[d] = std::max(bound.tensors[i].shape[d], larger + larger / 4 + 1);
      }
    }
  }
  return bound;
}

bool exceeds(const StageInputs& inputs, const Samples& samples) {
  const double size = elements(inputs);
  return std::none_of(samples.rbegin(), samples.rend(),
                      [&](const Sample& seen) { return 1.1 * elements(seen.inputs) >= size; });
}

}  // namespace preshape
