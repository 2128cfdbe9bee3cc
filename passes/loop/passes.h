// The passes over loop IR.
#pragma once

#include "lib/ir/loop.h"

namespace kiln {

/// Drops the loads, reads and names that nothing uses, and loops and branches that are left empty.
void removeDeadCode(Function& function);

/// Within straight code, loads each element of a read-only parameter once. A prologue asks for a channel's
/// scale with every element, and a device's compiler is slow to find that out.
void reuseLoads(Function& function);

struct NativeMath {
  bool rounding = true;  ///< Floor, Ceil and Round.
  bool half = true;      ///< Casts between F16 and F32.
  int scalingLanes = 0;  ///< F32 vectors of a multiple of this many lanes have the intrinsic kScale.
};
/// x * 2^n for a whole number n, as x86's `vscalefps` computes it: rounded once, with any overflow or
/// underflow.
constexpr std::string_view kScale = "scale";

/// Rewrites Exp, Log, Sin, Cos, Atan, Tanh, Erf, Pow, Fmod, casts of BF16 and whatever else is not `native`
/// as plain arithmetic, so that a kernel needs no maths library and stays vectorised.
void expandMath(Function& function, NativeMath native);

}  // namespace kiln
