// The test driver must catch what it claims to: each case plants a fault in the source inside a module.
#include <gmock/gmock.h>

#include "lib/module/module.h"
#include "lib/support/error.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

struct CudaSim : OnCuda {
  /// The error of a tiled matmul after `from` has been overwritten with `to` at its last place.
  static double errorAfter(const std::string& from, const std::string& to) {
    Case c;
    c.output(ops::matmul(c.input({64, 128}), c.weight({128, 64})));
    const CompiledCase file(c, {.target = "cuda",
                                .arch = "sm_80",
                                .selection = {.forced = {"tiled:tile_m=32,tile_n=32,split_k=1"}}});
    std::string bytes = readFile(file.path);
    bytes.replace(bytes.rfind(from), to.size(), to);
    writeFile(file.path, bytes);
    return relativeError(Module(file.path).run(c.inputs)[0], c.run()[0]);
  }
};

TEST_F(CudaSim, ShowsAMissingBarrierOrWait) {
  EXPECT_GT(errorAfter("    BARRIER();", "              "), 0.1);
  EXPECT_GT(errorAfter("await_copies<1>", "await_copies<2>"), 0.1);
}

TEST_F(CudaSim, FailsOnDivergenceAndMisalignment) {
  EXPECT_THROW(errorAfter("// Fetch a later slice", "if (THREAD) BARRIER();//"), UserError);
  EXPECT_THROW(errorAfter("(shared_memory + 0)", "(shared_memory + 4)"), UserError);
}

}  // namespace
}  // namespace kiln::test
