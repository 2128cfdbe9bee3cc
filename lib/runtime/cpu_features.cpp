#include "lib/runtime/cpu_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "lib/runtime/cpu_feature_list.h"
#include "lib/runtime/payload.h"

namespace kiln::runtime {
namespace {

#ifdef __x86_64__
bool isReported(const X86Feature& feature) {
  unsigned r[4] = {};
  __get_cpuid_count(feature.leaf, feature.subleaf, &r[0], &r[1], &r[2], &r[3]);
  return (r[feature.reg] >> feature.bit & 1) != 0;
}

uint32_t savedState() {
  if (!isReported({"osxsave", 1, 0, X86Feature::kEcx, 27})) return 0;
  uint32_t low = 0, high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool cpuHas(const char* name) {
  for (const X86Feature& feature : kX86Features) {
    if (strcmp(feature.name, name) != 0) continue;
    return isReported(feature) && (savedState() & feature.state) == feature.state &&
           (feature.state != X86Feature::kTiles || mayUseTiles());
  }
  return false;
}
#else
bool cpuHas(const char* name) {
  for (const ArmFeature& feature : kArmFeatures) {
    if (strcmp(feature.name, name) == 0) return (armCapabilities(feature.word) >> feature.bit & 1) != 0;
  }
  return false;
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
