// Turns a kernel's statements into a program. Anything that it does not know is an error.
#pragma once

#include "test/cuda_sim/ptx/program.h"
#include "test/cuda_sim/ptx/text.h"

namespace kiln::ptx {

/// `addresses` has those of the module's variables, each within its own state space.
Program decode(const Module& module, const Function& kernel,
               const std::map<std::string_view, uint64_t>& addresses);

}  // namespace kiln::ptx
