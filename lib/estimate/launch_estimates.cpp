#include "lib/estimate/launch_estimates.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "lib/estimate/counted_work.h"

namespace kiln {
namespace {

double typical(Expr size) { return static_cast<double>(typicalValue(size)); }

DeviceImage::Resources resourcesOf(int function, const DeviceCode& code, const GpuCard& card) {
  for (const DeviceImage& image : code) {
    const auto place = std::ranges::find(image.kernels, function) - image.kernels.begin();
    if (image.architecture == card.architecture && place < std::ssize(image.resources))
      return image.resources[place];
  }
  return {};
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

LaunchEstimate estimate(const step::Launch& step, int64_t rounds, const Plan& plan, const DeviceCode& code,
                        const ConcatParts& parts, const GpuCard& card) {
  const Function& function = plan.functions[step.function];
  LaunchEstimate launch{step.kernel,
                        function.name,
                        rounds,
                        typicalValue(step.blocks),
                        function.threadsPerBlock,
                        typicalValue(step.sharedBytes),
                        resourcesOf(step.function, code, card)};
  CountedWork counted = countWork(function);
  LaunchCost cost{
      launch.blocks, {launch.threads, launch.resources.registers, launch.sharedBytes}, counted.work};
  launch.occupancy = static_cast<double>(cost.size.residentOn(card) * launch.threads) / card.residentThreads;
  double partBytes = 0;
  for (size_t i = 0; i < function.buffers.size(); ++i) {
    const Buffer& buffer = function.buffers[i];
    (parts.isPart(step, i) ? partBytes : launch.bytes) +=
        std::min(counted.accessedBytes[buffer] * typical(step.blocks), bytesIn(buffer));
    cost.work.cacheBytes += std::min(counted.requestedBytes[buffer], bytesIn(buffer));
  }
  launch.bytes += std::min(partBytes, parts.bytesFor(step.kernel));
  cost.traffic = {launch.bytes};
  launch.seconds = cost.secondsOn(card);
  launch.leavesCardIdle = 2 * launch.blocks < card.multiprocessors && launch.seconds > 4 * kLaunchSeconds;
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

GpuCard cardToEstimate(const GpuSpec& gpu, const DeviceCode& code) {
  return std::ranges::max(gpu.cards, {}, [&](const GpuCard& card) {
    return std::pair(std::ranges::count(code, card.architecture, &DeviceImage::architecture) > 0,
                     card.multiprocessors);
  });
}

std::vector<LaunchEstimate> estimateLaunches(const Plan& plan, const DeviceCode& code, const GpuCard& card) {
  std::vector<LaunchEstimate> launches;
  std::unordered_map<const Step*, int64_t> rounds;
  const ConcatParts parts(plan);
  walk(plan.steps, [&](const Step& step) {
    if (const auto* loop = std::get_if<step::While>(&step); loop != nullptr && loop->isOneKernel) {
      for (const Step& inner : loop->body) rounds[&inner] = roundsOf(*loop);
    } else if (const auto* launch = std::get_if<step::Launch>(&step)) {
      launches.push_back(
          estimate(*launch, rounds.contains(&step) ? rounds.at(&step) : 1, plan, code, parts, card));
    }
  });
  return launches;
}

}  // namespace kiln
