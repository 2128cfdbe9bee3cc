// The CPU's schedules. cpu_backend.cpp lists them under their names.
#pragma once

#include "lib/kernel/backend.h"

namespace kiln::cpu {

// `operand` is what floats are rounded to, if they are: see rounding.h.
std::unique_ptr<Implementation> directConv(std::string name, OpName op, std::optional<DType> operand = {});
std::unique_ptr<Implementation> winogradConv(std::string name, OpName op, std::optional<DType> operand = {});
std::unique_ptr<Implementation> packedMatmul(std::string name, OpName op, std::optional<DType> operand = {});
std::unique_ptr<Implementation> planarConv(std::string name, bool rounds);
std::unique_ptr<Implementation> depthwiseConv(std::string name, OpName op);
std::unique_ptr<Implementation> depthwiseWinogradConv(std::string name);
std::unique_ptr<Implementation> blockSparse(std::string name, OpName op);
std::unique_ptr<Implementation> lowBitMatmul(std::string name);
std::unique_ptr<Implementation> fusedAttention(std::string name);
std::unique_ptr<Implementation> channelMoments(std::string name);

void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const Backend::MapBody& body);
/// Schedules a `copy` if it swaps two runs of axes, and returns whether it did.
bool tryTransposition(Kernel& kernel);
void emitRows(Kernel& kernel);

}  // namespace kiln::cpu
