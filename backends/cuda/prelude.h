#pragma once

#include <string_view>

namespace kiln::cuda {

/// Starts every CUDA source, and holds all of its inline PTX. test/cuda_sim/prelude.h stands in for it.
extern const std::string_view kPrelude;

}  // namespace kiln::cuda
