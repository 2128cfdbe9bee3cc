// Several layers in one kernel: each task computes a box of the first into scratch, and from that a box of
// the next.
#include <gmock/gmock.h>

#include <cmath>

#include "lib/driver/compiler.h"
#include "lib/module/module.h"
#include "lib/reference/evaluator.h"
#include "lib/support/temporary_folder.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

using namespace ops;

struct Layers {
  std::string name;
  std::vector<std::string> forced;
  ConvForm second;
};

class Chains : public testing::TestWithParam<Layers> {};

INSTANTIATE_TEST_SUITE_P(
    , Chains,
    testing::Values(Layers{"Direct", {"direct"}, {.strides = {2, 1}, .dilations = {1, 2}}},
                    Layers{"Depthwise", {"depthwise", "direct"}, {.groups = 16}},
                    Layers{"Winograd", {"winograd.f4x2:staged=0"}}),
    [](const auto& info) { return info.param.name; });

TEST_P(Chains, ComputeAnyBoxThroughScratchWithAndWithoutOutliers) {
  const Layers& layers = GetParam();
  Case c;
  // Channels-last at both ends needs no copies.
  const Val x = transpose(c.input({2, 18, 14, 8}), {0, 3, 1, 2});
  const Val hidden = max(convolve(x, c.weight({16, 8, 3, 3})) + c.weight({16, 1, 1}), 0);
  const Val y = convolve(hidden, c.weight({16, 16 / layers.second.groups, 3, 3}), layers.second);
  c.output(transpose(y, {0, 2, 3, 1}) + 1);

  Compilation compiled({.selection = {.forced = layers.forced}});
  compiled.start({clone(c.model.graph), c.model.outputNames});
  compiled.runPasses();
  Node& last = *compiled.model.graph.results[0]->producer;
  last.marks.taskBox = {1, 16, 3, 7};
  last.inputs[0]->producer->marks.isChained = true;
  compiled.lower();
  EXPECT_THAT(compiled.plan.kernels.back().impl, testing::HasSubstr("+"));
  const TemporaryFolder folder;
  compiled.write(folder.file("chain.so"));
  Module module(folder.file("chain.so"));
  EXPECT_LT(relativeError(module.run(c.inputs)[0], evaluate(c.model.graph, c.inputs)[0]), kLayerBound);
  c.inputs[0].setDouble(1000, NAN);
  EXPECT_LT(relativeError(module.run(c.inputs)[0], evaluate(c.model.graph, c.inputs)[0]), kLayerBound);
}

void addInvertedBottleneck(Case& c, int64_t size) {
  const Val x = transpose(c.input({1, size, size, size, 8}), {0, 4, 1, 2, 3});
  const Val wide = max(convolve(x, c.weight({64, 8, 1, 1, 1})), 0);
  c.output(transpose(convolve(wide, c.weight({8, 64, 1, 1, 1})) + x, {0, 2, 3, 4, 1}) + 1);
}

TEST(ChainKernels, KeepsALargeTensorOutOfMemoryAndLeavesASmallOne) {
  for (const char* precision : {"fp32", "fp16"}) {
    Case large, small;
    addInvertedBottleneck(large, 40);
    addInvertedBottleneck(small, 6);
    const CompileOptions options{.precision = precision};
    const double bound = options.precision == "fp32" ? kLayerBound : 2e-3;
    EXPECT_TRUE(large.matches(options, bound));
    EXPECT_EQ(large.kernelsUsing("+"), 1);
    EXPECT_TRUE(small.matches(options, bound));
    EXPECT_EQ(small.kernelsUsing("+"), 0);
  }
}

TEST(InputBoxes, CoverTheWindowAndStayInsideTheTensor) {
  Case c;
  const Val x = c.input({2, 8, 20, 20});
  const Box box{{1, 0, 0, 6}, {1, 4, 3, 4}};
  const Box underConv = inputBoxOf(*convolve(x, c.weight({4, 8, 3, 3}), {.strides = {2, 2}})->producer, box);
  EXPECT_EQ(underConv.start, (Exprs{1, 0, 0, 11}));
  EXPECT_EQ(underConv.size, (Shape{1, 8, 7, 9}));
  EXPECT_EQ(inputBoxOf(*exp(x)->producer, box).start, box.start);
  EXPECT_EQ(inputBoxOf(*softmax(x, {3})->producer, box).size, x.shape());
}

}  // namespace
}  // namespace kiln::test
