// GPUs, as data.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

/// Cards that share a plan. They agree in how much shared memory they have, and in whether three products on
/// tensor cores beat one on the FMA units.
enum class GpuFamily : uint8_t { DataCenter, Desktop, Turing };

constexpr std::array kGpuFamilies = {GpuFamily::DataCenter, GpuFamily::Desktop, GpuFamily::Turing};

/// A common card, by the figures of its data sheet.
struct GpuCard {
  const char* name;
  int architecture;  ///< 80 for sm_80; 0 outside CUDA.
  GpuFamily family;
  int multiprocessors;
  double clocksPerSecond, memoryBytesPerSecond;
  int64_t cacheBytes;  ///< The L2.

  // For one multiprocessor.
  int64_t sharedBytes;  ///< The most that a block may have.
  int residentThreads;
  int fmasPerClock;
  int halfProductsPerClock;  ///< Through `mma.sync` with f32 sums.
};

/// What one plan is made for. Limits are the least among its architectures, and an estimate is the mean over
/// their cards.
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

/// For names such as "sm_80" or "rtx4090". With none, for every GPU from `oldest` on that such a host can
/// have.
GpuSpec cudaSpec(const std::vector<std::string>& names, int oldest, bool isArmHost);
/// The part of `all` that one family has, if any.
std::optional<GpuSpec> familyIn(const GpuSpec& all, GpuFamily family);
GpuSpec openClSpec();
GpuSpec adrenoSpec();

std::string smName(int architecture);

}  // namespace kiln
