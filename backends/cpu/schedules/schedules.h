// The CPU's schedules.
#pragma once

#include "lib/kernel/backend.h"

namespace kiln::cpu {

const Implementation* directConv();
const Implementation* winogradConv();
const Implementation* planarConv();
const Implementation* depthwiseConv();
const Implementation* packedMatmul();
const Implementation* lowBitMatmul();
const Implementation* sparseConv();
const Implementation* sparseMatmul();
const Implementation* fusedAttention();
const Implementation* channelMoments();
const Implementation* integerDirectConv();
const Implementation* integerDepthwiseConv();
const Implementation* integerWinogradConv();
const Implementation* integerMatmul();
// `operand` is I16, F16 or BF16: see rounding.h.
const Implementation* roundedDirectConv(DType operand);
const Implementation* roundedWinogradConv(DType operand);
const Implementation* roundedMatmul(DType operand);
const Implementation* roundedPlanarConv();

void emitMap(Kernel& kernel, const TensorType& domain, bool vectorize, const Backend::MapBody& body);
/// Schedules a `copy` if it swaps two runs of axes, and returns whether it did.
bool tryTransposition(Kernel& kernel);
void emitRows(Kernel& kernel);

}  // namespace kiln::cpu
