// Threads of a block that share one sum.
#pragma once

#include "lib/graph/op.h"
#include "lib/target/target.h"

namespace kiln::gpu {

/// `size` and `stride` are powers of two, and the numbers of a team's threads lie `stride` apart.
struct Team {
  Expr thread;
  int threadsPerBlock;
  int64_t size, stride = 1;

  Expr member() const { return thread / stride % size; }

  /// Gives every member the combination of all their values: by warp shuffles as far as they reach, and then
  /// through shared memory, always in the same order. Every thread of the block must come here.
  Expr combineAll(LoopBuilder& code, const Target& target, Reducer reducer, Expr value) const;
  /// The first member's value.
  Expr broadcast(LoopBuilder& code, const Target& target, Expr value) const;
};

}  // namespace kiln::gpu
