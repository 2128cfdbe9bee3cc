// Each CPU conv schedule, forced, on awkward shapes.
#include <gmock/gmock.h>

#include <random>

#include "lib/driver/backends.h"
#include "lib/support/error.h"
#include "lib/target/cpu_spec.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

using namespace ops;

struct Layer {
  std::string name, impl;
  Ints input, weight;
  ConvForm form;
};

// With a bias, a residual and an activation, so that the epilogue is checked too.
void build(Case& c, const Layer& layer, bool symbolic) {
  Shape shape = toShape(layer.input);
  for (size_t axis = 0; symbolic && axis < shape.size(); ++axis) {
    if (axis != 1) shape[axis] = c.symbol(fmt::format("d{}", axis), layer.input[axis]);
  }
  const Val x = c.input(shape);
  Ints biasShape(shape.size() - 1, 1);
  biasShape[0] = layer.weight[0];
  const Val y = convolve(tanh(x), c.weight(layer.weight), layer.form) + c.weight(biasShape);
  c.output(max(y.shape() == x.shape() ? y + x : y, -1));
}

const Layer kLayers[] = {
    {"Winograd222", "winograd.f2x2x2", {1, 5, 3, 7, 5}, {7, 5, 3, 3, 3}},
    {"Winograd444", "winograd.f4x4x4", {2, 20, 5, 9, 11}, {20, 20, 3, 3, 3}},
    {"WinogradMixedStaged",
     "winograd.f2x4x6:staged=1",
     {1, 33, 4, 9, 13},
     {50, 33, 3, 3, 3},
     {.padsBefore = {0, 2, 1}, .padsAfter = {3, 0, 1}}},
    {"WinogradPerDepth", "winograd.f1x4x4", {1, 9, 11, 6, 7}, {17, 9, 5, 3, 3}, {.strides = {2, 1, 1}}},
    {"WinogradDepthOnly", "winograd.f4x1x1", {1, 3, 7, 13, 12}, {18, 3, 3, 7, 7}, {.strides = {1, 2, 2}}},
    {"WinogradFiveTaps", "winograd.f4x2", {1, 16, 14, 9}, {16, 16, 5, 5}},
    {"WinogradSevenTaps", "winograd.f2x2", {3, 8, 9, 10}, {4, 8, 7, 7}},
    {"WinogradLine", "winograd.f6", {1, 256, 100}, {24, 256, 3}, {.padsBefore = {5}}},
    {"WinogradStrided", "winograd.f2x3x4", {2, 17, 7, 12, 15}, {20, 17, 3, 3, 3}, {.strides = {2, 2, 2}}},
    {"WinogradStridedLong", "winograd.f4x2", {1, 3, 23, 20}, {16, 3, 7, 4}, {.strides = {2, 2}}},
    {"WinogradDilatedRows", "winograd.f1x4", {1, 18, 11, 9}, {16, 18, 3, 3}, {.dilations = {3, 1}}},
    {"WinogradManyBoxes",
     "winograd.f2x2x2:block_tiles=1,rows=4,staged=0",
     {2, 16, 7, 9, 11},
     {70, 16, 3, 3, 3}},
    {"PlanarFewClasses", "planar", {2, 21, 5, 9, 13}, {2, 21, 1, 1, 1}},
    {"PlanarManyClasses", "planar", {1, 32, 37, 41}, {59, 32, 1, 1}},
    {"WinogradTemporal", "winograd.f4x1x1:staged=0", {2, 45, 9, 7, 11}, {70, 45, 3, 1, 1}},
    {"WinogradTemporalInPlace", "winograd.f2x1x1:staged=0,vectors=2", {1, 20, 5, 13, 11}, {8, 20, 3, 1, 1}},
    {"WinogradOnePixel", "winograd.f4x4", {1, 1, 1, 1}, {1, 1, 3, 3}},
    {"WinogradTenPoints", "winograd.f8x1", {1, 20, 19, 5}, {18, 20, 3, 1}},
    {"WinogradWidePlaces", "winograd.f3x5", {1, 100, 7, 23}, {9, 100, 3, 3}},
    {"LongStencil", "long_stencil.f4x1x1", {2, 24, 9, 10, 37}, {24, 1, 7, 7, 7}, {.groups = 24}},
    {"LongStencilOfManyBoxes",
     "long_stencil.f1x6x1:block_tiles=4,width=6",
     {1, 37, 5, 13, 17},
     {37, 1, 3, 5, 5},
     {.groups = 37}},
    {"LongStencilStrided",
     "long_stencil.f3x1",
     {1, 19, 14, 41},
     {19, 1, 7, 4},
     {.strides = {2, 3}, .dilations = {1, 2}, .groups = 19}},
    {"DepthwiseDoubling", "depthwise", {1, 21, 5, 11}, {42, 1, 3, 3}, {.groups = 21}},
    {"GroupsWidening", "depthwise", {2, 15, 4, 9}, {20, 3, 3, 3}, {.groups = 5}},
    {"GroupsNarrowing", "depthwise", {1, 44, 4, 9}, {22, 4, 3, 3}, {.groups = 11}},
    {"GroupsOfWholeVectors", "depthwise", {1, 10, 4, 9}, {32, 5, 3, 3}, {.groups = 2}},
    {"DirectStrided", "direct", {2, 20, 9, 8, 7}, {90, 20, 3, 3, 3}, {.strides = {2, 2, 2}}},
    {"DirectDilatedGrouped", "direct", {1, 27, 13, 11}, {15, 9, 3, 2}, {.dilations = {2, 3}, .groups = 3}},
    {"DirectFewChannels", "direct", {1, 3, 23, 21}, {35, 3, 7, 7}, {.strides = {2, 2}}},
    {"DirectUnpadded", "direct", {1, 12, 9, 9}, {8, 12, 3, 3}, {.padsBefore = {0, 0}}},
    {"DirectDeep", "direct", {1, 1100, 5, 3}, {70, 1100, 1, 1}},
    {"DirectPaddedPointwise", "direct", {1, 10, 6}, {10, 10, 1}, {.padsBefore = {2}}},
    {"Depthwise", "depthwise", {2, 21, 17, 19}, {21, 1, 3, 3}, {.groups = 21}},
    {"DepthwiseLarge", "depthwise", {1, 16, 9, 40}, {16, 1, 7, 13}, {.strides = {2, 2}, .groups = 16}},
    {"DepthwiseVolume",
     "depthwise",
     {1, 9, 4, 5, 30},
     {9, 1, 3, 3, 3},
     {.dilations = {1, 2, 2}, .groups = 9}},
    {"GroupsOfFour", "depthwise", {1, 28, 8, 11}, {28, 4, 3, 3}, {.groups = 7}},
    {"GroupsOfSixteen", "depthwise", {1, 48, 7, 7}, {48, 16, 3, 3}, {.strides = {2, 1}, .groups = 3}},
};

class CpuConv : public testing::TestWithParam<Layer> {};

TEST_P(CpuConv, IsRightWithFixedAndSymbolicSizes) {
  for (const bool symbolic : {false, true}) {
    Case c;
    build(c, GetParam(), symbolic);
    EXPECT_TRUE(c.matches(forcing(GetParam().impl))) << (symbolic ? "symbolic" : "fixed");
    EXPECT_EQ(c.kernelsUsing(GetParam().impl.substr(0, GetParam().impl.find(':'))), 1);
    EXPECT_EQ(c.kernelsUsing("weight_transform"), 0);
  }
}

TEST_P(CpuConv, IsRightUnderRandomLegalConfigs) {
  Case c;
  build(c, GetParam(), false);
  const CompileOptions options = forcing(GetParam().impl);
  const auto backend = makeBackend(options);
  selectImplementations(c.model.graph, *backend, options.selection);
  Node& conv = **std::ranges::find_if(c.model.graph.nodes, [](const auto& node) { return node->is("conv"); });
  std::mt19937 random(7);
  for (int trial = 0; trial < 2; ++trial) {
    for (int step = 0; step < 8; ++step) {
      const std::vector<Config> neighbors =
          backend->implementationOf(conv)->neighbors(conv, conv.choice.config, backend->target);
      conv.choice.config = neighbors[random() % neighbors.size()];
    }
    EXPECT_TRUE(c.matches({.disabledPasses = {"fold-scales"}}));
    EXPECT_EQ(c.kernelsUsing(backend->describe(conv)), 1);
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuConv, testing::ValuesIn(kLayers),
                         [](const auto& info) { return info.param.name; });

// Each level has its own vector width, masks and registers. The tests above have run on the host's.
class X86Levels : public testing::TestWithParam<std::string> {};

TEST_P(X86Levels, RunEveryConvRight) {
  const std::string arch = "x86-64" + GetParam();
  if (!hostCpu().isX86() || !std::ranges::includes(hostCpu().features, namedCpu(arch).features))
    GTEST_SKIP() << "this CPU cannot run " << arch;
  for (const Layer& layer : kLayers) {
    for (const bool symbolic : {false, true}) {
      Case c;
      build(c, layer, symbolic);
      CompileOptions options = forcing(layer.impl);
      options.arch = arch;
      EXPECT_TRUE(c.matches(options)) << layer.name << (symbolic ? ", symbolic" : "");
      EXPECT_EQ(c.kernelsUsing(layer.impl.substr(0, layer.impl.find(':'))), 1) << layer.name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, X86Levels, testing::Values("", "-v2", "-v3", "-v4"),
                         [](const auto& info) { return fmt::format("v{}", info.index + 1); });

TEST(CpuConvWeights, AreTransformedAtRunTimeWhenTheyAreAnInput) {
  Case c;
  c.output(convolve(c.input({1, 6, 5, 6, 7}), c.input({19, 6, 3, 3, 3})));
  EXPECT_TRUE(c.matches(forcing("winograd.f1x2x4")));
  EXPECT_EQ(c.kernelsUsing("winograd_weight_transform"), 1);
  EXPECT_TRUE(c.matches(forcing("direct")));
}

// It takes a row of the tile at once, whose lanes are then no power of two.
TEST(CpuConvEpilogue, TakesAnyOpThreeRegistersAtATime) {
  Case c;
  const Val x = c.input({1, 16, 5, 7});
  const auto sums = [&] { return convolve(x, c.weight({53, 16, 1, 1})); };
  c.output(erf(sums()));
  c.output(sin(sums() + 3));
  c.output(pow(abs(sums()) + 1, c.weight({53, 1, 1})));
  c.output(cast(cast(exp(sums()), DType::F64) * 2, DType::F32));
  EXPECT_TRUE(c.matches(forcing("direct:vectors=3,rows=3")));
}

TEST(CpuConvInput, IsReadRightByAStridedPointwiseConv) {
  Case c;
  c.output(convolve(c.input({2, 24, 7, c.symbol("w", 10)}), c.weight({20, 24, 1, 1}), {.strides = {2, 3}}));
  EXPECT_TRUE(c.matches(forcing("direct")));
}

TEST(CpuConvSelection, PrefersWinogradForAVolumeUnlessWeightsMayNotGrow) {
  Case c;
  c.output(convolve(c.input({1, 32, 8, 16, 16}), c.weight({32, 32, 3, 3, 3})));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("winograd"), 1);
  EXPECT_TRUE(c.matches({.selection = {.maxWeightGrowth = 1}}));
  EXPECT_EQ(c.kernelsUsing("direct"), 1);
}

TEST(CpuConvSelection, TakesALongDepthwiseFilterToWinogradWithTheNormAfterIt) {
  Case c;
  const Val y = convolve(c.input({1, 24, 16, 20, 24}), c.weight({24, 1, 7, 7, 7}), {.groups = 24});
  c.output(normalize(y, {2, 3, 4}, 1e-5));
  EXPECT_TRUE(c.matches({.arch = "x86-64"}));
  EXPECT_EQ(c.kernelsUsing("long_stencil"), 1);
  EXPECT_EQ(c.kernelsUsing("moments"), 0);
}

TEST(CpuConvOutliers, StayWithinTheWindowsOfALongStencil) {
  Case c;
  c.output(convolve(c.input({1, 19, 13, 9}), c.weight({19, 1, 7, 3}), {.groups = 19}));
  c.inputs[0].setDouble(c.inputs[0].size() - 1, NAN);
  EXPECT_TRUE(c.matches(forcing("long_stencil.f4x1")));
}

TEST(CpuConvSelection, SaysWhyAForcedImplementationCannotBeUsed) {
  Case c;
  c.output(convolve(c.input({1, 8, 9, 9}), c.weight({8, 8, 3, 3}), {.strides = {3, 3}}));
  EXPECT_THAT([&] { c.run(forcing("winograd")); },
              testing::ThrowsMessage<UserError>(testing::HasSubstr("no axis has stride 1")));
}

// The largest tiles that selection allows, on deep sums, come closest to the bound.
TEST(CpuConvAccuracy, HoldsForTheLargestTiles) {
  for (const auto& [channels, impl] : {std::pair(32, "winograd.f4x5x5"),
                                       {32, "winograd.f5x5x5"},
                                       {32, "winograd.f2x2x8"},
                                       {128, "winograd.f4x4x6"},
                                       {256, "winograd.f4x4x4"}}) {
    Case c;
    c.output(convolve(max(c.input({1, channels, 4, 8, 12}), 0), c.weight({16, channels, 3, 3, 3})));
    EXPECT_TRUE(c.matches(forcing(impl))) << impl;
  }
}

TEST(CpuConvTranspose, RunsAsAPlainConvOverPhases) {
  const Window windows[] = {{{2, 2}, {2, 2}, {1, 1}, {0, 0}, {10, 12}},
                            {{3, 4}, {2, 3}, {1, 1}, {1, 2}, {10, 17}},
                            {{3, 1}, {1, 2}, {2, 1}, {1, -1}, {7, 13}}};
  for (const Window& window : windows) {
    Case c;
    c.output(convTranspose(c.input({2, 10, 5, 6}), c.weight({10, 9, window.filter[0], window.filter[1]}),
                           window, 2) +
             1);
    EXPECT_TRUE(c.matches());
    EXPECT_EQ(c.kernelsUsing("conv_transpose"), 0);
    EXPECT_TRUE(c.matches({.level = 0}));
  }
}

TEST(CpuConvTranspose, IsAStencilIfDepthwise) {
  const Window windows[] = {{{7, 7}, {2, 2}, {1, 1}, {3, 3}, {9, 37}},
                            {{3, 4}, {2, 3}, {2, 2}, {1, 2}, {11, 59}},
                            {{2, 1}, {1, 4}, {1, 1}, {0, -1}, {6, 78}}};
  for (const Window& window : windows) {
    for (const int64_t channels : {24, 13}) {
      Case c;
      const Val weight = c.weight({channels, 1, window.filter[0], window.filter[1]});
      Window symbolic = window;
      const Expr width = c.symbol("width", 19);
      symbolic.size[1] = window.size[1] + (width - 19) * window.strides[1];
      c.output(convTranspose(c.input({2, channels, 5, 19}), weight, window, channels) + 1);
      c.output(convTranspose(c.input({1, channels, 5, width}), weight, symbolic, channels));
      EXPECT_TRUE(c.matches());
      EXPECT_EQ(c.kernelsUsing("depthwise.transposed"), 2);
    }
  }
}

}  // namespace
}  // namespace kiln::test
