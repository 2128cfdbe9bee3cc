#include "test/cuda_sim/ptx/traffic.h"

#include <algorithm>
#include <utility>

namespace kiln::ptx {
namespace {

constexpr int kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

/// Visits each `address / unit` among some lanes once.
template <typename Visit>
void forEachDistinct(const Addresses& addresses, uint32_t lanes, int unit, Visit visit) {
  Addresses seen;
  auto* end = seen.begin();
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint64_t number = addresses[lane] / unit;
    if ((lanes >> lane & 1) != 0 && std::find(seen.begin(), end, number) == end) visit(*end++ = number);
  }
}

}  // namespace

void Traffic::countGlobal(const Addresses& addresses, uint32_t lanes, Use use) {
  Direction& direction = use == Use::Read ? read : written;
  forEachDistinct(addresses, lanes, kSectorBytes, [&](uint64_t sector) {
    uint64_t& group = touched_[static_cast<int>(use)][sector / 64];
    const uint64_t before = std::exchange(group, group | uint64_t{1} << sector % 64);
    direction.requested += kSectorBytes;
    direction.distinct += group != before ? kSectorBytes : 0;
  });
}

// A pass serves one word from each bank, to any number of lanes. Accesses of 8 bytes go by half warps, and
// those of 16 by quarters.
void Traffic::countShared(const Addresses& addresses, uint32_t lanes, int bytes, Use use) {
  const int unit = std::max(bytes, kBankBytes), together = kBanks * kBankBytes / unit;
  for (int first = 0; first < kLanes; first += together) {
    std::array<int, kBanks> passes{};
    forEachDistinct(addresses, lanes & kAllLanes >> (kLanes - together) << first, unit,
                    [&](uint64_t number) { ++passes[number % together]; });
    (use == Use::Read ? loadConflicts : storeConflicts) += std::max(std::ranges::max(passes) - 1, 0);
  }
}

}  // namespace kiln::ptx
