#include "backends/cpu/cpu_backend.h"

#include "backends/cpu/codegen/compile.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"

namespace kiln {
namespace {

std::vector<const Implementation*> strategiesFor(const Target& target) {
  // The others trade memory for speed, which a microcontroller cannot afford.
  if (target.cpu.isBareMetal()) {
    return {cpu::directConv(),        cpu::depthwiseConv(),        cpu::packedMatmul(),
            cpu::integerDirectConv(), cpu::integerDepthwiseConv(), cpu::integerMatmul()};
  }
  std::vector<const Implementation*> all = {
      cpu::directConv(),          cpu::winogradConv(),  cpu::depthwiseConv(),     cpu::sparseConv(),
      cpu::packedMatmul(),        cpu::sparseMatmul(),  cpu::integerDirectConv(), cpu::integerDepthwiseConv(),
      cpu::integerWinogradConv(), cpu::integerMatmul(), cpu::planarConv(),        cpu::fusedAttention(),
      cpu::channelMoments(),      cpu::lowBitMatmul(),
  };
  if (target.precision == Precision::Fp32) return all;
  all.push_back(cpu::roundedPlanarConv());
  for (const DType operand : {DType::I16, target.precision == Precision::Bf16 ? DType::BF16 : DType::F16})
    all.insert(all.end(), {cpu::roundedDirectConv(operand), cpu::roundedWinogradConv(operand),
                           cpu::roundedMatmul(operand)});
  return all;
}

class CpuBackend : public Backend {
 public:
  CpuBackend(const Target& target, KernelCache cache)
      : Backend(target), strategies_(strategiesFor(target)), cache_(std::move(cache)) {}

  const std::vector<const Implementation*>& implementations() const override { return strategies_; }

  void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const MapBody& body) const override {
    if (!cpu::tryTransposition(kernel)) cpu::emitMap(kernel, domain, vectorize, body);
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
  std::vector<const Implementation*> strategies_;
  KernelCache cache_;
};

}  // namespace

std::unique_ptr<Backend> makeCpuBackend(const Target& target, KernelCache cache) {
  return std::make_unique<CpuBackend>(target, std::move(cache));
}

}  // namespace kiln
