// The runtime's view of the payload of the module that it is linked into.
#pragma once

#include "lib/runtime/format.h"
#include "lib/runtime/system.h"

extern "C" __attribute__((visibility("hidden"))) const kiln::format::Header kiln_payload;
/// A place among the module's code, from which the positions of CPU kernels count.
extern "C" __attribute__((visibility("hidden"))) const char kiln_code_origin[];

namespace kiln::runtime {

/// The entry point sets this, before anything else can run. Each CUDA GPU that opens sets it again, for the
/// metadata's sake, so a context asks its device instead.
inline const format::Header* chosenVariant = nullptr;

inline const format::Header& payload() { return *__atomic_load_n(&chosenVariant, __ATOMIC_RELAXED); }
inline uintptr_t addressOf(int64_t position) { return reinterpret_cast<uintptr_t>(&kiln_payload) + position; }

template <typename T>
Span<const T> view(format::Table<T> table) {
  return {reinterpret_cast<const T*>(addressOf(table.position)), table.count};
}

template <typename Visit>
void forEachVariant(Visit visit) {
  visit(kiln_payload);
  for (const format::Header& variant : view(kiln_payload.laterVariants)) visit(variant);
}

inline const char* textOf(format::Text text) { return view(text).items; }

}  // namespace kiln::runtime
