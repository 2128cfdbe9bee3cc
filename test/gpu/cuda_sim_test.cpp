// The test driver must catch what it claims to: each case plants a fault in the PTX inside a module.
#include <gmock/gmock.h>

#include "lib/module/module.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using testing::HasSubstr;

/// A matmul on tensor cores.
struct CudaSim : OnCuda {
  static Case& build(Case& c) {
    c.output(ops::matmul(c.input({64, 512}, DType::F16), c.weight({512, 64}, DType::F16)));
    return c;
  }

  double error() {
    return relativeError(Module(file.path, {.skip_checksums = 1}).run(c.inputs)[0], c.run()[0]);
  }
  void expectFault(const std::string& words) {
    testing::internal::CaptureStderr();
    EXPECT_THROW(error(), UserError);
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr(words));
  }

  Case c;
  CompiledCase file{build(c),
                    {.target = "cuda",
                     .arch = "sm_80",
                     .selection = {.forced = {"mma.tiled:tile_m=32,tile_n=32,part_m=16,split_k=1"}}}};
};

TEST_F(CudaSim, ShowsTwoSwappedOperandsOfTheInlineMma) {
  EXPECT_LT(error(), 1e-3);
  // mma... {d0, d1, d2, d3}, {a0, a1, a2, a3}, ...
  const std::string bytes = readFile(file.path);
  const size_t start = bytes.rfind("mma.sync"), a0 = bytes.find("}, {", start) + 4;
  const size_t a1 = bytes.find(", ", a0) + 2, end = bytes.find(',', a1);
  const std::string opening = bytes.substr(start, a0 - start);
  patchModule(file.path, opening,
              opening + bytes.substr(a1, end - a1) + ", " + bytes.substr(a0, a1 - 2 - a0));
  EXPECT_GT(error(), 0.05);
}

TEST_F(CudaSim, ShowsAMissingBarrier) {
  patchModule(file.path, "bar.sync", "//");
  expectFault("races with another thread");
}

TEST_F(CudaSim, RefusesAnUnknownInstruction) {
  patchModule(file.path, "ldmatrix.sync", "stmatrix");
  expectFault("the instruction is unknown");
}

}  // namespace
}  // namespace kiln::test
