#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "shape_infer/rules/common.h"

namespace preshape::rules {
namespace {

void tensordot(Call& call) {
  const Shape& left = call.tensor(0).shape;
  const Shape& right = call.tensor(1).shape;
  const std::vector<int64_t> left_dims = call.integers(2);
  const std::vector<int64_t> right_dims = call.integers(3);
  call.check(left_dims.size() == right_dims.size(), "as many dimensions of each tensor");
  Expr work = 2;
  for (size_t i = 0; i < left_dims.size(); ++i) {
    work = work * broadcast(call, size_at(left, call.wrap(left_dims[i], left.size())),
                            size_at(right, call.wrap(right_dims[i], right.size())));
  }
  Shape shape;
  for (const int side : {0, 1}) {
    const Shape& sizes = side == 0 ? left : right;
    const std::vector<bool> contracted = chosen_dims(call, side + 2, sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (!contracted[i]) shape.push_back(sizes[i]);
    }
  }
  if (call.is_autocast() && call.tensor(0).device == "cpu" && product(shape).constant() == 1) {
    Call::refuse("its dtype under autocast depends on the kernel chosen");
  }
  call.set_work(work);
  call.give(std::move(shape), same_dtype(call, {0, 1}));
}

void einsum(Call& call) {
  constexpr std::string_view kNeeds = "an equation that fits its operands";
  std::string equation(call.text(0));
  std::erase(equation, ' ');
  for (size_t at = 0; (at = equation.find("...", at)) != std::string::npos; ++at) {
    equation.replace(at, 3, ".");
  }
  const size_t arrow = equation.find("->");
  const std::string terms = equation.substr(0, arrow) + ',';
  const std::vector<const TensorType*> operands = call.tensors(1);
  call.check(std::cmp_equal(std::count(terms.begin(), terms.end(), ','), operands.size()), kNeeds);

  std::map<char, Expr> sizes;
  Shape ellipsis;
  DType dtype = operands[0]->dtype;
  size_t start = 0;
  for (const TensorType* operand : operands) {
    const std::string term = terms.substr(start, terms.find(',', start) - start);
    start += term.size() + 1;
    const Shape& shape = operand->shape;
    const auto dots = std::count(term.begin(), term.end(), '.');
    call.check(
        dots == 0 ? term.size() == shape.size() : dots == 1 && term.size() <= shape.size() + 1,
        kNeeds);
    size_t dim = 0;
    for (const char label : term) {
      if (label == '.') {
        const size_t end = dim + shape.size() + 1 - term.size();
        ellipsis = broadcast(call, ellipsis, part(shape, dim, end));
        dim = end;
        continue;
      }
      call.check(std::isalpha(static_cast<unsigned char>(label)) != 0, kNeeds);
      Expr& size = sizes.try_emplace(label, 1).first->second;
      size = broadcast(call, size, shape[dim++]);
    }
    dtype = promote(call, dtype, operand->dtype);
  }

  std::string output = arrow == std::string::npos ? "." : equation.substr(arrow + 2);
  for (const auto& [label, size] : sizes) {
    if (arrow == std::string::npos && std::count(terms.begin(), terms.end(), label) == 1) {
      output += label;
    }
  }
  Shape shape;
  for (const char label : output) {
    call.check(label == '.' || sizes.contains(label), kNeeds);
    shape = concat(shape, label == '.' ? ellipsis : Shape{sizes[label]});
    sizes.erase(label);
  }
  Expr work = 2;
  for (const auto& [label, size] : sizes) work = work * size;
  call.set_work(work);
  // Only a matrix product keeps a small integer dtype, and only it is autocast on the CPU.
  const bool one_product =
      operands.size() == 2 && work.constant() != 2 &&
      std::all_of(sizes.begin(), sizes.end(), [&](const auto& entry) {
        const size_t comma = terms.find(',');
        return terms.find(entry.first) < comma && terms.rfind(entry.first) > comma;
      });
  if (!one_product && !sizes.empty() && is_integral(dtype) && dtype != DType::kInt64) {
    Call::refuse("its dtype depends on the order of its sums");
  }
  if (!one_product && operands[0]->device == "cpu" && call.is_autocast()) {
    if (operands.size() > 1 && !sizes.empty())
      Call::refuse("its dtype depends on the order of its sums");
    call.set_autocast({}, dtype);
    return einsum(call);
  }
  call.give(std::move(shape), dtype);
}

}  // namespace

void add_contractions(Registry& registry) {
  registry.add("tensordot", tensordot);
  registry.add("einsum", einsum);
}

}  // namespace preshape::rules
