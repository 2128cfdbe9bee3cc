// Targets, as data.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lib/target/gpu_spec.h"

namespace kiln {

enum class Device : uint8_t { Cpu, Cuda, OpenCl };

/// The narrowest arithmetic that the user allows in convolutions and matrix products.
enum class Precision : uint8_t { Fp32, Tf32, Fp16, Bf16 };

enum class Isa : uint8_t { X86, Arm64, Thumb };

/// The operating system that a module runs under. Firmware has none.
enum class Os : uint8_t { None, Linux, Android, Windows };

/// The processor that runs a module's host side and, for the cpu target, its kernels.
struct CpuSpec {
  Isa isa = Isa::X86;
  Os os = Os::Linux;
  std::string name;                   ///< LLVM's name for it.
  std::vector<std::string> features;  ///< LLVM's names for the extensions that kernels may use, sorted.
  int vectorBytes = 16;
  int vectorRegisters = 16;
  int vectorPasses = 1;  ///< 2 where the multipliers are half as wide as a register.

  // The machine that estimates plan for. A module runs on any number of threads all the same.
  int threads = 8;         ///< A desktop's, where the machine is not known.
  int threadsPerCore = 1;  ///< Above 1, threads share a core's arithmetic, its L1 and its L2.
  int64_t l1Bytes = 32 << 10;
  int64_t l2Bytes = 512 << 10;
  int64_t l3Bytes = 32 << 20;   ///< For all cores together.
  double l3BytesPerCycle = 14;  ///< For one core: between a ring's or a Zen's 20 and a mesh's 7.
  /// For one core, whose outstanding misses limit it: 9 GB/s, measured on Skylake.
  double coreMemoryBytesPerCycle = 4;
  /// For all cores together: about 100 GB/s, between two channels of DDR5 and eight of DDR4.
  double memoryBytesPerCycle = 32;

  int64_t l2BytesPerThread() const { return l2Bytes / threadsPerCore; }
  bool has(std::string_view feature) const;
  /// LLVM's name for the instruction set and the operating system together.
  std::string triple() const;
  bool isX86() const { return isa == Isa::X86; }
  /// A microcontroller: one 32-bit core with no vectors, no operating system and little memory.
  bool isBareMetal() const { return os == Os::None; }
};

struct Target {
  std::string name;  ///< As given to --target.
  Device device = Device::Cpu;
  Precision precision = Precision::Fp32;
  CpuSpec cpu;
  GpuSpec gpu;

  /// Name and architecture, such as "cpu:znver3" or "cuda:sm_80,sm_90".
  std::string key() const;
};

/// The target for the values of --target, --arch (empty for the default), --precision, --typical-threads
/// (0 for the default) and --os (empty for the one that the others imply).
Target makeTarget(const std::string& name, const std::string& arch = "",
                  const std::string& precision = "fp32", int threads = 0, const std::string& os = "");

std::string_view nameOf(Os os);
std::string_view nameOf(Precision precision);
/// The relative error that a whole model may have.
double errorBoundOf(Precision precision);

}  // namespace kiln
