// The reduction of an angle for Sin and Cos.
#pragma once

#include "lib/ir/loop_builder.h"

namespace kiln {

/// An angle as `count` quarter turns and a `rest` of at most an eighth of a turn either way.
struct QuarterTurns {
  Expr count;  ///< I64, right modulo 4.
  Expr rest;   ///< F64, in radians. NaN for an angle that is not finite.
};

/// Accurate for every F32 or F64 `angle`. Only a vector with a very large lane takes a loop.
QuarterTurns quarterTurnsOf(LoopBuilder& code, Expr angle);

}  // namespace kiln
