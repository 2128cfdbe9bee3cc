#include "lib/link/launch_estimates.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <unordered_map>

#include "lib/target/gpu_rates.h"

namespace kiln {
namespace {

double typical(Expr size) { return static_cast<double>(typicalValue(size)); }

/// Of one thread, as if no mask were ever false.
struct Work {
  std::unordered_map<Buffer, double> globalBytes;
  double copiedBytes = 0;  ///< Those that go by `cp.async`, and so always come from the L2 cache.
  double fmas = 0, halfProducts = 0;

  void add(const Block& block, double times) {
    for (const Stmt& statement : block) {
      for (const Access& access : accessesOf(statement)) {
        if (access.buffer->scope != Scope::Global) continue;
        const double bytes = times * access.lanes * bytesOf(access.buffer->dtype);
        globalBytes[access.buffer] += bytes;
        if (std::holds_alternative<stmt::Intrinsic>(statement)) copiedBytes += bytes;
      }
      statement.match(
          [&](const stmt::For& s) { add(s.body, times * std::max(typical(s.end - s.begin), 1.0)); },
          [&](const stmt::While& s) { add(s.body, times); }, [&](const stmt::If& s) { add(s.then, times); },
          [&](const stmt::Assign& s) { fmas += s.value->op == Op::Fma ? times * s.value->lanes : 0; },
          [&](const stmt::Intrinsic& s) {
            // Every `mma` takes as long as one of 16 by 8 by 16 halves, and a `dp4a` about as long as an FMA.
            if (s.name.starts_with("mma_")) halfProducts += times * 16 * 8 * 16 / 32;
            if (s.name.starts_with("dot_")) fmas += times;
          },
          [](const auto&) {});
    }
  }
};

DeviceImage::Resources resourcesOf(int function, const DeviceCode& code, const GpuCard& card) {
  for (const DeviceImage& image : code) {
    const auto place = std::ranges::find(image.kernels, function) - image.kernels.begin();
    if (image.architecture == card.architecture && place < std::ssize(image.resources))
      return image.resources[place];
  }
  return {};
}

double occupancyOf(const LaunchEstimate& launch, const GpuCard& card) {
  // From CUDA's table of compute capabilities: a thread gets its registers by the eight;
  // the blocks that every architecture can hold; and the shared memory that each block reserves.
  constexpr int64_t kRegisterUnit = 8, kMostBlocks = 16, kReservedBytes = 1024;
  const int64_t registers =
      std::max((launch.resources.registers + kRegisterUnit - 1) / kRegisterUnit, int64_t{1}) * kRegisterUnit;
  const int64_t blocks =
      std::min({kMostBlocks, card.residentThreads / launch.threads,
                kMultiprocessorRegisters / (registers * launch.threads),
                (card.sharedBytes + kReservedBytes) / (launch.sharedBytes + kReservedBytes)});
  return static_cast<double>(blocks * launch.threads) / card.residentThreads;
}

double bytesIn(const Buffer& buffer) { return typical(buffer->size) * bytesOf(buffer->dtype); }

/// The buffer of a concat's part spans the other parts too. So what a kernel's parts hold is found as the
/// bytes of its tensors, less those that are whole.
class ConcatParts {
 public:
  explicit ConcatParts(const Plan& plan) : plan_(plan) {
    std::map<int, std::set<int>> kernelsUsing;
    walk(plan.steps, [&](const Step& step) {
      const auto* launch = std::get_if<step::Launch>(&step);
      for (size_t i = 0; launch != nullptr && i < launch->buffers.size(); ++i) {
        kernelsUsing[launch->buffers[i].storage].insert(isPart(*launch, i) ? kInParts : launch->kernel);
      }
    });
    for (const auto& [number, kernels] : kernelsUsing) {
      const Storage& storage = plan.storages[number];
      const bool isWorkspace = storage.kind == Storage::Kind::Temporary && kernels.size() == 1;
      if (isWorkspace || storage.kind == Storage::Kind::Faults) continue;
      for (const int kernel : kernels) wholeBytes_[kernel] += typical(storage.bytes);
    }
  }

  bool isPart(const step::Launch& launch, size_t i) const {
    return bytesIn(plan_.functions[launch.function].buffers[i]) <
           typical(plan_.storages[launch.buffers[i].storage].bytes);
  }
  double bytesFor(int kernel) const {
    const auto whole = wholeBytes_.find(kernel);
    return std::max(plan_.kernels[kernel].bytes - (whole != wholeBytes_.end() ? whole->second : 0), 0.0);
  }

 private:
  static constexpr int kInParts = -1;  ///< Stands for the kernels that use only a part.

  const Plan& plan_;
  std::map<int, double> wholeBytes_;
};

LaunchEstimate estimate(const step::Launch& step, int64_t rounds, const ModuleVariant& variant,
                        const ConcatParts& parts, const GpuCard& card) {
  const Function& function = variant.plan.functions[step.function];
  LaunchEstimate launch{step.kernel,
                        function.name,
                        rounds,
                        typicalValue(step.blocks),
                        function.threadsPerBlock,
                        typicalValue(step.sharedBytes),
                        resourcesOf(step.function, variant.code, card)};
  launch.occupancy = occupancyOf(launch, card);
  Work work;
  work.add(function.body, static_cast<double>(launch.threads));
  double partBytes = 0;
  for (size_t i = 0; i < function.buffers.size(); ++i) {
    const Buffer& buffer = function.buffers[i];
    (parts.isPart(step, i) ? partBytes : launch.bytes) +=
        std::min(work.globalBytes[buffer] * typical(step.blocks), bytesIn(buffer));
  }
  launch.bytes += std::min(partBytes, parts.bytesFor(step.kernel));

  // The busiest multiprocessor has this many blocks, and is bound by its products or by its way to the cache.
  const double share = std::ceil(typical(step.blocks) / card.multiprocessors);
  const double productClocks =
      work.fmas / card.fmasPerClock + work.halfProducts / std::max(card.halfProductsPerClock, 1);
  const double fetchClocks =
      std::max(work.copiedBytes, launch.bytes / std::max(typical(step.blocks), 1.0)) / kCacheBytesPerClock;
  const double busy = std::max(share * std::max(productClocks, fetchClocks) / card.clocksPerSecond,
                               launch.bytes / memoryRate(card));
  launch.seconds = kLaunchSeconds + busy;
  launch.leavesCardIdle = 2 * launch.blocks < card.multiprocessors && busy > kLaunchSeconds;
  return launch;
}

/// A kernel's rounds count one symbol up from zero, which their last step assigns.
int64_t roundsOf(const step::While& loop) {
  const Expr round = std::get<step::Assign>(loop.body.back()).symbols[0];
  int64_t count = 0;
  while (typicalValue(substitute(loop.condition, {{round, count}})) != 0) ++count;
  return count;
}

}  // namespace

GpuCard cardToEstimate(const ModuleVariant& variant) {
  return std::ranges::max(variant.target.gpu.cards, {}, [&](const GpuCard& card) {
    return std::pair(std::ranges::count(variant.code, card.architecture, &DeviceImage::architecture) > 0,
                     card.multiprocessors);
  });
}

std::vector<LaunchEstimate> estimateLaunches(const ModuleVariant& variant, const GpuCard& card) {
  std::vector<LaunchEstimate> launches;
  std::unordered_map<const Step*, int64_t> rounds;
  const ConcatParts parts(variant.plan);
  walk(variant.plan.steps, [&](const Step& step) {
    if (const auto* loop = std::get_if<step::While>(&step); loop != nullptr && loop->isOneKernel) {
      for (const Step& inner : loop->body) rounds[&inner] = roundsOf(*loop);
    } else if (const auto* launch = std::get_if<step::Launch>(&step)) {
      launches.push_back(
          estimate(*launch, rounds.contains(&step) ? rounds.at(&step) : 1, variant, parts, card));
    }
  });
  return launches;
}

}  // namespace kiln
