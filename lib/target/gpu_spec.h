// GPUs, as data.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kiln {

/// A common card of one architecture. Its figures are those of data sheets, and none is measured.
struct GpuCard {
  const char* name;
  int architecture;  ///< 80 for sm_80; 0 outside CUDA.
  int multiprocessors;
  double clocksPerSecond, memoryBytesPerSecond;
  int64_t cacheBytes;  ///< The L2.

  // For one multiprocessor.
  int64_t sharedBytes;  ///< The most that a block may have.
  int residentThreads;
  int fmasPerClock;
  int halfProductsPerClock;  ///< Through `mma.sync` with f32 sums.
};

/// A module has one plan for all of its architectures. So limits are the least among them, and an estimate
/// is the mean over their cards.
struct GpuSpec {
  std::vector<int> architectures;  ///< CUDA: 80 for sm_80; ascending.
  bool areArchitecturesNamed = false;
  std::vector<GpuCard> cards;
  int multiprocessors = 0;  ///< Of the largest card, which a grid should fill.
  int maxThreadsPerBlock = 0;
  int64_t sharedBytes = 0;
  /// In texels; 0 if tensors stay out of images. A GPU that wants images is also slow at barriers.
  int64_t longestImageSide = 0;

  bool prefersTextures() const { return longestImageSide > 0; }
  /// Whether `cp.async` pays. An older architecture in the same module copies at once instead.
  bool hasAsyncCopies() const { return !architectures.empty() && architectures.back() >= 80; }
};

/// For names such as "sm_80". With none, for every GPU from `oldest` on that such a host can have.
GpuSpec cudaSpec(std::vector<std::string> names, int oldest, bool isArmHost);
GpuSpec openClSpec();
GpuSpec adrenoSpec();

std::string smName(int architecture);

}  // namespace kiln
