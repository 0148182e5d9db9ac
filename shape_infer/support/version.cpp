#include "shape_infer/support/version.h"

namespace preshape {

std::string_view version() { return PRESHAPE_VERSION; }

std::string_view engine_digest() { return PRESHAPE_ENGINE_DIGEST; }

}  // namespace preshape
