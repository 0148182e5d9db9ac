#include "shape_infer/rules/registry.h"

#include <stdexcept>
#include <utility>

#include "shape_infer/support/text.h"

namespace preshape::rules {
namespace {

std::string_view take_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text = trim(text.substr(word.size()));
  return word;
}

bool writes_to_out(std::string_view overload) {
  return overload == "out" || overload.ends_with("_out") || overload.starts_with("values") ||
         overload == "dim_values" || overload == "dim_max" || overload == "dim_min";
}

}  // namespace

Registry::Registry() {
  const std::pair<std::string_view, void (*)(Registry&)> families[] = {
      {"Pointwise", add_pointwise},
      {"Reductions, scans and sorting", add_reductions},
      {"Views", add_views},
      {"Joining, splitting and repeating", add_joins},
      {"Indexing", add_indexing},
      {"Data-dependent sizes", add_selections},
      {"Factories and conversions", add_factories},
      {"Matrix products", add_products},
      {"Contractions", add_contractions},
      {"Attention", add_attention},
      {"Convolution and pooling", add_windows},
      {"Padding and resampling", add_resampling},
      {"Fourier transforms", add_fourier},
      {"Normalisation, dropout and recurrent layers", add_layers},
      {"Losses and distances", add_losses},
      {"Gradients", add_gradients},
      {"Sizes, scalars and assertions", add_scalars},
  };
  operators_.reserve(1024);
  for (const auto& [family, add_family] : families) {
    family_ = family;
    add_family(*this);
  }
  add_autocast(*this);
}

const Registry& Registry::instance() {
  static const Registry registry;
  return registry;
}

void Registry::add(std::string_view names, Rule rule, Gradient gradient) {
  while (!names.empty()) {
    const std::string_view name = take_word(names);
    if (!operators_.emplace(name, Operator{rule, gradient, family_}).second) {
      throw std::logic_error(cat(name, " has two rules"));
    }
  }
}

void Registry::autocast(std::string_view names, Cast Operator::* device, Cast cast) {
  while (!names.empty()) {
    const std::string_view name = take_word(names);
    const auto found = operators_.find(name);
    if (found == operators_.end()) throw std::logic_error(cat(name, " has no rule"));
    found->second.*device = cast;
  }
}

Target Registry::find(std::string_view target) const {
  Target result{.name = target};
  const bool aten = target.starts_with("aten.");
  if (aten) {
    target.remove_prefix(5);
    const size_t dot = target.find('.');
    result.name = target.substr(0, dot);
    result.overload = dot == std::string_view::npos ? "default" : target.substr(dot + 1);
    result.in_place =
        result.name.ends_with("__") ? result.name.starts_with("__i") : result.name.ends_with('_');
  }
  auto found = operators_.find(result.name);
  if (found != operators_.end()) {
    // squeeze_, detach_ and their like write no data, and later nodes use their result.
    const Gradient gradient = found->second.gradient;
    if (gradient == Gradient::kView || gradient == Gradient::kNever) result.in_place = false;
  } else if (result.in_place) {
    result.name.remove_suffix(1);
    found = operators_.find(result.name);
  }

  if (found != operators_.end() && !writes_to_out(result.overload)) result.entry = &found->second;
  return result;
}

}  // namespace preshape::rules
