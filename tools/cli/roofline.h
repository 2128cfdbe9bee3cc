// The limits of the machine that runs a benchmark, and how near to them a kernel comes.
#pragma once

#include "lib/module/module_info.h"

namespace kiln::cli {

/// In billions a second.
struct Roofline {
  double flops = 0;        ///< Of multiplications and additions in f32.
  double memoryBytes = 0;  ///< Read and written by a copy that is too large for the caches.
  double cacheBytes = 0;   ///< The same for a copy that fits.

  static Roofline measure(int threads);

  /// The least time for one run of the kernel: that of its multiplications, or of moving its tensors once.
  double leastMs(const KernelInfo& kernel) const;
};

}  // namespace kiln::cli
