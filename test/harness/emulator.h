// Runs modules for Arm processors under QEMU, by building a small C program around each.
#pragma once

#include "lib/kernel/plan.h"
#include "lib/support/temporary_folder.h"
#include "lib/target/target.h"

namespace kiln::test {

/// Why `cpu` cannot be emulated on this machine, or nothing if it can.
std::string emulatorObstacle(const CpuSpec& cpu);

struct EmulatedRun {
  std::vector<Tensor> outputs;
  std::string printed;
};

/// `folder` holds model.a and model.h, of fixed shapes. The program is `mainFile` if one is given; it reads
/// input0.bin... and writes output0.bin... A run that fails is a UserError with what it printed.
EmulatedRun emulate(const Plan& plan, const CpuSpec& cpu, const TemporaryFolder& folder,
                    const std::vector<Tensor>& inputs, std::string mainFile = "");

}  // namespace kiln::test
