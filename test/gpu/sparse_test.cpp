// The block-sparse schedules.
#include <gmock/gmock.h>

#include "test/gpu/gpu_test.h"
#include "test/harness/pruned.h"

namespace kiln::test {
namespace {

using namespace ops;

/// With an epilogue, a symbolic size, a partial last panel, panels with no block, and no block at all.
int addPrunedProducts(Case& c) {
  const Val x = c.input({2, c.symbol("m", 5), 150});
  c.output(max(matmul(x, c.g.constant(pruned({150, 43}, 4, 4, 5))) + c.weight({43}), 0));
  c.output(matmul(x, c.g.constant(pruned({150, 200}, 150, 32, 2))));
  c.output(matmul(x, c.g.constant(pruned({150, 9}, 1, 1, 0))) + c.weight({9}));
  c.output(tanh(convolve(c.input({1, 70, 3, 5}), c.g.constant(pruned({38, 70, 1, 1}, 16, 1, 4))) / 4));
  return 4;
}

void expectSparse(const CompileOptions& options, const std::string& impl) {
  Case c;
  const int count = addPrunedProducts(c);
  EXPECT_TRUE(c.matches(options));
  EXPECT_EQ(c.kernelsUsing(impl), count);
}

struct Sparse : OnGpu {};
INSTANTIATE_TEST_SUITE_P(Gpu, Sparse, testing::Values("sm_80", "opencl"), nameOfTarget);

TEST_P(Sparse, AThreadForEachOutput) {
  for (const std::string knobs : {"block=1,rows=1", "block=16,rows=4"})
    expectSparse(options("bsr.threads:" + knobs), "bsr.threads");
}

TEST_P(Sparse, ATeamForEachOutput) {
  for (const std::string knobs : {"block=2,rows=2,team=4", "block=8,rows=1,team=64"})
    expectSparse(options("bsr.split:" + knobs), "bsr.split");
}

TEST(SparseOnAdreno, IsRight) { expectSparse(forcing("bsr", "adreno"), "bsr.threads"); }

TEST(SparseChoice, FollowsTheBlocksAndTheRows) {
  const auto choiceFor = [](const std::string& target, int64_t rows, Tensor weight) {
    Case c;
    c.output(matmul(c.input({rows, 768}), c.g.constant(std::move(weight))));
    Compilation compilation({target});
    compilation.start(std::move(c.model));
    compilation.runPasses();
    compilation.lower();
    return compilation.plan.kernels.back().impl + ":" + compilation.plan.kernels.back().config;
  };
  using testing::HasSubstr;
  for (const std::string target : {"cuda", "opencl"}) {
    EXPECT_THAT(choiceFor(target, 128, pruned({768, 3072}, 1, 16, 10)), HasSubstr("bsr.threads:block=16"));
    EXPECT_THAT(choiceFor(target, 1, pruned({768, 3072}, 1, 16, 10)), HasSubstr("bsr.split"));
    EXPECT_THAT(choiceFor(target, 128, pruned({768, 3072}, 1, 1, 2)), HasSubstr("tiled"));
  }
}

}  // namespace
}  // namespace kiln::test
