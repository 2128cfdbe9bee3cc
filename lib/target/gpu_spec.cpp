#include "lib/target/gpu_spec.h"

#include <algorithm>
#include <array>
#include <set>

#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr int64_t kKiB = 1 << 10, kMiB = 1 << 20;

using enum GpuFamily;

// From Hopper on, `mma.sync` reaches about 60% of the data-centre cards' peak, which needs newer
// instructions.
constexpr std::array<GpuCard, 12> kCudaCards = {{
    {"T4", 75, Turing, 40, 1.59e9, 320e9, 4 * kMiB, 64 * kKiB, 1024, 64, 512},
    {"A100", 80, DataCenter, 108, 1.41e9, 1555e9, 40 * kMiB, 163 * kKiB, 2048, 64, 1024},
    {"RTX 3090", 86, Desktop, 82, 1.70e9, 936e9, 6 * kMiB, 99 * kKiB, 1536, 128, 256},
    {"Jetson AGX Orin", 87, DataCenter, 16, 1.30e9, 205e9, 4 * kMiB, 163 * kKiB, 1536, 128, 1024},
    {"L4", 89, Desktop, 58, 2.04e9, 300e9, 48 * kMiB, 99 * kKiB, 1536, 128, 512},
    {"RTX 4090", 89, Desktop, 128, 2.52e9, 1008e9, 72 * kMiB, 99 * kKiB, 1536, 128, 256},
    {"H100", 90, DataCenter, 132, 1.98e9, 3350e9, 50 * kMiB, 227 * kKiB, 2048, 128, 1280},
    {"B200", 100, DataCenter, 148, 1.97e9, 8000e9, 126 * kMiB, 227 * kKiB, 2048, 128, 1280},
    {"B300", 103, DataCenter, 148, 1.97e9, 8000e9, 126 * kMiB, 227 * kKiB, 2048, 128, 1280},
    {"Jetson Thor", 110, DataCenter, 20, 1.57e9, 273e9, 32 * kMiB, 227 * kKiB, 1536, 128, 1280},
    {"RTX 5090", 120, Desktop, 170, 2.41e9, 1792e9, 96 * kMiB, 99 * kKiB, 1536, 128, 256},
    {"GB10", 121, Desktop, 48, 2.40e9, 273e9, 24 * kMiB, 99 * kKiB, 1536, 128, 512},
}};

/// "rtx4090" for "RTX 4090".
std::string flagName(std::string name) {
  std::erase_if(name, [](char c) { return c == ' ' || c == '-'; });
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

bool isCalled(const GpuCard& card, const std::string& name) {
  return name == smName(card.architecture) || flagName(name) == flagName(card.name);
}

void requireKnown(const std::string& name) {
  if (std::ranges::any_of(kCudaCards, [&](const GpuCard& card) { return isCalled(card, name); })) return;
  std::set<int> architectures;
  for (const GpuCard& card : kCudaCards) architectures.insert(card.architecture);
  fail("unknown CUDA architecture '{}'; --arch takes a list of {}, or of the cards {}", name,
       join(architectures, ", ", smName),
       join(kCudaCards, ", ", [](const GpuCard& card) { return flagName(card.name); }));
}

GpuSpec specOf(std::vector<GpuCard> cards, int maxThreadsPerBlock) {
  GpuSpec spec{.maxThreadsPerBlock = maxThreadsPerBlock};
  spec.multiprocessors = std::ranges::max(cards, {}, &GpuCard::multiprocessors).multiprocessors;
  spec.sharedBytes = std::ranges::min(cards, {}, &GpuCard::sharedBytes).sharedBytes;
  for (const GpuCard& card : cards) {
    if (card.architecture > 0 && std::ranges::count(spec.architectures, card.architecture) == 0)
      spec.architectures.push_back(card.architecture);
  }
  spec.cards = std::move(cards);
  return spec;
}

/// An OpenCL device is unknown, so this is a guess at a small one, with the limits that nearly all reach.
GpuSpec smallDevice(const char* name, int multiprocessors) {
  return specOf(
      {{name, 0, Desktop, multiprocessors, 1.6e9, multiprocessors * 16e9, 2 * kMiB, 32 * kKiB, 1024, 64, 0}},
      256);
}

}  // namespace

std::string smName(int architecture) { return fmt::format("sm_{}", architecture); }

GpuSpec cudaSpec(const std::vector<std::string>& names, int oldest, bool isArmHost) {
  // A cubin serves the later GPUs of its major version, but not the Jetsons, which need their own. sm_86 has
  // less shared memory than sm_80.
  const auto isDefault = [&](int number) {
    const bool isJetson = number == 87 || number == 110;
    return number >= oldest && (isJetson ? isArmHost : number == 75 || number == 86 || number % 10 == 0);
  };
  std::ranges::for_each(names, requireKnown);
  std::vector<GpuCard> cards;
  std::ranges::copy_if(kCudaCards, std::back_inserter(cards), [&](const GpuCard& card) {
    return names.empty()
               ? isDefault(card.architecture)
               : std::ranges::any_of(names, [&](const std::string& name) { return isCalled(card, name); });
  });
  GpuSpec spec = specOf(cards, 1024);
  spec.areArchitecturesNamed = !names.empty();
  return spec;
}

std::optional<GpuSpec> familyIn(const GpuSpec& all, GpuFamily family) {
  std::vector<GpuCard> cards = all.cards;
  std::erase_if(cards, [&](const GpuCard& card) { return card.family != family; });
  if (cards.empty()) return std::nullopt;
  GpuSpec spec = specOf(cards, all.maxThreadsPerBlock);
  spec.areArchitecturesNamed = all.areArchitecturesNamed;
  return spec;
}

GpuSpec openClSpec() { return smallDevice("a small OpenCL GPU", 16); }

GpuSpec adrenoSpec() {
  GpuSpec spec = smallDevice("a small Adreno", 4);
  spec.longestImageSide = 8192;  // OpenCL 1.2 promises no more.
  return spec;
}

}  // namespace kiln
