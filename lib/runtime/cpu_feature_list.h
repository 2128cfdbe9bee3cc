// The extensions that kernels may use. The compiler enables no other, and a module checks for these at load.
#pragma once

#include <stdint.h>

namespace kiln::runtime {

/// Where CPUID reports an extension (Intel's manual, volume 2A).
struct X86Feature {
  enum Register : uint8_t { kEax, kEbx, kEcx, kEdx };
  /// The registers that the operating system must save, as bits of XCR0.
  enum State : uint32_t { kXmm = 0, kYmm = 0x06, kZmm = 0xe6, kTiles = 0x60000 };

  const char* name;  ///< LLVM's.
  unsigned leaf, subleaf;
  Register reg;
  int bit;
  State state = kXmm;
};

/// Sorted by name, as are Arm's.
inline constexpr X86Feature kX86Features[] = {
    {"amx-bf16", 7, 0, X86Feature::kEdx, 22, X86Feature::kTiles},
    {"amx-int8", 7, 0, X86Feature::kEdx, 25, X86Feature::kTiles},
    {"amx-tile", 7, 0, X86Feature::kEdx, 24, X86Feature::kTiles},
    {"avx", 1, 0, X86Feature::kEcx, 28, X86Feature::kYmm},
    {"avx2", 7, 0, X86Feature::kEbx, 5, X86Feature::kYmm},
    {"avx512bf16", 7, 1, X86Feature::kEax, 5, X86Feature::kZmm},
    {"avx512bw", 7, 0, X86Feature::kEbx, 30, X86Feature::kZmm},
    {"avx512dq", 7, 0, X86Feature::kEbx, 17, X86Feature::kZmm},
    {"avx512f", 7, 0, X86Feature::kEbx, 16, X86Feature::kZmm},
    {"avx512vl", 7, 0, X86Feature::kEbx, 31, X86Feature::kZmm},
    {"avx512vnni", 7, 0, X86Feature::kEcx, 11, X86Feature::kZmm},
    {"avxvnni", 7, 1, X86Feature::kEax, 4, X86Feature::kYmm},
    {"bmi", 7, 0, X86Feature::kEbx, 3},
    {"bmi2", 7, 0, X86Feature::kEbx, 8},
    {"f16c", 1, 0, X86Feature::kEcx, 29, X86Feature::kYmm},
    {"fma", 1, 0, X86Feature::kEcx, 12, X86Feature::kYmm},
    {"sse3", 1, 0, X86Feature::kEcx, 0},
    {"sse4.1", 1, 0, X86Feature::kEcx, 19},
    {"sse4.2", 1, 0, X86Feature::kEcx, 20},
    {"ssse3", 1, 0, X86Feature::kEcx, 9},
};

/// Where Linux's auxiliary vector reports an extension (asm/hwcap.h).
struct ArmFeature {
  enum Word : uint8_t { kHwcap = 16, kHwcap2 = 26 };

  const char* name;
  Word word;
  int bit;
};

inline constexpr ArmFeature kArmFeatures[] = {
    {"bf16", ArmFeature::kHwcap2, 14},   {"dotprod", ArmFeature::kHwcap, 20},
    {"fp16fml", ArmFeature::kHwcap, 23}, {"i8mm", ArmFeature::kHwcap2, 13},
    {"neon", ArmFeature::kHwcap, 1},
};

}  // namespace kiln::runtime
