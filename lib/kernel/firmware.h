// What the backend and the linker agree on for a processor with no operating system.
//
// The plan becomes one C function, which returns null or a message:
//   const char* entry(void* arena, const T* input0, ..., T* output0, ...);
#pragma once

#include "lib/kernel/plan.h"

namespace kiln {

constexpr int kFirmwareAlignment = 16;

/// The caller's arena holds the plan's temporaries, then its fault words, then the kernels' scratch.
struct FirmwareArena {
  int64_t faults, scratch, bytes;

  explicit FirmwareArena(const Plan& plan);
};

/// Fails, naming the remedy, unless all the plan's memory has a fixed size and fits 32-bit indices.
void requireFixedMemory(const Plan& plan);

}  // namespace kiln
