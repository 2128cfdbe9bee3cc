// A plan's kernels, compiled.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kiln {

/// Kernel i of the plan goes by `Function::name`, which is unique in the plan, in each of these forms.
///
/// - CPU: `void name(const int64_t* args, int64_t block, void* scratch)`, hidden, in an ELF or COFF object.
///   `args` holds the buffers' addresses and then the scalars.
/// - CUDA: one pointer for each buffer, then one 64-bit integer for each scalar; a grid and blocks of one
///   axis; `sharedBytes` of dynamic shared memory.
/// - OpenCL: a `__global` pointer (or an image) and a 64-bit byte offset for each buffer, then one `long` for
///   each scalar; one axis; local memory declared in the source.
struct DeviceImage {
  enum class Format : uint8_t { Object, Cubin, Ptx, OpenClSource };
  /// What a thread of one kernel takes.
  struct Resources {
    int registers = 0, spilledBytes = 0;
  };

  Format format;
  int architecture = 0;      ///< Cubin and Ptx: 80 for sm_80.
  std::vector<int> kernels;  ///< Those that it holds. Kernels are compiled in parallel, so there are several.
  std::string bytes;
  int64_t stackBytes = 0;            ///< Firmware only: the deepest that its stack gets.
  int oldestDriver = 0;              ///< Cubin and Ptx: 12040 for that of CUDA 12.4.
  std::vector<Resources> resources;  ///< Cubin only: for each of `kernels`.
};

using DeviceCode = std::vector<DeviceImage>;

}  // namespace kiln
