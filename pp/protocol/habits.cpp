#include "pp/protocol/habits.h"

#include "shape_infer/support/error.h"

namespace preshape {
namespace {

Json lists_json(const Shapes& lists) {
  Json::Array items;
  for (const auto& list : lists) items.push_back(Json::array_of(list));
  return items;
}

Shapes lists_from_json(const Json& json) {
  Shapes lists;
  for (const Json& item : json.array()) lists.push_back(item.integers());
  return lists;
}

}  // namespace

// Integers that could have been positions within the tensors may lie beyond smaller ones.
bool Habit::is_valid_for(const Signature& received) const {
  if (ranges.size() != received.size() || shapes.size() != received.size()) return false;
  for (size_t i = 0; i < received.size(); ++i) {
    const std::vector<int64_t>& shape = received[i].shape;
    if (shape.size() != shapes[i].size()) return false;
    double elements = 1;
    for (size_t d = 0; d < shape.size(); ++d) {
      elements *= static_cast<double>(shapes[i][d]);
      for (const auto& [least, greatest] : ranges) {
        const bool outside = least > 0 ? least >= shape[d] : least < -shape[d];
        const bool position =
            static_cast<double>(greatest) <= elements && static_cast<double>(least) >= -elements;
        if (shape[d] < shapes[i][d] && outside && position) return false;
      }
    }
  }
  return true;
}

std::string layout_of(const StageInputs& inputs) {
  std::string text;
  for (int64_t i = 0; i < std::ssize(inputs.tensors) - inputs.integers; ++i) {
    const BoundTensor& tensor = inputs.tensors[i];
    text.append("|").append(tensor.name).append(" ").append(dtype_name(tensor.dtype));
    text.append("/").append(std::to_string(tensor.shape.size()));
  }
  return text;
}

bool holds_integers(const BoundTensor& tensor) {
  return !is_differentiable(tensor.dtype) && tensor.dtype != DType::kBool;
}

Json to_json(const Habits& habits) {
  Json::Array items;
  for (const auto& [layout, habit] : habits) {
    Shapes ranges;
    for (const auto& [least, greatest] : habit.ranges) ranges.push_back({least, greatest});
    items.emplace_back(Json::Object{{"layout", layout},
                                    {"varying", lists_json(habit.varying)},
                                    {"shapes", lists_json(habit.shapes)},
                                    {"ranges", lists_json(ranges)}});
  }
  return items;
}

Habits habits_from_json(const Json& json) {
  Habits habits;
  for (const Json& item : json.array()) {
    Habit& habit = habits[item.at("layout").string()];
    habit = {lists_from_json(item.at("varying")), lists_from_json(item.at("shapes"))};
    for (const auto& ends : lists_from_json(item.at("ranges"))) {
      if (ends.size() != 2) throw Error("a range of values must have two ends");
      habit.ranges.push_back({ends[0], ends[1]});
    }
  }
  return habits;
}

}  // namespace preshape
