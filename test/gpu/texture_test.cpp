// --target adreno, on whatever OpenCL device has images.
#include <gmock/gmock.h>

#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

/// An inverted residual block between a picture and a pool: six kernels, and five tensors between them.
void addMobileBlock(Case& c) {
  const Val stem = max(convolve(c.input({2, 3, 21, 26}), c.weight({8, 3, 3, 3}), {.strides = {2, 2}}), 0);
  const Val wide = max(convolve(stem, c.weight({24, 8, 1, 1})), 0);
  const Val mixed = convolve(wide, c.weight({24, 1, 3, 3}), {.groups = 24});
  const Val y = convolve(mixed, c.weight({8, 12, 1, 3}), {.groups = 2}) + stem;
  const Val pooled =
      pool(y, {{1, 1, 2, 2}, {1, 1, 2, 2}, {1, 1, 1, 1}, {0, 0, 0, 0}, {2, 8, 5, 6}}, Reducer::Max);
  c.output(reduce(convolve(pooled, c.weight({5, 8, 1, 1})), {3}, Reducer::Sum));
}

TEST(Textures, HoldAChainFromItsFirstConvToItsLast) {
  Case c;
  addMobileBlock(c);
  EXPECT_TRUE(c.matches({"adreno"}));
  EXPECT_EQ(c.kernelsUsing("texture"), 6);

  const TemporaryFolder folder;
  const Plan plan = compile({clone(c.model.graph), c.model.outputNames},
                            {.target = "adreno", .arch = "aarch64"}, folder.file("arm.so"));
  EXPECT_EQ(std::ranges::count_if(plan.storages, [](const Storage& each) { return each.image.has_value(); }),
            5);
  EXPECT_LT(plan.images.size(), 5);
}

TEST(Textures, StoreHalvesOnlyWhenAsked) {
  Case c;
  addMobileBlock(c);
  const double error = relativeError(c.run({.target = "adreno", .precision = "fp16"})[0], c.run()[0]);
  EXPECT_THAT(error, testing::AllOf(testing::Gt(kLayerBound), testing::Lt(2e-3)));
}

TEST(Textures, FoldLongRowsAndLeaveOddTensorsInBuffers) {
  Case c;
  const auto twoConvs = [&](Val x, int64_t channels) {
    return convolve(convolve(x, c.weight({channels, 2, 3})), c.weight({3, channels, 3}));
  };
  c.output(twoConvs(c.input({1, 2, 9001}), 4));
  c.output(twoConvs(c.input({1, 2, 13}), 6));
  c.output(twoConvs(c.input({1, 2, c.symbol("n", 13)}), 4));
  EXPECT_TRUE(c.matches({"adreno"}));
  EXPECT_EQ(c.kernelsUsing("texture"), 2);
}

}  // namespace
}  // namespace kiln::test
