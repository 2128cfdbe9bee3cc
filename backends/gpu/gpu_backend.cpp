#include "backends/gpu/gpu_backend.h"

#include "backends/gpu/passes/passes.h"
#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"

namespace kiln::gpu {

GpuBackend::GpuBackend(Target gpuTarget, const DeviceTraits& traits) : Backend(std::move(gpuTarget), traits) {
  const auto offer = [&](auto make, const std::string& name, const auto&... rest) {
    Backend::offer(make(target.name + "." + name, rest...));
  };
  const auto offerWithInt8 = [&](auto make, OpName op, const std::string& algorithm, const auto&... rest) {
    const std::string name = std::string(op) + "." + algorithm;
    offer(make, name, op, rest...);
    offer(make, name + ".int8", op == "conv" ? OpName("integer_conv") : OpName("integer_matmul"), rest...);
  };
  if (target.gpu.prefersTextures()) {
    offerWithInt8(stripConv, "conv", "strips", /*isDepthwise=*/false);
  } else {
    offerWithInt8(implicitGemmConv, "conv", "direct", Engine::Fma, target);
    offer(winogradConv, "conv.winograd", Engine::Fma);
  }
  offerWithInt8(stripConv, "conv", "depthwise", /*isDepthwise=*/true);
  offerWithInt8(tiledMatmul, "matmul", "tiled", Engine::Fma);
  offer(lowBitMatmul, "matmul.low_bit", Engine::Fma);
  offer(fmaAttention, "attention.fused");
  if (!target.gpu.prefersTextures()) offer(channelMoments, "moments.parts");
  for (const OpName op : {OpName("conv"), OpName("matmul")}) {
    offer(blockSparse, std::string(op) + ".bsr.threads", op, /*splits=*/false);
    if (!target.gpu.prefersTextures())
      offer(blockSparse, std::string(op) + ".bsr.split", op, /*splits=*/true);
  }
  if (target.device != Device::Cuda) return;
  offerWithInt8(implicitGemmConv, "conv", "mma.direct", Engine::TensorCores, target);
  offer(fusedWinogradConv, "conv.fused.winograd", Engine::Fma);
  offer(implicitGemmConv, "conv.tf32x3.direct", OpName("conv"), Engine::SplitTf32, target);
  offer(winogradConv, "conv.tf32x3.winograd", Engine::SplitTf32);
  offer(fusedWinogradConv, "conv.tf32x3.fused.winograd", Engine::SplitTf32);
  offer(tiledMatmul, "matmul.tf32x3.tiled", OpName("matmul"), Engine::SplitTf32);
  offer(fusedWinogradConv, "conv.mma.fused.winograd", Engine::TensorCores);
  offer(haloConv, "conv.mma.halo", target);
  offer(tensorCoreAttention, "attention.mma.fused");
  offer(winogradConv, "conv.mma.winograd", Engine::TensorCores);
  offerWithInt8(tiledMatmul, "matmul", "mma.tiled", Engine::TensorCores);
  offer(lowBitMatmul, "matmul.mma.low_bit", Engine::TensorCores);
}

std::vector<Pass> GpuBackend::passes() const {
  return {{"pad-channels", 1, padChannels, traits.hasImages},
          {"extend-moments", 2, extendMoments, !traits.hasImages}};
}

void GpuBackend::finishPlan(Plan& plan) const {
  if (traits.hasImages) assignImages(plan, target);
}

void GpuBackend::emitMap(Kernel& kernel, const TensorType& domain, bool vectorize,
                         const MapBody& body) const {
  TensorType walked = domain;
  if (!target.gpu.prefersTextures()) {
    if (tryTiledTranspose(kernel)) return;
  } else if (kernel.node.is("copy") && domain.isPlain()) {
    walked.layout.order = kernel.node.inputs[0]->type.layout.order;  // Which reads whole texels.
  }
  mapOver(kernel, "map", walked, vectorize, body);
}

void GpuBackend::emitRows(Kernel& kernel) const { scheduleRows(kernel); }

double GpuBackend::copySeconds(double bytes) const { return streamSeconds({2 * bytes}, target); }

}  // namespace kiln::gpu
