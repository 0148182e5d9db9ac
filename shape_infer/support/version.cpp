#include "shape_infer/support/version.h"

namespace preshape {

std::string_view version() { return PRESHAPE_VERSION; }

}  // namespace preshape
