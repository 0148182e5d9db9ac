#pragma once

#include <c10/core/Scalar.h>

#include <functional>
#include <string_view>
#include <vector>

namespace preshape::pp {

using PythonOperator = std::function<c10::Scalar(const std::vector<c10::Scalar>&)>;

/// The arithmetic that an exported graph does on sizes, such as "_operator.floordiv" or
/// "torch.sym_max", with Python's meaning. Empty for any other target.
PythonOperator find_python_operator(std::string_view target);

}  // namespace preshape::pp
