// The intrinsics that the CPU's code generator knows.
#pragma once

#include <algorithm>

#include "lib/ir/loop_builder.h"

namespace kiln::cpu {

constexpr const char* kPrefetch = "prefetch";
/// Followed by the name of a DotProduct: that product, and a load or a store of one of its tiles.
constexpr std::string_view kDotPrefix = "dot.", kTilePrefix = "tile.";

/// The values are LLVM's degrees of locality.
enum class Cache : uint8_t { L2 = 2, L1 = 3 };

/// Starts fetching the line that holds an element, which may lie outside the buffer.
inline void prefetch(LoopBuilder& code, const Buffer& buffer, Expr offset, Cache into) {
  code.emit(
      stmt::Intrinsic{.name = kPrefetch, .args = {static_cast<int>(into)}, .reads = {{buffer, offset}}});
}

/// Prefetches those of `accesses` that move with `position`, and so are not in cache already as a bias is.
inline void prefetchMoving(LoopBuilder& code, const std::vector<Access>& accesses, Expr position,
                           Cache into) {
  const Exprs variables = variablesOf(position);
  for (const Access& access : accesses) {
    const bool moves =
        std::ranges::any_of(variables, [&](Expr var) { return dependsOn(access.offset, var); });
    if (moves && access.isContiguous()) prefetch(code, access.buffer, access.offset, into);
  }
}

}  // namespace kiln::cpu
