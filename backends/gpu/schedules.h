// The GPU schedules. gpu_backend.cpp lists them under their names.
#pragma once

#include <memory>

#include "backends/gpu/gemm.h"
#include "lib/kernel/backend.h"

namespace kiln::gpu {

std::unique_ptr<Implementation> implicitGemmConv(std::string name, Engine engine);
std::unique_ptr<Implementation> winogradConv(std::string name, Engine engine);
std::unique_ptr<Implementation> depthwiseConv(std::string name);
std::unique_ptr<Implementation> stripConv(std::string name);
std::unique_ptr<Implementation> fusedAttention(std::string name);
std::unique_ptr<Implementation> tiledMatmul(std::string name, Engine engine);

/// A stage with a thread for each index of `domain`, or with `vectorize`, for each few along its innermost
/// axis.
void mapOver(Kernel& kernel, const std::string& stage, const TensorType& domain, bool vectorize,
             const Backend::MapBody& body);
/// Schedules a `copy` between layouts with different innermost axes. Returns false for any other kernel.
bool tryTiledTranspose(Kernel& kernel);
void scheduleRows(Kernel& kernel);

/// `unflatten` of a `flat` that is below the product of `extents`, as named counters, whose bounds the
/// simplifier knows.
Exprs splitCounter(LoopBuilder& code, Expr flat, const Shape& extents, const std::vector<std::string>& names);
/// The axis along which neighbours lie side by side in memory, or -1 if every extent is 1.
int64_t innermostAxis(const TensorType& type);

}  // namespace kiln::gpu
