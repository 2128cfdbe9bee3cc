// The tensor-core conv that stages its input with a halo.
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

struct HaloConv : OnTensorCores {};
INSTANTIATE_TEST_SUITE_P(Gpu, HaloConv, kEachTensorCore, nameOfLowered);

TEST_P(HaloConv, AnyRankStrideDilationAndGroups) {
  Case c;
  c.output(
      max(convolve(c.input({2, 24, 5, 7, 11}), c.weight({37, 24, 3, 3, 3})) + c.weight({37, 1, 1, 1}), 0));
  c.output(convolve(c.input({1, 16, c.symbol("h", 13), 21}), c.weight({20, 8, 2, 5}),
                    {.strides = {2, 3}, .dilations = {3, 2}, .padsBefore = {0, 4}, .groups = 2}));
  c.output(convolve(c.input({3, 8, c.symbol("n", 50)}), c.input({16, 8, 4}), {.strides = {2}}));
  EXPECT_TRUE(c.matches(options("mma.halo"), GetParam().bound));
  EXPECT_EQ(c.kernelsUsing("mma.halo"), 3);
}

TEST_P(HaloConv, TakesAPrologueAndSplitsItsChannels) {
  Case c;
  const Val scaled = c.input({1, 9, 10, 40}) * c.weight({40}) + 1;
  const Val causal =
      pad(transpose(scaled, {0, 3, 1, 2}), c.g.scalar(DType::F32, 0.5), {0, 0, 2, 0}, {0, 0, 0, 0});
  c.output(transpose(convolve(causal, c.weight({32, 40, 3, 3}), {.padsBefore = {0, 1}}), {0, 2, 3, 1}));
  EXPECT_TRUE(c.matches(options("mma.halo:tile_k=16,split_k=2,stages=2"), GetParam().bound));
  EXPECT_EQ(c.impls.size(), 1);
}

TEST_P(HaloConv, StagesItsNextChannelsWhileItMultiplies) {
  Case c;
  const Val x = c.input({1, 4, 8, 9, 40}), weight = c.weight({32, 40, 3, 3, 3});
  for (const Val input : {x, x * c.weight({40}) + 1})
    c.output(convolve(transpose(input, {0, 4, 1, 2, 3}), weight));
  for (const char* stages : {"2", "4"}) {
    const std::string knobs = ":tile_m=128,tile_n=32,tile_k=16,part_m=64,part_n=32,split_k=1,stages=";
    EXPECT_TRUE(c.matches(options("mma.halo" + knobs + stages), GetParam().bound));
  }
}

TEST_P(HaloConv, SharesASlicesDepthAmongWarps) {
  Case c;
  const Val x = c.input({2, 3, 7, 9, 72}), weight = c.weight({24, 72, 3, 3, 3});
  c.output(convolve(transpose(x, {0, 4, 1, 2, 3}), weight));
  const Val sums = convolve(transpose(x * c.weight({72}) + 1, {0, 4, 1, 2, 3}), weight);
  const auto [means, variances] = moments(sums, {2, 3, 4});
  c.output(means);
  c.output(variances);
  const std::string knobs = ":tile_m=32,tile_n=16,tile_k=32,part_m=32,part_n=16,split_k=1,stages=2,warps_k=2";
  EXPECT_TRUE(c.matches(options("mma.halo" + knobs), GetParam().bound));
  EXPECT_EQ(c.kernelsUsing("mma.halo"), 2);
  EXPECT_EQ(c.kernelsUsing("moments"), 0);
}

}  // namespace
}  // namespace kiln::test
