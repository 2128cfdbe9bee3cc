// libFuzzer's entry point. KILN_FUZZ_TARGET names the target.
#include <cstdint>
#include <cstdlib>

#include "test/fuzz/targets.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name for it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto target = kiln::test::fuzzTargets().at(std::getenv("KILN_FUZZ_TARGET"));
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
