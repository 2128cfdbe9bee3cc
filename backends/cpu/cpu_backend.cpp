#include "backends/cpu/cpu_backend.h"

#include "backends/cpu/codegen/compile.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"

namespace kiln {
namespace {

class CpuBackend : public Backend {
 public:
  CpuBackend(const Target& target, KernelCache cache) : Backend(target), cache_(std::move(cache)) {}

  const std::vector<const Implementation*>& implementations() const override {
    static const std::vector<const Implementation*> strategies = {
        cpu::directConv(),        cpu::winogradConv(),         cpu::depthwiseConv(),
        cpu::sparseConv(),        cpu::packedMatmul(),         cpu::sparseMatmul(),
        cpu::integerDirectConv(), cpu::integerDepthwiseConv(), cpu::integerWinogradConv(),
        cpu::integerMatmul(),     cpu::planarConv(),           cpu::fusedAttention(),
        cpu::channelMoments(),    cpu::lowBitMatmul(),
    };
    // The others trade memory for speed, which a microcontroller cannot afford.
    static const std::vector<const Implementation*> frugal = {
        cpu::directConv(),        cpu::depthwiseConv(),        cpu::packedMatmul(),
        cpu::integerDirectConv(), cpu::integerDepthwiseConv(), cpu::integerMatmul()};
    return target.cpu.isBareMetal() ? frugal : strategies;
  }

  void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const MapBody& body) const override {
    cpu::emitMap(kernel, domain, vectorize, body);
  }
  void emitRows(Kernel& kernel) const override { cpu::emitRows(kernel); }

  double copySeconds(double bytes) const override {
    // The lines written are read first, and one side is not sequential.
    return 3 * bytes / cpu::memoryBytesPerCycle(target.cpu) / cpu::kCyclesPerSecond;
  }

  DeviceCode compile(const std::vector<Function>& functions, const DumpFile& dump) const override {
    return cpu::compileKernels(functions, target.cpu, cache_, dump);
  }

 private:
  KernelCache cache_;
};

}  // namespace

std::unique_ptr<Backend> makeCpuBackend(const Target& target, KernelCache cache) {
  return std::make_unique<CpuBackend>(target, std::move(cache));
}

}  // namespace kiln
