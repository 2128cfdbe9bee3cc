// The GPU on which this machine would run a module.
#pragma once

namespace kiln {

/// Of CUDA device 0: 89 for sm_89. It is 0 if there is no such device.
int installedCudaArchitecture();

}  // namespace kiln
