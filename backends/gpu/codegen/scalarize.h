// A GPU thread has no vector arithmetic, only wide loads and stores.
#pragma once

#include "lib/ir/loop.h"
#include "lib/target/target.h"

namespace kiln::gpu {

constexpr int kWidestAccessBytes = 16;

/// How many of an access's lanes one instruction can move: they are contiguous, aligned and masked alike.
int lanesPerInstruction(const Access& access);
/// What a wide access to elements of `dtype` is made of. Those narrower than 32 bits travel packed in U32.
DType wordType(DType dtype);

/// Leaves only scalar expressions, but for wide accesses: their variable has one lane for each word and is
/// used through Extract, and their value is a Pack. An intrinsic gets its lanes as separate operands.
/// For OpenCL, four sums are updated at once, which devices with vector units need. For CUDA, two floats
/// become halves at once.
Function scalarize(const Function& function, Device device);

}  // namespace kiln::gpu
