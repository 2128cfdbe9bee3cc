#include "backends/gpu/gpu_backend.h"

#include "backends/gpu/schedules/costs.h"
#include "backends/gpu/schedules/schedules.h"

namespace kiln::gpu {

GpuBackend::GpuBackend(Target gpuTarget) : Backend(std::move(gpuTarget)) {
  const auto offer = [&](auto make, const std::string& name, auto... rest) {
    strategies_.push_back(owned_.emplace_back(make(target.name + "." + name, rest...)).get());
  };
  const auto offerWithInt8 = [&](auto make, OpName op, const std::string& algorithm, auto... engine) {
    const std::string name = std::string(op) + "." + algorithm;
    offer(make, name, op, engine...);
    offer(make, name + ".int8", op == "conv" ? OpName("integer_conv") : OpName("integer_matmul"), engine...);
  };
  if (target.gpu.prefersTextures()) {
    offerWithInt8(stripConv, "conv", "strips");
  } else {
    offerWithInt8(implicitGemmConv, "conv", "direct", Engine::Fma);
    offer(winogradConv, "conv.winograd", Engine::Fma);
  }
  offerWithInt8(depthwiseConv, "conv", "depthwise");
  offerWithInt8(tiledMatmul, "matmul", "tiled", Engine::Fma);
  offer(lowBitMatmul, "matmul.low_bit", Engine::Fma);
  offer(fmaAttention, "attention.fused");
  if (!target.gpu.prefersTextures()) offer(channelMoments, "moments.parts");
  for (const OpName op : {OpName("conv"), OpName("matmul")}) {
    offer(sparseByThreads, std::string(op) + ".bsr.threads", op);
    if (!target.gpu.prefersTextures()) offer(sparseByTeams, std::string(op) + ".bsr.split", op);
  }
  if (target.device != Device::Cuda) return;
  offerWithInt8(implicitGemmConv, "conv", "mma.direct", Engine::TensorCores);
  offer(fusedWinogradConv, "conv.fused.winograd");
  offer(haloConv, "conv.mma.halo");
  offer(tensorCoreAttention, "attention.mma.fused");
  offer(winogradConv, "conv.mma.winograd", Engine::TensorCores);
  offerWithInt8(tiledMatmul, "matmul", "mma.tiled", Engine::TensorCores);
  offer(lowBitMatmul, "matmul.mma.low_bit", Engine::TensorCores);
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
