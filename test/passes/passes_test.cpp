// Each pass, by the kernels that it leaves and by the numbers that they give.
#include <gmock/gmock.h>

#include "lib/driver/compiler.h"
#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"
#include "test/harness/harness.h"
#include "test/harness/unguarded.h"

namespace kiln::test {
namespace {

using namespace ops;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string_view> opsOf(const Graph& graph) {
  std::vector<std::string_view> names;
  for (const auto& node : graph.nodes) {
    if (!node->is("constant")) names.push_back(node->op->name);
  }
  return names;
}

TEST(FoldConstants, FoldsArithmeticButNotAHugeBroadcast) {
  Case c;
  c.output(c.input({3}) + sqrt(abs(c.weight({3}))));
  c.output(broadcast(c.weight({1}), {4096, 4096}));
  foldConstants(c.model.graph);
  EXPECT_THAT(opsOf(c.model.graph), ElementsAre("add", "broadcast"));
}

TEST(Simplify, CancelsMovementAndAbsorbsPadding) {
  Case c;
  const Val x = c.input({1, 8, 5, 6});
  const Val same =
      reshape(reshape(transpose(transpose(x, {0, 2, 3, 1}), {0, 3, 1, 2}), {240}), x.shape()) * 1;
  c.output(
      convolve(pad(same, c.g.scalar(DType::F32, 0), {0, 0, 1, 2}, {0, 0, 2, 0}), c.weight({4, 8, 3, 3})));
  EXPECT_TRUE(c.matches());
  simplify(c.model.graph);
  EXPECT_THAT(opsOf(c.model.graph), ElementsAre("conv"));
}

TEST(RaiseSlices, LeavesOnlyIndicesThatDoNotCountEvenly) {
  Case c;
  const Val x = c.input({4, 5, 6});
  const auto indices = [&](const Ints& shape, const Ints& values) {
    return c.g.constant(Tensor::ofInts(DType::I64, shape, values));
  };
  const Val rows = broadcast(indices({2, 1, 1}, {1, 2}), {2, 5, 3});
  const Val patched =
      scatter(x, c.input({2, 5, 3}), {rows, indices({3}, {3, 4, 5})}, {kIndexed, 1, kIndexed});
  c.output(take(patched, indices({3}, {4, 2, 0}), 1));
  c.output(take(x, indices({3}, {0, 1, 3}), 1));
  c.output(take(x, indices({2}, {-1, 0}), 1));
  c.output(scatter(x, c.input({4, 5, 2}), {indices({2}, {3, 3})}, {0, 1, kIndexed}));
  EXPECT_TRUE(c.matches());
  raiseSlices(c.model.graph);
  const std::vector<std::string_view> names = opsOf(c.model.graph);
  EXPECT_EQ(std::ranges::count(names, "gather"), 2);
  EXPECT_EQ(std::ranges::count(names, "scatter"), 1);
}

TEST(Simplify, TakesASliceFromThePartThatHoldsIt) {
  Case c;
  const Val whole = concat({c.input({2, 3}), c.input({2, 7}), c.input({2, 2})}, 1);
  c.output(sliceAxis(slice(whole, {0, 11}, {1, -2}, {2, 6}), 1, 1, 3));
  EXPECT_TRUE(c.matches());
  simplify(c.model.graph);
  EXPECT_THAT(opsOf(c.model.graph), ElementsAre("slice"));
}

TEST(Simplify, SeparatesALargePool) {
  Case c;
  c.output(pool(c.input({1, 5, 4, 6, 7}),
                {{1, 1, 3, 3, 3}, Ints(5, 1), {1, 1, 1, 2, 1}, {0, 0, 1, 2, 0}, {1, 5, 4, 6, 5}},
                Reducer::Max));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("pool"), 3);
}

TEST(EliminateCommonSubexpressions, MergesOnlyEqualNodes) {
  Case c;
  const Val x = c.input({4});
  c.output(exp(x + 1) * exp(x + 1) - exp(x + 2));
  eliminateCommonSubexpressions(c.model.graph);
  EXPECT_THAT(opsOf(c.model.graph), ElementsAre("add", "exp", "mul", "add", "exp", "sub"));
}

TEST(RaiseNorms, FindsLayerAndRmsNorm) {
  Case c;
  const Val x = c.input({5, 24});
  const Val centered = x - mean(x, {1});
  c.output(centered / sqrt(mean(pow(centered, 2), {1}) + 1e-5));
  c.output(x * (1 / sqrt(mean(pow(x, 2), {1}) + 1e-6)));
  EXPECT_TRUE(c.matches());
  EXPECT_THAT(c.impls, ElementsAre(HasSubstr("normalize"), HasSubstr("normalize")));
}

TEST(FoldScales, FoldsAChannelsScaleButNotAColumns) {
  for (const bool perChannel : {true, false}) {
    Case c;
    const Val biased = convolve(c.input({1, 8, 8, 8}), c.weight({8, 8, 3, 3})) + c.weight({8, 1, 1});
    c.output(biased * c.weight(perChannel ? Ints{8, 1, 1} : Ints{8}) + c.weight({8, 1, 1}));
    EXPECT_TRUE(c.matches());
    foldScales(c.model.graph);
    foldConstants(c.model.graph);
    EXPECT_EQ(opsOf(c.model.graph).size(), perChannel ? 2 : 4);
  }
}

TEST(SplitNorms, LeavesANormsTailToTheNextConv) {
  Case c;
  const Val x = convolve(c.input({2, 4, 8, 12, 12}), c.weight({16, 4, 1, 1, 1})) + 30;
  const Val y = convolve(max(normalize(x, {2, 3, 4}, 1e-5), 0), c.weight({16, 16, 3, 3, 3}));
  c.output(transpose(y, {0, 2, 3, 4, 1}));  // Channels-last, so that no transposition is counted.
  EXPECT_TRUE(c.matches(forcing("winograd")));
  EXPECT_EQ(c.kernelsUsing("moments"), 1);
  EXPECT_EQ(c.kernelsUsing("map"), 1);  // The scale of each channel.
}

TEST(DelayActivations, LeavesASkipConnectionNoPassOfItsOwn) {
  Case c;
  const Val raw = convolve(c.input({2, 8, 6, 10, 12}), c.weight({20, 8, 3, 3, 3}));
  const Val scaled = normalize(raw, {2, 3, 4}, 1e-5) * c.weight({20, 1, 1, 1}) + c.weight({20, 1, 1, 1});
  const Val skip = max(scaled, scaled * 0.1);
  const Val deeper = convolve(skip, c.weight({12, 20, 3, 3, 3}));
  c.output(convolve(concat({deeper, skip}, 1), c.weight({8, 32, 3, 3, 3})));
  const auto largeMaps = [&](CompileOptions options) {
    options.selection.forced = {"winograd.f2x2x2:staged=0"};
    EXPECT_TRUE(c.matches(options));
    const TemporaryFolder folder;
    const Plan plan = compile({clone(c.model.graph), c.model.outputNames}, options, folder.file("m.so"));
    return std::ranges::count_if(plan.kernels, [&](const KernelSummary& kernel) {
      return kernel.impl == "cpu.generic.map" && kernel.bytes >= 2 * typical(raw->type.byteSize());
    });
  };
  EXPECT_EQ(largeMaps({}), 0);
  EXPECT_EQ(largeMaps({.disabledPasses = {"delay-activations"}}), 1);
}

TEST(DelayActivations, LeavesAResidualBlocksInputNoPassOfItsOwn) {
  Case c;
  const Val x = max(normalize(convolve(c.input({1, 8, 24, 24}), c.weight({16, 8, 3, 3})), {2, 3}, 1e-5), 0);
  c.output(convolve(x, c.weight({16, 16, 3, 3})) + x);
  CompileOptions options = forcing("winograd.f2x2:staged=0");
  EXPECT_TRUE(c.matches(options));
  const size_t kernels = c.impls.size();
  options.disabledPasses = {"delay-activations"};
  EXPECT_TRUE(c.matches(options));
  EXPECT_EQ(c.impls.size(), kernels + 1);
}

TEST(Fuse, PutsAChainADiamondAndAResidualIntoTheMatmul) {
  Case c;
  const Val x = c.input({7, 20});
  const Val y = matmul(x, c.weight({20, 20})) + c.weight({20});
  c.output(y / (1 + exp(-y)) + x);
  EXPECT_TRUE(c.matches());
  EXPECT_THAT(c.impls, ElementsAre("cpu.matmul.packed"));
  EXPECT_TRUE(c.matches({.disabledPasses = {"fuse"}}));
  EXPECT_EQ(c.impls.size(), 7);
}

TEST(Fuse, CropsAndInterleavesATransposedConvInItsEpilogue) {
  Case c;
  c.output(max(convTranspose(c.input({1, 8, 5, 6}), c.weight({8, 16, 3, 3}),
                             {{3, 3}, {2, 2}, {1, 1}, {1, 1}, {10, 12}}),
               0));
  EXPECT_TRUE(c.matches(unguarded(forcing("direct"))));
  EXPECT_THAT(c.impls, ElementsAre(HasSubstr("map"), HasSubstr("direct")));
}

TEST(Fuse, StoresAValueThatIsReadAtTwoPlaces) {
  Case c;
  Val x = c.input({40, 40});
  for (int i = 0; i < 30; ++i) x = tanh(x + transpose(x, {1, 0}) * 0.5);
  c.output(x);
  EXPECT_TRUE(c.matches({}, kModelBound));
  EXPECT_EQ(c.impls.size(), 30);
}

TEST(PropagateLayouts, AddsNoCopyBetweenConvsOrForChannelsLastData) {
  Case c;
  Val x = convolve(transpose(c.input({1, 9, 9, 16}), {0, 3, 1, 2}), c.weight({16, 16, 3, 3}));
  x = pool(x, {{1, 1, 2, 2}, {1, 1, 2, 2}, {1, 1, 1, 1}, {0, 0, 0, 0}, {1, 16, 4, 4}}, Reducer::Max);
  c.output(transpose(convolve(x, c.weight({8, 16, 1, 1})), {0, 2, 3, 1}));
  EXPECT_TRUE(c.matches(unguarded()));
  EXPECT_THAT(c.impls, ElementsAre(HasSubstr("conv"), HasSubstr("pool"), HasSubstr("conv")));
}

TEST(PlaceConcats, GrowsADenseBlockWithoutCopying) {
  Case c;
  Vals features = {convolve(c.input({2, 3, c.symbol("h", 9), 10}), c.weight({8, 3, 1, 1}))};
  for (int64_t i = 1; i <= 3; ++i)
    features.push_back(convolve(concat(features, 1), c.weight({8, 8 * i, 3, 3})));
  c.output(mean(concat(features, 1), {2}));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("map"), 0);
}

TEST(PlaceConcats, JoinsASkipConnectionWhoseSizeOnlyAGuardMatches) {
  Case c;
  const Expr height = c.symbol("h", 12);
  const Val skip = convolve(c.input({1, 1, height, 10}), c.weight({8, 1, 1, 1}));
  const Val down = convolve(skip, c.weight({8, 8, 3, 3}), {.strides = {2, 2}});
  const Val up =
      convTranspose(down, c.weight({8, 8, 2, 2}), {{2, 2}, {2, 2}, {1, 1}, {0, 0}, {down.dim(2) * 2, 10}});
  const Val joined = concat({up, skip}, 1);
  EXPECT_EQ(joined.dim(2), height);
  c.output(mean(joined, {2}));
  EXPECT_TRUE(c.matches(forcing("direct")));
  EXPECT_EQ(c.kernelsUsing("map"), 0);
}

TEST(PlanMemory, ReusesTheArenaAndSharesKernels) {
  Case c;
  Val x = c.input({64, 64});
  for (int i = 0; i < 10; ++i) x = matmul(x, c.weight({64, 64}));
  c.output(x);
  const TemporaryFolder folder;
  const Plan plan = compile(std::move(c.model), {}, folder.file("m.so"));
  EXPECT_EQ(plan.arenaBytes, 2 * 64 * 64 * 4);
  EXPECT_EQ(plan.kernels.size(), 10);
  EXPECT_LE(plan.functions.size(), 3);
}

TEST(ControlFlow, ALoopCarriesAGrowingValueAndStacksAnother) {
  Case c;
  Graph body;
  GraphBuilder g(body);
  const Expr iteration = makeSymbol("i", {0, INT32_MAX}, 1);
  g.param({DType::Bool, {}});
  const Val list = g.param({DType::F32, {makeSymbol("length", {0, INT32_MAX}, 4)}});
  const Val step = g.param({DType::F32, {2}});
  const Val total = reduce(list, {0}, Reducer::Sum);
  body.results = {(g.dim(iteration) < 6).value(), concat({list, step * total}, 0).value(), total.value()};
  const Vals carried = {c.g.scalar(DType::Bool, 1), c.input({3})};
  for (const Val y : loop(c.g, iteration, 100, true, carried, {c.input({2})}, std::move(body))) c.output(y);
  EXPECT_TRUE(c.matches());
  EXPECT_THAT(c.run()[2].shape(), ElementsAre(7, 1));
}

TEST(Pipeline, SuggestsThePassThatWasMeant) {
  Case c;
  c.output(c.input({1}));
  EXPECT_THAT([&] { c.run({.disabledPasses = {"fold-scale"}}); },
              testing::ThrowsMessage<UserError>(HasSubstr("did you mean 'fold-scales'")));
}

}  // namespace
}  // namespace kiln::test
