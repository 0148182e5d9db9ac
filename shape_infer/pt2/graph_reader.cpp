#include "shape_infer/pt2/graph_reader.h"

#include <array>

#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pt2 {
namespace {

constexpr size_t kMaxModuleDepth = 256;
constexpr size_t kMaxModuleName = 16384;
constexpr int64_t kKeyword = 2;
constexpr size_t npos = std::string_view::npos;

/// The name in "key,name,class". Commas inside parentheses belong to a field.
std::string module_name(std::string_view entry) {
  if (entry.size() > kMaxModuleName) {
    throw Error(cat("a module's name is longer than ", kMaxModuleName, " bytes"));
  }
  size_t start = 0;
  for (int depth = 0; start < entry.size() && (entry[start] != ',' || depth > 0); ++start) {
    depth += entry[start] == '(' ? 1 : entry[start] == ')' ? -1 : 0;
  }
  const size_t end = entry.rfind(',');
  if (end == npos || end <= start) return {};
  std::string name(entry.substr(start + 1, end - start - 1));
  // A loop over `self.layers[:n]` is traced as layers.slice(None, n, None)._modules.0.
  constexpr std::string_view kSliceEnd = ", None)._modules.";
  for (size_t slice = 0; (slice = name.find("slice(None, ", slice)) != npos;) {
    const size_t stop = name.find(kSliceEnd, slice);
    if (stop == npos) break;
    name.erase(slice, stop + kSliceEnd.size() - slice);
  }
  return name;
}

/// "modeling_llama.py:184": the innermost frame that is not PyTorch's own.
std::string source_line(std::string_view trace) {
  constexpr std::string_view kLine = "\", line ";
  for (size_t end = trace.rfind(kLine); end != npos; end = trace.rfind(kLine)) {
    const std::string_view after = trace.substr(end + kLine.size());
    trace = trace.substr(0, end);
    const std::string_view path = trace.substr(trace.rfind('"') + 1);
    if (path.find("/torch/") != npos) continue;
    return cat(path.substr(path.rfind('/') + 1), ':',
               after.substr(0, after.find_first_not_of("0123456789")));
  }
  return {};
}

template <size_t Count>
std::string enum_name(const std::array<const char*, Count>& names, Element code) {
  const auto index = static_cast<uint64_t>(integer_of(code));
  return index < Count ? names[index] : "unknown";
}

/// The tag of the items of a list argument; empty if `tag` is not a list's.
std::string_view item_tag(std::string_view tag) {
  if (tag == "as_nested_tensors") return "as_tensors";
  if (tag == "as_int_lists") return "as_ints";
  if (tag == "as_float_lists") return "as_floats";
  return tag.ends_with('s') ? tag.substr(0, tag.size() - 1) : std::string_view();
}

bool is_union(std::string_view tag) {
  return tag.starts_with("as_sym_") || tag == "as_optional_tensor";
}

}  // namespace

uint32_t Scopes::of(std::string_view stack) {
  if (stack.empty() || stack.starts_with("_empty_nn_module_stack")) return last_;
  if (const auto found = known_.find(stack); found != known_.end()) return last_ = found->second;
  uint32_t scope = 0;
  for (size_t start = 0, depth = 0; start <= stack.size(); ++depth) {
    if (depth == kMaxModuleDepth) throw Error(cat("modules nest deeper than ", kMaxModuleDepth));
    const size_t end = std::min(stack.find(';', start), stack.size());
    const auto [entry, added] = known_.try_emplace(stack.substr(0, end), scope);
    if (std::string name = added ? module_name(stack.substr(start, end - start)) : "";
        !name.empty()) {
      entry->second = static_cast<uint32_t>(scopes_.size());
      const size_t kind = stack.rfind(',', end - 1) + 1;
      scopes_.push_back({std::move(name), scope, std::string(stack.substr(kind, end - kind))});
    }
    scope = entry->second;
    start = end + 1;
  }
  return last_ = scope;
}

ValueId GraphReader::define(std::string_view name) {
  const ValueId id{static_cast<uint32_t>(graph_.values.size())};
  if (!name.empty() && !ids_.emplace(name, id).second) {
    throw Error(cat("the graph defines ", printable(name), " twice"));
  }
  graph_.values.push_back({std::string(name), Unknown{}});
  return id;
}

ValueId GraphReader::use(Element name) const {
  const auto found = ids_.find(text_of(name));
  if (found != ids_.end()) return found->second;
  throw Error(cat("the graph uses ", printable(text_of(name)), " before it defines it"));
}

Argument GraphReader::argument(Element json) {
  const auto [tag, content] = choice(json);
  return argument(tag, content);
}

Argument GraphReader::argument(std::string_view tag, Element content) {
  if (tag == "as_tensor") return {use(at(content, "name"))};
  if (tag == "as_int") return {integer_of(content)};
  if (tag == "as_name") return {use(content)};
  if (tag == "as_none") return {};
  if (tag == "as_bool") return {boolean_of(content)};
  if (tag == "as_float") return {float_of(content)};
  if (tag == "as_string" || tag == "as_operator") return {std::string(text_of(content))};
  if (const std::string_view inner = item_tag(tag); !inner.empty()) {
    Argument::List list;
    list.reserve(items(content).size());
    for (const Element item : items(content)) list.push_back(argument(inner, item));
    return {std::move(list)};
  }
  if (is_union(tag)) return argument(content);
  if (tag == "as_scalar_type") {
    if (const auto dtype = dtype_of(content)) return {*dtype};
    throw Error(cat("the graph uses dtype ", integer_of(content), ", which is not supported"));
  }
  if (tag == "as_device") {
    Device device{std::string(text_of(at(content, "type")))};
    if (const auto index = find(content, "index")) device.index = integer_of(*index);
    return {std::move(device)};
  }
  if (tag == "as_layout") {
    return {enum_name(std::array{"unknown", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr",
                                 "sparse_bsc", "_mkldnn", "strided"},
                      content)};
  }
  if (tag == "as_memory_format") {
    return {enum_name(std::array{"unknown", "contiguous_format", "channels_last",
                                 "channels_last_3d", "preserve_format"},
                      content)};
  }
  if (tag == "as_complex") {
    return {std::complex(float_of(at(content, "real")), float_of(at(content, "imag")))};
  }
  if (tag == "as_graph") return {nested(at(content, "graph"))};
  if (tag == "as_custom_obj") return {std::string(text_of(at(content, "name")))};
  if (tag == "as_string_to_argument") {
    Argument::List list;
    std::vector<std::string> keys;
    for (const auto field : fields(content)) {
      list.push_back(argument(field.value));
      keys.emplace_back(field.key);
    }
    // An empty dictionary has one key with no value, to tell it from an empty list.
    if (keys.empty()) keys.emplace_back();
    return {std::move(list), std::move(keys)};
  }
  throw Error(cat("the graph has an argument of the unknown kind ", printable(tag)));
}

void GraphReader::define_outputs(std::string_view tag, Element content,
                                 std::vector<ValueId>& outputs) {
  if (tag == "as_tensor" || tag == "as_custom_obj") {
    outputs.push_back(define(text_of(at(content, "name"))));
  } else if (tag == "as_name") {
    outputs.push_back(define(text_of(content)));
  } else if (const std::string_view inner = item_tag(tag); !inner.empty()) {
    for (const Element item : items(content)) define_outputs(inner, item, outputs);
  } else if (is_union(tag)) {
    const auto [inner_tag, inner_content] = choice(content);
    define_outputs(inner_tag, inner_content, outputs);
  } else {
    // None or a literal: it keeps its place among the results, and nothing refers to it.
    outputs.push_back(define({}));
    if (tag == "as_int") graph_.values.back().recorded = Expr(integer_of(content));
  }
}

Node GraphReader::node(Element json) {
  std::string_view target = text_of(at(json, "target"));
  if (target.starts_with("torch.ops.")) target.remove_prefix(10);
  Node node{std::string(target)};
  const Element metadata = at(json, "metadata");
  const auto stack = find(metadata, "nn_module_stack");
  node.scope = scopes_.of(stack ? text_of(*stack) : "");
  if (const auto trace = find(metadata, "stack_trace")) node.source = source_line(text_of(*trace));
  const simdjson::dom::array inputs = items(at(json, "inputs"));
  node.arguments.reserve(inputs.size());
  for (const Element input : inputs) {
    const auto kind = find(input, "kind");
    node.arguments.push_back({std::string(text_of(at(input, "name"))), argument(at(input, "arg")),
                              kind && integer_of(*kind) == kKeyword});
  }
  for (const Element output : items(at(json, "outputs"))) {
    const auto [tag, content] = choice(output);
    define_outputs(tag, content, node.outputs);
    node.spread = node.spread || node.outputs.size() > 1 || !item_tag(tag).empty();
  }
  return node;
}

std::shared_ptr<const Graph> GraphReader::nested(Element json) {
  GraphReader reader(symbols_, scopes_);
  for (const Element input : items(at(json, "inputs"))) {
    const auto [tag, content] = choice(input);
    reader.define_outputs(tag, content, reader.graph_.inputs);
  }
  return std::make_shared<const Graph>(reader.read(json));
}

Graph GraphReader::read(Element json) {
  const simdjson::dom::array nodes = items(at(json, "nodes"));
  graph_.nodes.reserve(nodes.size());
  graph_.values.reserve(graph_.values.size() + nodes.size());
  ids_.reserve(ids_.size() + nodes.size());
  for (const Element item : nodes) graph_.nodes.push_back(node(item));
  for (const Element item : items(at(json, "outputs"))) graph_.outputs.push_back(argument(item));
  const auto bare = find(json, "is_single_tensor_return");
  graph_.bare_output = bare && boolean_of(*bare);

  const auto record = [&](std::string_view table, const auto& type_of) {
    const auto entries = find(json, table);
    if (!entries) return;
    for (const auto [name, meta] : fields(*entries)) {
      const auto found = ids_.find(name);
      if (found != ids_.end()) graph_.values[found->second.index].recorded = type_of(meta);
    }
  };
  record("tensor_values", [this](Element meta) { return symbols_.tensor(meta); });
  record("sym_int_values", [this](Element meta) { return symbols_.integer(meta); });
  record("sym_bool_values", [this](Element meta) { return symbols_.boolean(meta); });
  record("sym_float_values", [](Element) { return Type(FloatType{}); });
  return std::move(graph_);
}

}  // namespace preshape::pt2
