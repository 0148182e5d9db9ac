// The control links for Python. preshape/_core/links.py is the other side.
#include "plugin/ops/link_ops.h"

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "plugin/ops/operator.h"
#include "shape_infer/support/json.h"

namespace preshape::ops {

Handles<ControlNetwork>& networks() {
  static auto* const all = new Handles<ControlNetwork>;
  return *all;
}

namespace {

using Seconds = std::chrono::duration<double>;

int64_t links_open(const std::vector<int64_t>& members, int64_t rank, double timeout) {
  return networks().add(std::make_shared<ControlNetwork>(members, rank, timeout));
}

/// Returns the name of the next call to make on the Store, or an empty one at the end.
std::tuple<std::string, std::string, std::string> links_store_call(int64_t handle, bool replied,
                                                                   const std::string& reply) {
  constexpr std::array kNames = {"set", "append", "increment", "peek", "delete"};
  static_assert(kNames.size() == static_cast<size_t>(StoreCall::Op::kDelete) + 1);
  auto call = networks().at(handle)->next_call(replied ? StoreReply(reply) : std::nullopt);
  if (!call) return {};
  return {kNames.at(static_cast<size_t>(call->op)), std::move(call->key), std::move(call->value)};
}

int64_t links_await(int64_t handle, double seconds) {
  return networks().at(handle)->await_links(Seconds(seconds)) ? 1 : 0;
}

std::string links_failure(int64_t handle, double seconds) {
  return networks().at(handle)->links().failure(Seconds(seconds));
}

std::string links_exchange(int64_t handle, const std::string& text, double seconds) {
  return one_line(exchange(networks().at(handle)->links(), text, "agreement", seconds));
}

void links_abort(int64_t handle, const std::string& reason) {
  networks().at(handle)->links().abort(reason);
}

void links_lose_store(int64_t handle, const std::string& reason) {
  networks().at(handle)->lose_store(reason);
}

void links_close(int64_t handle) { networks().at(handle)->close(); }
void links_release(int64_t handle) { networks().remove(handle); }

}  // namespace

PRESHAPE_OP(links_open, "(int[] members, int rank, float timeout) -> int")
PRESHAPE_OP(links_store_call, "(int links, bool replied, str reply) -> (str, str, str)")
PRESHAPE_OP(links_await, "(int links, float seconds) -> int")
PRESHAPE_OP(links_failure, "(int links, float seconds) -> str")
PRESHAPE_OP(links_exchange, "(int links, str text, float seconds) -> str")
PRESHAPE_OP(links_abort, "(int links, str reason) -> ()")
PRESHAPE_OP(links_lose_store, "(int links, str reason) -> ()")
PRESHAPE_OP(links_close, "(int links) -> ()")
PRESHAPE_OP(links_release, "(int links) -> ()")

}  // namespace preshape::ops
