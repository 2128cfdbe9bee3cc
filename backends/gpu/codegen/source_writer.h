// Loop IR as CUDA C or OpenCL C. The two differ only in their preludes and in how a kernel begins.
#pragma once

#include <string>
#include <vector>

#include "lib/ir/loop.h"
#include "lib/target/target.h"

namespace kiln::gpu {

/// What both preludes end with.
extern const std::string_view kCommonPrelude;

std::string writeKernel(const Function& function, Device language);

}  // namespace kiln::gpu
