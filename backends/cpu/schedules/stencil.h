// A depthwise convolution as a stencil with channels in the lanes. A task computes one line of the output, a
// run of `width` neighbours at a time, so that each input vector is loaded once for all the outputs it feeds.
//
// A conv with small groups is the same stencil, run once for each channel of a group: every lane takes that
// channel of its own group, by a broadcast or a shuffle, so no lane multiplies zeros.
//
// A transposed conv is the same stencil too, in which each output meets only the taps of its phase.
//
// On bytes, an instruction that multiplies pairs takes two neighbouring taps at once.
#pragma once

#include "backends/cpu/dot_product.h"
#include "lib/graph/integer_ops.h"
#include "lib/kernel/kernel.h"

namespace kiln::cpu {

inline bool isTransposed(const Node& conv) { return conv.is("conv_transpose"); }

inline const DotProduct& stencilDot(const Node& conv, const CpuSpec& cpu) {
  return isIntegerProduct(conv) ? halfwordDot(cpu) : floatDot();
}

void scheduleStencil(Kernel& kernel);

}  // namespace kiln::cpu
