// Winograd in one launch, on each engine that multiplies its points.
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

struct Engine {
  std::string arch, precision, impl;
  double bound;
};

struct FusedWinograd : OnCuda, testing::WithParamInterface<Engine> {
  static void check(Case& c, const std::string& knobs, int count) {
    const auto& [arch, precision, impl, bound] = GetParam();
    EXPECT_TRUE(c.matches(
        {.target = "cuda", .arch = arch, .precision = precision, .selection = {.forced = {impl + knobs}}},
        bound))
        << knobs;
    EXPECT_EQ(c.kernelsUsing(impl), count) << knobs;
  }
};
// Turing has room for only one step's inputs.
INSTANTIATE_TEST_SUITE_P(Gpu, FusedWinograd,
                         testing::Values(Engine{"sm_75", "fp32", "conv.fused.winograd", kLayerBound},
                                         Engine{"sm_86", "fp32", "conv.fused.winograd", kLayerBound},
                                         Engine{"sm_90", "fp32", "tf32x3.fused.winograd", kLayerBound},
                                         Engine{"sm_80", "tf32", "mma.fused.winograd", 4e-3}),
                         [](const auto& info) { return info.param.arch; });

TEST_P(FusedWinograd, AnyRankAndStride) {
  Case c;
  const Val y = convolve(max(c.input({2, 7, 3, 9, 14}), -0.5), c.weight({37, 7, 3, 3, 3}));
  c.output(max(y + c.input(y.shape()), 0));
  c.output(convolve(c.input({1, 20, c.symbol("h", 11), 10}), c.input({6, 20, 3, 3})));
  // Its 25 points leave the last warp only one.
  c.output(convolve(c.input({1, 16, 17, 18}), c.weight({16, 16, 3, 3}), {.strides = {2, 2}}));
  for (const char* knobs : {":columns=16,tile1=2", ":columns=32"}) check(c, knobs, 3);
}

TEST_P(FusedWinograd, PlanesShareTheirInputs) {
  Case c;
  c.output(convolve(c.input({1, 19, c.symbol("d", 15), 9, 7}), c.weight({33, 19, 3, 3, 3})));
  c.output(convolve(c.input({2, 12, 4, 13, 14}), c.weight({8, 12, 2, 3, 3}), {.padsBefore = {0, 1, 1}}));
  c.output(convolve(c.input({1, 9, 7, 6, 6}), c.weight({8, 9, 3, 3, 3}), {.strides = {2, 1, 1}}));
  check(c, ".f1x4x4:columns=32", 3);
}

}  // namespace
}  // namespace kiln::test
