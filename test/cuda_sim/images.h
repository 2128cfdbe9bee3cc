// The code that a module hands to the driver.
#pragma once

#include <string_view>

namespace kiln::sim {

struct Image {
  bool isCubin;
  std::string_view ptx;
};

/// Machine code cannot run here. So a cubin must lie in a loaded Kiln module, which also holds the PTX that
/// it was assembled from.
Image identify(const void* image);

}  // namespace kiln::sim
