#pragma once

#include <string_view>

namespace kiln::cuda {

/// Starts every CUDA source, and holds all of its inline PTX.
extern const std::string_view kPrelude;

}  // namespace kiln::cuda
