#pragma once

#include <nlohmann/json_fwd.hpp>

namespace preshape {

template <typename Value, typename = void>
struct JsonConverter;

/// For small documents: plans, cache entries, messages and reports. Objects keep their order, so
/// output is deterministic. Whatever fails throws Error.
using Json = nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, int64_t,
                                  uint64_t, double, std::allocator, JsonConverter>;

}  // namespace preshape
