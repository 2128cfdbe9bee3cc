#include "lib/target/gpu_spec.h"

#include <algorithm>
#include <array>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr int64_t kKiB = 1 << 10, kMiB = 1 << 20;

// From Hopper on, `mma.sync` reaches about 60% of the data-centre cards' peak, which needs newer
// instructions.
constexpr std::array<GpuCard, 11> kCudaCards = {{
    {"T4", 75, 40, 1.59e9, 320e9, 4 * kMiB, 64 * kKiB, 1024, 64, 512},
    {"A100", 80, 108, 1.41e9, 1555e9, 40 * kMiB, 163 * kKiB, 2048, 64, 1024},
    {"RTX 3090", 86, 82, 1.70e9, 936e9, 6 * kMiB, 99 * kKiB, 1536, 128, 256},
    {"Jetson AGX Orin", 87, 16, 1.30e9, 205e9, 4 * kMiB, 163 * kKiB, 1536, 128, 1024},
    {"L4", 89, 58, 2.04e9, 300e9, 48 * kMiB, 99 * kKiB, 1536, 128, 512},
    {"H100", 90, 132, 1.98e9, 3350e9, 50 * kMiB, 227 * kKiB, 2048, 128, 1280},
    {"B200", 100, 148, 1.97e9, 8000e9, 126 * kMiB, 227 * kKiB, 2048, 128, 1280},
    {"B300", 103, 148, 1.97e9, 8000e9, 126 * kMiB, 227 * kKiB, 2048, 128, 1280},
    {"Jetson Thor", 110, 20, 1.57e9, 273e9, 32 * kMiB, 227 * kKiB, 1536, 128, 1280},
    {"RTX 5080", 120, 84, 2.62e9, 960e9, 64 * kMiB, 99 * kKiB, 1536, 128, 256},
    {"GB10", 121, 48, 2.40e9, 273e9, 24 * kMiB, 99 * kKiB, 1536, 128, 512},
}};

GpuSpec specOf(std::vector<GpuCard> cards, int maxThreadsPerBlock) {
  GpuSpec spec{.maxThreadsPerBlock = maxThreadsPerBlock};
  spec.multiprocessors = std::ranges::max(cards, {}, &GpuCard::multiprocessors).multiprocessors;
  spec.sharedBytes = std::ranges::min(cards, {}, &GpuCard::sharedBytes).sharedBytes;
  spec.cards = std::move(cards);
  return spec;
}

/// An OpenCL device is unknown, so this is a guess at a small one, with the limits that nearly all reach.
GpuSpec smallDevice(const char* name, int multiprocessors) {
  return specOf({{name, 0, multiprocessors, 1.6e9, multiprocessors * 16e9, 2 * kMiB, 32 * kKiB, 1024, 64, 0}},
                256);
}

}  // namespace

std::string smName(int architecture) { return fmt::format("sm_{}", architecture); }

GpuSpec cudaSpec(std::vector<std::string> names, int oldest, bool isArmHost) {
  // A cubin serves the later GPUs of its family, but not the Jetsons, which need their own.
  const auto isDefault = [&](int number) {
    const bool isJetson = number == 87 || number == 110;
    return number >= oldest && (isJetson ? isArmHost : number == 75 || number % 10 == 0);
  };
  const bool areNamed = !names.empty();
  std::vector<GpuCard> cards;
  for (const GpuCard& card : kCudaCards) {
    if (areNamed ? std::erase(names, smName(card.architecture)) > 0 : isDefault(card.architecture))
      cards.push_back(card);
  }
  if (!names.empty()) {
    fail("unknown CUDA architecture '{}'; --arch takes a list of {}", names[0],
         join(kCudaCards, ", ", [](const GpuCard& card) { return smName(card.architecture); }));
  }
  GpuSpec spec = specOf(cards, 1024);
  for (const GpuCard& card : cards) spec.architectures.push_back(card.architecture);
  spec.areArchitecturesNamed = areNamed;
  return spec;
}

GpuSpec openClSpec() { return smallDevice("a small OpenCL GPU", 16); }

GpuSpec adrenoSpec() {
  GpuSpec spec = smallDevice("a small Adreno", 4);
  spec.longestImageSide = 8192;  // OpenCL 1.2 promises no more.
  return spec;
}

}  // namespace kiln
