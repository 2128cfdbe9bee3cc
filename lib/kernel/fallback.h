// The way out for a product whose schedule has a `Hazard`.
//
// guard-products gives the product an all-clear: one Bool in the device's memory, which a check of the data
// sets. Every block of the kernel reads it first. If it is false, the blocks of one stage compute plain sums
// through the same ports, and the other stages do nothing. So no schedule knows of this, the host reads
// nothing back, and there is no further launch.
#pragma once

#include "lib/graph/builder.h"
#include "lib/kernel/kernel.h"

namespace kiln {

/// The fallback operands for `product`, which alter-op-layout has made of `original`, or left as it was.
Values fallbackOperands(GraphBuilder& g, const Node& original, const Node& product, Value* allClear);

/// Changes the stages of a scheduled kernel, if its anchor is guarded.
void addFallback(Kernel& kernel);

}  // namespace kiln
