#include "lib/runtime/cpu_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "lib/runtime/payload.h"

namespace kiln::runtime {
namespace {

#ifdef __x86_64__
enum Register { kEax, kEbx, kEcx, kEdx };
// The registers that the operating system must save, as bits of XCR0.
constexpr uint32_t kYmm = 0x06, kZmm = 0xe6;

struct Feature {
  const char* name;
  unsigned leaf, subleaf;
  Register reg;
  int bit;
  uint32_t state = 0;
};

constexpr Feature kFeatures[] = {
    {"sse3", 1, 0, kEcx, 0},
    {"ssse3", 1, 0, kEcx, 9},
    {"fma", 1, 0, kEcx, 12, kYmm},
    {"sse4.1", 1, 0, kEcx, 19},
    {"sse4.2", 1, 0, kEcx, 20},
    {"avx", 1, 0, kEcx, 28, kYmm},
    {"f16c", 1, 0, kEcx, 29, kYmm},
    {"bmi", 7, 0, kEbx, 3},
    {"avx2", 7, 0, kEbx, 5, kYmm},
    {"bmi2", 7, 0, kEbx, 8},
    {"avx512f", 7, 0, kEbx, 16, kZmm},
    {"avx512dq", 7, 0, kEbx, 17, kZmm},
    {"avx512bw", 7, 0, kEbx, 30, kZmm},
    {"avx512vl", 7, 0, kEbx, 31, kZmm},
    {"avx512vnni", 7, 0, kEcx, 11, kZmm},
    {"avxvnni", 7, 1, kEax, 4, kYmm},
};

bool isReported(const Feature& feature) {
  unsigned r[4] = {};
  __get_cpuid_count(feature.leaf, feature.subleaf, &r[kEax], &r[kEbx], &r[kEcx], &r[kEdx]);
  return (r[feature.reg] >> feature.bit & 1) != 0;
}

uint32_t savedState() {
  if (!isReported({"osxsave", 1, 0, kEcx, 27})) return 0;
  uint32_t low = 0, high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool cpuHas(const char* name) {
  for (const Feature& feature : kFeatures) {
    if (strcmp(feature.name, name) != 0) continue;
    return isReported(feature) && (savedState() & feature.state) == feature.state;
  }
  return false;
}
#else
bool cpuHas(const char* name) {
  constexpr unsigned long kHardwareCapabilities = 16, kAsimd = 1 << 1, kAsimdDot = 1 << 20;
  const unsigned long wanted = strcmp(name, "neon") == 0      ? kAsimd
                               : strcmp(name, "dotprod") == 0 ? kAsimdDot
                                                              : 0;
  return (getauxval(kHardwareCapabilities) & wanted) != 0;
}
#endif

}  // namespace

const char* missingFeature(const format::Header& variant) {
  for (const format::Text feature : view(variant.cpuFeatures)) {
    if (!cpuHas(textOf(feature))) return textOf(feature);
  }
  return nullptr;
}

}  // namespace kiln::runtime
