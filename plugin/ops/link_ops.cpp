// The control links for Python. preshape/_runtime/links.py is the other side.
#include "plugin/ops/link_ops.h"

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

int64_t links_open(const std::vector<int64_t>& members, int64_t rank, double timeout) {
  return networks().add(std::make_shared<ControlNetwork>(members, rank, timeout));
}

/// The operation is a StoreCall::Op, or -1 at the end.
std::tuple<int64_t, std::string, std::string> links_store_call(int64_t handle, bool replied,
                                                               const std::string& reply) {
  auto call = networks().at(handle)->next_call(replied ? StoreReply(reply) : std::nullopt);
  if (!call) return {-1, "", ""};
  return {static_cast<int64_t>(call->op), std::move(call->key), std::move(call->value)};
}

std::string links_ask(int64_t handle, const std::string& what, const std::string& text,
                      double seconds) {
  const std::shared_ptr<ControlNetwork> network = networks().at(handle);
  ControlLinks& links = network->links();
  const std::chrono::duration<double> patience(seconds);
  if (what == "await") return network->await_links(patience) ? "up" : "";
  if (what == "failure") return links.failure(patience);
  if (what == "exchange") return one_line(exchange(links, text, "agreement", seconds));
  if (what == "abort") {
    links.abort(text);
  } else if (what == "lose store") {
    network->lose_store(text);
  } else if (what == "close") {
    network->close();
  } else if (what == "release") {
    networks().remove(handle);
  } else {
    throw Error("the control links have no such request");
  }
  return "";
}

}  // namespace

PRESHAPE_OP(links_open, "(int[] members, int rank, float timeout) -> int")
PRESHAPE_OP(links_store_call, "(int links, bool replied, str reply) -> (int, str, str)")
PRESHAPE_OP(links_ask, "(int links, str what, str text, float seconds) -> str")

}  // namespace preshape::ops
