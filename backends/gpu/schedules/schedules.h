// The GPU schedules. gpu_backend.cpp lists them under their names.
#pragma once

#include <memory>

#include "backends/gpu/schedules/gemm.h"
#include "lib/kernel/backend.h"

namespace kiln::gpu {

/// A mobile GPU allows a kernel that needs many registers no larger a group.
constexpr int kTextureThreads = 64;

std::unique_ptr<Implementation> implicitGemmConv(std::string name, OpName op, Engine engine,
                                                 const Target& target);
std::unique_ptr<Implementation> haloConv(std::string name, const Target& target);
std::unique_ptr<Implementation> winogradConv(std::string name, Engine engine);
std::unique_ptr<Implementation> fusedWinogradConv(std::string name, Engine engine);
std::unique_ptr<Implementation> stripConv(std::string name, OpName op, bool isDepthwise);
std::unique_ptr<Implementation> fmaAttention(std::string name);
std::unique_ptr<Implementation> tensorCoreAttention(std::string name);
std::unique_ptr<Implementation> channelMoments(std::string name);
std::unique_ptr<Implementation> tiledMatmul(std::string name, OpName op, Engine engine);
std::unique_ptr<Implementation> lowBitMatmul(std::string name, Engine engine);
std::unique_ptr<Implementation> blockSparse(std::string name, OpName op, bool splits);

/// A stage with a thread for each index of `domain`, or with `vectorize`, for each few along its innermost
/// axis. On a target with textures, channels go by whole texels, and `body` gets a mask for the last.
void mapOver(Kernel& kernel, const std::string& stage, const TensorType& domain, bool vectorize,
             const Backend::MapBody& body);
/// Schedules a `copy` between layouts with different innermost axes. Returns false for any other kernel.
bool tryTiledTranspose(Kernel& kernel);
void scheduleRows(Kernel& kernel);

/// `unflatten` of a `flat` that is below the product of `extents`, as named counters, whose bounds the
/// simplifier knows.
Exprs splitCounter(LoopBuilder& code, Expr flat, const Shape& extents, const std::vector<std::string>& names);

}  // namespace kiln::gpu
