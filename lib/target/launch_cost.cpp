#include "lib/target/launch_cost.h"

#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

// From CUDA's table of compute capabilities, for every architecture from Turing on.
constexpr int64_t kRegistersOfScheduler = 16 << 10, kRegisterUnit = 8, kSchedulers = 4, kMostBlocks = 16;
constexpr int64_t kReservedSharedBytes = 1024;
constexpr double kSharedBytesPerClock = 128, kProductsInMma = 16 * 8 * 16;

/// Of times that overlap, but not perfectly: two equal ones take 1.19 times as long as one.
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

double memorySeconds(const Traffic& traffic, const GpuCard& card) {
  const double memoryRate = 0.85 * card.memoryBytesPerSecond;  // What a plain copy reaches.
  const double cacheRate = kCacheBytesPerClock * card.multiprocessors * card.clocksPerSecond;
  const bool isCached = traffic.workingSet <= static_cast<double>(lastingCacheBytes(card));
  return traffic.bytes / memoryRate +
         traffic.sharedWithNeighbors / (isCached ? std::max(cacheRate, memoryRate) : memoryRate);
}

}  // namespace

void BlockWork::add(const BlockWork& other, double times) {
  for (const auto field :
       {&BlockWork::instructions, &BlockWork::fmas, &BlockWork::matrixProducts, &BlockWork::sharedBytes,
        &BlockWork::cacheBytes, &BlockWork::waits, &BlockWork::pipelinedWaits})
    this->*field += times * other.*field;
}

int64_t BlockSize::residentOn(const GpuCard& card) const {
  const int64_t warps = (threads + kWarpSize - 1) / kWarpSize;
  const int64_t allotted =
      std::max<int64_t>((registers + kRegisterUnit - 1) / kRegisterUnit, 1) * kRegisterUnit;
  return std::max<int64_t>(
      std::min({kMostBlocks, card.residentThreads / threads,
                kRegistersOfScheduler / (allotted * kWarpSize) * kSchedulers / warps,
                (card.sharedBytes + kReservedSharedBytes) / (sharedBytes + kReservedSharedBytes)}),
      1);
}

double LaunchCost::secondsOn(const GpuCard& card) const {
  // With so many warps, a multiprocessor idles half the time on the results of its own instructions.
  constexpr double kWarpsToHideLatency = 1.5;
  // In replays of the machine code, barriers and the first fragments after them leave tensor cores idle this
  // long for each product: a fifth of an H100's time, and a twentieth of an RTX 4090's.
  constexpr double kIdleClocks = 0.4;
  const double busy = overlapped(
      {std::max(work.instructions / kSchedulers, work.fmas * kWarpSize / card.fmasPerClock),
       work.matrixProducts * (kProductsInMma / std::max(card.halfProductsPerClock, 1) + kIdleClocks),
       work.sharedBytes / kSharedBytesPerClock, work.cacheBytes / kCacheBytesPerClock});
  const double warps = std::ceil(static_cast<double>(size.threads) / kWarpSize);
  const double running = busy * std::max(kSchedulers / warps, 1.0) *
                         (1 + kWarpsToHideLatency / std::max<double>(warps, kSchedulers));
  const double alone =
      overlapped({running, work.pipelinedWaits * kLoadLatencyClocks}) + work.waits * kLoadLatencyClocks;
  // Blocks that run together fill each other's gaps.
  const auto together = [&](int64_t count) {
    return count == 0 ? 0 : std::sqrt(alone * alone + static_cast<double>(count * count - 1) * busy * busy);
  };
  const int64_t share = (blocks + card.multiprocessors - 1) / card.multiprocessors,
                resident = size.residentOn(card);
  const int64_t waves = share / resident;
  const double clocks = static_cast<double>(waves) * together(resident) + together(share % resident);
  return kLaunchSeconds + overlapped({clocks / card.clocksPerSecond, memorySeconds(traffic, card)});
}

double streamSeconds(const Traffic& traffic, const GpuCard& card) {
  return kLaunchSeconds + kLoadLatencyClocks / card.clocksPerSecond + memorySeconds(traffic, card);
}

}  // namespace kiln
