// The intrinsics that the CPU's code generator knows.
#pragma once

#include "lib/ir/loop_builder.h"

namespace kiln::cpu {

constexpr const char* kPrefetch = "prefetch";

/// The values are LLVM's degrees of locality.
enum class Cache : uint8_t { L2 = 2, L1 = 3 };

/// Starts fetching the line that holds an element, which may lie outside the buffer.
inline void prefetch(LoopBuilder& code, const Buffer& buffer, Expr offset, Cache into) {
  code.emit(
      stmt::Intrinsic{.name = kPrefetch, .args = {static_cast<int>(into)}, .reads = {{buffer, offset}}});
}

}  // namespace kiln::cpu
