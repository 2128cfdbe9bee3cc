// The passes over loop IR.
#pragma once

#include "lib/ir/loop.h"

namespace kiln {

/// Drops the loads, reads and names that nothing uses, and loops and branches that are left empty.
void removeDeadCode(Function& function);

struct NativeMath {
  bool rounding = true;  ///< Floor, Ceil and Round.
  bool half = true;      ///< Casts between F16 and F32.
};
/// Rewrites Exp, Log, Sin, Cos, Atan, Tanh, Erf, Pow, Fmod, casts of BF16 and whatever else is not `native`
/// as plain arithmetic, so that a kernel needs no maths library and stays vectorised.
void expandMath(Function& function, NativeMath native);

}  // namespace kiln
