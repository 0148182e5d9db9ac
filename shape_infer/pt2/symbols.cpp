#include "shape_infer/pt2/symbols.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "shape_infer/plan/plan.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/log.h"
#include "shape_infer/support/text.h"

namespace preshape::pt2 {
namespace {

constexpr int64_t kStrided = 7;
constexpr size_t kMaxGuards = 10000;

/// As torch.export spells a placeholder.
std::string identifier(std::string_view name) {
  std::string text;
  for (const unsigned char c : name) {
    text += c < 0x80 && std::isalnum(c) != 0 ? static_cast<char>(std::tolower(c)) : '_';
  }
  return is_symbol_name(text) ? text : cat('_', text);
}

bool take(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

std::string_view take_until(std::string_view& text, std::string_view ends) {
  const std::string_view taken = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(taken.size());
  return taken;
}

/// Takes the keys of a source such as ['batch'].mask[0], up to the call that ends it.
std::vector<std::string> take_path(std::string_view& code) {
  std::vector<std::string> path;
  while (!code.starts_with(".size()")) {
    if (take(code, "['")) {
      path.emplace_back(take_until(code, "'"));
      take(code, "']");
    } else if (take(code, "[") || take(code, ".")) {
      path.emplace_back(take_until(code, "[]. ()"));
      take(code, "]");
    } else {
      break;
    }
  }
  return path;
}

size_t index_of(std::string_view digits) {
  size_t index = SIZE_MAX;
  std::from_chars(digits.begin(), digits.end(), index);
  return index;
}

}  // namespace

void Symbols::add_input(std::string_view name, std::optional<Element> sizes) {
  Input& input = inputs_.emplace_back(Input{std::string(name)});
  if (!sizes) return;
  for (const Element size : items(*sizes)) {
    if (input.shape.size() == kMaxRank) throw Error(cat("the limit is ", kMaxRank, " dimensions"));
    const auto [tag, content] = choice(size);
    if (tag == "as_int") {
      input.shape.emplace_back(integer_of(content));
      continue;
    }
    const Expr traced = Expr::parse(text_of(at(content, "expr_str")));
    std::set<std::string> fresh;
    traced.collect_symbols(fresh);
    std::erase_if(fresh, [this](const std::string& symbol) { return renamed_.contains(symbol); });
    if (!fresh.empty()) {
      const auto hint = find(content, "hint");
      const auto value =
          hint ? solve(traced, *fresh.begin(), integer_of(choice(*hint).second)) : std::nullopt;
      if (fresh.size() > 1 || !value) {
        throw Error(cat("the size ", traced, " of the input ", printable(name),
                        " has no traced value, or does not determine its symbols"));
      }
      std::string readable =
          cat(identifier(name), "_dim", input.shape.size(), traced.as_symbol() ? "" : "_root");
      while (hints_.contains(readable)) readable += '_';
      hints_[readable] = value->substitute(renamed_).evaluate(hints_);
      renamed_[*fresh.begin()] = Expr::symbol(readable);
    }
    input.shape.push_back(traced.substitute(renamed_));
  }
}

Type Symbols::integer(Element sym_int) {
  const auto [tag, content] = choice(sym_int);
  if (tag == "as_int") return Expr(integer_of(content));
  const std::string_view text = text_of(at(content, "expr_str"));
  const auto [entry, added] = parsed_.try_emplace(text);
  try {
    if (added) entry->second = Expr::parse(text).substitute(renamed_);
  } catch (const Error& error) {
    entry->second = Unknown{error.what()};
  }
  return entry->second;
}

Type Symbols::boolean(Element sym_bool) const {
  const auto [tag, content] = choice(sym_bool);
  if (tag == "as_bool") return boolean_of(content) ? all_of({}) : any_of({});
  const std::string_view text = text_of(at(content, "expr_str"));
  try {
    return Condition::parse(text).substitute(renamed_);
  } catch (const Error& error) {
    return Unknown{error.what()};
  }
}

Type Symbols::tensor(Element meta) {
  const auto dtype = dtype_of(at(meta, "dtype"));
  if (!dtype) return Unknown{"its dtype is not supported"};
  if (integer_of(at(meta, "layout")) != kStrided) return Unknown{"its layout is not strided"};
  TensorType type{{},
                  *dtype,
                  boolean_of(at(meta, "requires_grad")) && is_differentiable(*dtype),
                  std::string(text_of(at(at(meta, "device"), "type")))};
  const simdjson::dom::array sizes = items(at(meta, "sizes"));
  if (sizes.size() > kMaxRank) throw Error(cat("the limit is ", kMaxRank, " dimensions"));
  type.shape.reserve(sizes.size());
  for (const Element item : sizes) {
    Type size = integer(item);
    auto* value = std::get_if<Expr>(&size);
    if (value == nullptr) return size;
    if (value->constant() && value->offset() < 0) throw Error("a tensor has a negative size");
    type.shape.push_back(std::move(*value));
  }
  return type;
}

const Symbols::Input* Symbols::input_at(const std::vector<std::string>& path) const {
  if (path.size() == 2 && path[0] == "flat_args") {
    return index_of(path[1]) < inputs_.size() ? &inputs_[index_of(path[1])] : nullptr;
  }
  // A placeholder is named after its path, less the name of a **kwargs parameter.
  for (size_t skip = 0; skip < std::min<size_t>(path.size(), 2); ++skip) {
    const std::string name = identifier(join(std::span(path).subspan(skip), "_"));
    const auto found = std::ranges::find(inputs_, name, &Input::name);
    if (found != inputs_.end()) return &*found;
  }
  return nullptr;
}

void Symbols::assume_guard(std::string_view code, Facts& facts) const {
  // Guards on layout say nothing about shapes.
  for (const char* layout : {".stride()", ".storage_offset()"}) {
    if (code.find(layout) != std::string_view::npos) return;
  }
  std::string formula;
  std::set<std::string> involved;
  std::string_view rest = code;
  for (size_t start = 0; (start = rest.find("L[")) != std::string_view::npos;) {
    formula += rest.substr(0, start);
    rest.remove_prefix(start + 1);
    const Input* input = input_at(take_path(rest));
    const size_t dim = take(rest, ".size()[") ? index_of(take_until(rest, "]")) : SIZE_MAX;
    if (input != nullptr && dim < input->shape.size() && take(rest, "]")) {
      formula += cat('(', input->shape[dim], ')');
      input->shape[dim].collect_symbols(involved);
    } else {
      formula += '?';
      for (const auto& [name, hint] : hints_) involved.insert(name);
    }
  }
  try {
    const Condition condition = Condition::parse(cat(formula, rest));
    if (condition.evaluate(hints_)) {
      facts.assume(condition);
      return;
    }
  } catch (const Error& error) {
    log::debug(error.what());
  }
  const size_t known = facts.assumed().size();
  for (const std::string& name : involved) facts.assume(eq(Expr::symbol(name), hints_.at(name)));
  if (facts.assumed().size() == known) return;
  log::warn(cat("the plan holds only for the traced ", join(involved),
                ", because it cannot express the model's guard ", printable(code.substr(0, 200))));
}

Facts Symbols::facts(Element program) const {
  Facts facts;
  for (const auto& [name, hint] : hints_) facts.declare(name, {1, std::nullopt}, hint);
  std::vector<Condition> derived;
  for (const auto [key, bounds] : fields(at(program, "range_constraints"))) {
    Range range;
    if (const auto low = find(bounds, "min_val")) range.min = integer_of(*low);
    if (const auto high = find(bounds, "max_val")) range.max = integer_of(*high);
    if (range.max && range.min > range.max) throw Error("a symbol's range is empty");
    Expr value;
    try {
      value = Expr::parse(key).substitute(renamed_);
    } catch (const Error&) {
      continue;
    }
    const auto hint = facts.hint(value);
    // The tracer assumes sizes of at least 2, but PyTorch runs the exported module at size 1 too.
    if (hint && range.min <= 2) range.min = std::min<int64_t>(*hint, 1);
    if (const auto name = value.as_symbol()) {
      facts.declare(std::string(*name), range, hint);
    } else if (hint) {
      derived.push_back(le(*range.min, value));
      if (range.max) derived.push_back(le(value, *range.max));
    }
  }
  facts.assume(all_of(std::move(derived)));
  if (const auto guards = find(program, "guards_code")) {
    if (items(*guards).size() > kMaxGuards)
      throw Error(cat("the limit is ", kMaxGuards, " guards"));
    for (const Element guard : items(*guards)) assume_guard(text_of(guard), facts);
  }
  return facts;
}

}  // namespace preshape::pt2
