#include "backends/gpu/schedules/team.h"

#include <algorithm>

#include "backends/gpu/intrinsics.h"

namespace kiln::gpu {

Expr Team::combineAll(LoopBuilder& code, const Target& target, Reducer reducer, Expr value) const {
  constexpr int64_t kMostAtOnce = 16;
  if (value.isConst() && reducer == Reducer::Sum) return value * size;
  int64_t reach = stride;
  const int64_t end = stride * size;
  for (; target.device == Device::Cuda && reach < std::min<int64_t>(end, kWarpSize); reach *= 2) {
    value = code.let("partial", value);
    value = combine(reducer, value, shuffleXor(code, value, reach));
  }
  while (reach < end) {
    const int64_t group = std::min(end / reach, kMostAtOnce);
    const Buffer partials = code.allocate("partials", value->dtype, Scope::Shared, threadsPerBlock);
    code.store(partials, thread, value);
    code.barrier();
    const Expr first = thread / (reach * group) * (reach * group) + thread % reach;
    value = code.load(partials, first);
    for (int64_t i = 1; i < group; ++i)
      value = combine(reducer, value, code.load(partials, first + i * reach));
    reach *= group;
  }
  return code.let("total", value);
}

Expr Team::broadcast(LoopBuilder& code, const Target& target, Expr value) const {
  if (size == 1) return value;
  if (target.device == Device::Cuda && size * stride <= kWarpSize)
    return shuffleXor(code, value, member() * stride);
  return combineAll(code, target, Reducer::Sum, select(eq(member(), 0), value, 0));
}

}  // namespace kiln::gpu
