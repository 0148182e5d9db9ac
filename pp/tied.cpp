#include "pp/tied.h"

#include <algorithm>
#include <set>

#include "pp/protocol/link/control_links.h"
#include "shape_infer/support/error.h"
#include "shape_infer/support/text.h"

namespace preshape::pp {

TiedWeights::TiedWeights(const std::vector<TiedParameter>& tied, const Stage& stage, int rank)
    : rank_(rank) {
  for (const TiedParameter& item : tied) {
    const std::set<int64_t> stages(item.stages.begin(), item.stages.end());
    if (!stages.contains(rank)) continue;
    const auto name = std::ranges::find_if(
        item.names, [&](const std::string& each) { return stage.parameters.contains(each); });
    if (name == item.names.end()) {
      throw Error(cat("the plan ties ", printable(join(item.names, " and ")), " across stages, ",
                      "but stage ", rank, " has no parameter of such a name"));
    }
    copies_.push_back({item.names[0], {stages.begin(), stages.end()}, stage.parameters.at(*name)});
  }
}

std::string TiedWeights::Copy::description() const {
  const BoundTensor type = signature_of({parameter})[0];
  return cat(name, type.requires_grad ? ", trainable " : ", frozen ", describe(type));
}

void TiedWeights::announce(Group& group) const {
  for (const Copy& copy : copies_) {
    for (const int64_t peer : copy.stages) {
      if (peer != rank_) group.control()->send(peer, {Subject::kTie}, copy.description());
    }
  }
}

void TiedWeights::compare(Group& group) const {
  for (const Copy& copy : copies_) {
    for (const int64_t peer : copy.stages) {
      if (peer == rank_) continue;
      const std::string theirs = receive(*group.control(), peer, {Subject::kTie},
                                         "word of a tied parameter", group.timeout_seconds());
      if (theirs == copy.description()) continue;
      throw Error(cat("rank ", std::min<int64_t>(rank_, peer), " has the tied parameter ",
                      printable(rank_ < peer ? copy.description() : theirs), ", but rank ",
                      std::max<int64_t>(rank_, peer), " does not"));
    }
  }
}

std::vector<Transfer> TiedWeights::links() const {
  std::vector<Transfer> links;
  for (const Copy& copy : copies_) {
    const int64_t first = copy.stages[0];
    for (const int64_t other : copy.stages) {
      if (other == first || (rank_ != first && rank_ != other)) continue;
      const int64_t peer = rank_ == first ? other : first;
      links.push_back({peer, rank_ == first});
      links.push_back({peer, rank_ != first});
    }
  }
  return links;
}

void TiedWeights::begin_step() {
  for (Copy& copy : copies_) {
    if (copy.parameter.requires_grad()) {
      copy.earlier = std::exchange(copy.parameter.mutable_grad(), at::Tensor());
    }
  }
}

void TiedWeights::sum(Group& group) {
  for (Copy& copy : copies_) {
    if (!copy.earlier) continue;
    const at::Tensor weight = copy.parameter.detach();
    at::Tensor& gradient = copy.parameter.mutable_grad();
    const at::Tensor total =
        gradient.defined() ? gradient.to_dense().contiguous() : weight.new_zeros(weight.sizes());
    const auto first = static_cast<int>(copy.stages[0]);
    if (rank_ == first) {
      const at::Tensor part = weight.new_empty(weight.sizes());
      for (size_t i = 1; i < copy.stages.size(); ++i) {
        group.receive(bytes_of(part), static_cast<int>(copy.stages[i]))();
        total.add_(part);
      }
      for (size_t i = 1; i < copy.stages.size(); ++i) {
        group.send(bytes_of(total), static_cast<int>(copy.stages[i]))();
      }
    } else {
      group.send(bytes_of(total), first)();
      group.receive(bytes_of(total), first)();
    }
    gradient = copy.earlier->defined() ? copy.earlier->add_(total) : total;
    copy.earlier.reset();
  }
}

void TiedWeights::restore() {
  for (Copy& copy : copies_) {
    if (copy.earlier) copy.parameter.mutable_grad() = *std::exchange(copy.earlier, std::nullopt);
  }
}

}  // namespace preshape::pp
