#include "backends/cpu/cpu_backend.h"

#include "backends/cpu/chain_kernels.h"
#include "backends/cpu/codegen/compile.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "lib/kernel/firmware.h"

namespace kiln {
namespace {

DeviceTraits traitsOf(const Target& target) {
  const CpuSpec& cpu = target.cpu;
  // Firmware takes bare pointers, and would convert halves one at a time.
  if (cpu.isBareMetal())
    return {.vectorBytes = cpu.vectorBytes, .storageAlignment = kFirmwareAlignment, .alignsEndpoints = false};
  return {.vectorBytes = cpu.vectorBytes,
          .hasCaches = true,
          .alignsEndpoints = false,
          .takesStridedEndpoints = true,
          // Without F16C, each conversion of a half is a dozen instructions.
          .storesHalves = target.precision != Precision::Fp16 || !cpu.isX86() || cpu.has("f16c")};
}

class CpuBackend : public Backend {
 public:
  CpuBackend(const Target& target, KernelCache cache)
      : Backend(target, traitsOf(target)), cache_(std::move(cache)) {
    // Those that trade memory for speed are not for a microcontroller.
    const bool hasRoom = !target.cpu.isBareMetal();
    offer(cpu::directConv("cpu.conv.direct", "conv"));
    if (hasRoom) offer(cpu::winogradConv("cpu.conv.winograd", "conv"));
    offer(cpu::depthwiseConv("cpu.conv.depthwise", "conv"));
    offer(cpu::depthwiseConv("cpu.conv.depthwise.transposed", "conv_transpose"));
    offer(cpu::packedMatmul("cpu.matmul.packed", "matmul"));
    offer(cpu::directConv("cpu.conv.direct.int8", "integer_conv"));
    offer(cpu::depthwiseConv("cpu.conv.depthwise.int8", "integer_conv"));
    offer(cpu::packedMatmul("cpu.matmul.packed.int8", "integer_matmul"));
    if (!hasRoom) return;
    offer(cpu::winogradConv("cpu.conv.winograd.int8", "integer_conv"));
    offer(cpu::depthwiseWinogradConv("cpu.conv.long_stencil"));
    offer(cpu::blockSparse("cpu.conv.bsr", "conv"));
    offer(cpu::blockSparse("cpu.matmul.bsr", "matmul"));
    offer(cpu::planarConv("cpu.conv.planar", false));
    offer(cpu::fusedAttention("cpu.attention.fused"));
    offer(cpu::channelMoments("cpu.moments.parts"));
    offer(cpu::lowBitMatmul("cpu.matmul.low_bit"));
    if (target.precision == Precision::Fp32) return;
    offer(cpu::planarConv("cpu.conv.planar.int16", true));
    offerRounded("int16", DType::I16);
    target.precision == Precision::Bf16 ? offerRounded("bf16", DType::BF16)
                                        : offerRounded("fp16", DType::F16);
  }

  std::vector<Pass> passes() const override {
    return {{.name = "chain-kernels",
             .level = 3,
             .run = [this](Graph& graph) { cpu::chainKernels(graph, *this); },
             .applies = traits.hasCaches,
             .sharesKernels = true}};
  }

  void finishPlan(Plan& plan) const override {
    if (target.cpu.isBareMetal()) return requireFixedMemory(plan);
    walk(plan.setup, [&](const Step& step) {
      const auto* launch = std::get_if<step::Launch>(&step);
      if (launch == nullptr) return;
      for (const Address& address : launch->buffers) {
        Storage::Kind& kind = plan.storages[address.storage].kind;
        if (kind == Storage::Kind::Temporary) kind = Storage::Kind::Prepared;
      }
    });
  }

  void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const MapBody& body) const override {
    if (!cpu::tryTransposition(kernel)) cpu::emitMap(kernel, domain, vectorize, body);
  }
  void emitRows(Kernel& kernel) const override { cpu::emitRows(kernel); }

  double copySeconds(double bytes) const override {
    // The lines written are read first, and one side is not sequential.
    return 3 * bytes / cpu::memoryBytesPerCycle(target.cpu) / cpu::kCyclesPerSecond;
  }

  DeviceCode compile(const Plan& plan, const std::string& name, const DumpFile& dump) const override {
    if (target.cpu.isBareMetal()) return {cpu::compileFirmware(plan, name + "_run", target.cpu, dump)};
    return cpu::compileKernels(plan.functions, target.cpu, cache_, dump);
  }

 private:
  void offerRounded(const std::string& suffix, DType operand) {
    offer(cpu::directConv("cpu.conv.direct." + suffix, "conv", operand));
    offer(cpu::winogradConv("cpu.conv.winograd." + suffix, "conv", operand));
    offer(cpu::packedMatmul("cpu.matmul.packed." + suffix, "matmul", operand));
  }

  KernelCache cache_;
};

}  // namespace

std::unique_ptr<Backend> makeCpuBackend(const Target& target, KernelCache cache) {
  return std::make_unique<CpuBackend>(target, std::move(cache));
}

}  // namespace kiln
