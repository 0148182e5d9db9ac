#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <string>

#include "shape_infer/support/error.h"

namespace preshape {

inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace preshape

/// Expects `expression` to throw preshape::Error with `text` in its message.
#define EXPECT_ERROR(expression, text) \
  EXPECT_THAT(::preshape::error_of([&] { (void)(expression); }), ::testing::HasSubstr(text))
