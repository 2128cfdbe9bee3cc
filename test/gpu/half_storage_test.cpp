// Tensors of 16 bits between kernels, and the norms among them.
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lib/module/module.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;
using testing::Each;
using testing::ElementsAre;

/// The type in which each kernel stores its result.
std::vector<DType> storedTypes(const Case& c, const CompileOptions& options) {
  Compilation compilation(options);
  compilation.start({clone(c.model.graph), c.model.outputNames});
  compilation.runPasses();
  std::vector<DType> types;
  for (const auto& node : compilation.model.graph.nodes) {
    if (node->is("fused")) types.push_back(node->output()->dtype());
  }
  return types;
}

struct HalfStorage : OnGpu {
  static CompileOptions inFp16(const std::string& forced = "") {
    CompileOptions result = options(forced);
    result.precision = "fp16";
    return result;
  }
};
INSTANTIATE_TEST_SUITE_P(Gpu, HalfStorage, testing::Values("sm_90", "opencl"), nameOfTarget);

TEST_P(HalfStorage, HoldsSkipsAndConcatsWithNoKernelToConvert) {
  Case c;
  const auto layer = [&](Val x) { return max(convolve(x, c.weight({16, x.dim(1).value(), 3, 3})), 0); };
  const Val skip = layer(c.input({1, 3, 12, 12}));
  const Val residual = layer(skip) + skip;
  c.output(transpose(layer(concat({residual, skip}, 1)), {0, 2, 3, 1}));
  EXPECT_TRUE(c.matches(inFp16("direct"), 1e-3));
  EXPECT_THAT(storedTypes(c, inFp16("direct")), ElementsAre(DType::F16, DType::F16, DType::F32));
}

TEST_P(HalfStorage, LeavesWhatNeedsItsBits) {
  Case c;
  const auto dense = [&](Val x) { return matmul(x, c.weight({32, 32})); };
  const Val masked = dense(c.input({8, 32})) - 1e9;
  c.output(softmax(masked, {1}));
  const Val coordinates = dense(c.input({8, 32})) * 1000;
  c.output(dense(coordinates));
  c.output(cast(coordinates, DType::I32));
  c.g.origins = {"exact"};
  const Val exact = dense(c.input({8, 32}));
  c.g.origins = {};
  c.output(dense(exact));
  CompileOptions keeping = inFp16();
  keeping.selection.keptInFp32 = {"exact"};
  EXPECT_THAT(storedTypes(c, keeping), Each(testing::Ne(DType::F16)));
  EXPECT_THAT(storedTypes(c, inFp16()), testing::Contains(DType::F16).Times(1));
}

struct Moments : OnGpu {};
INSTANTIATE_TEST_SUITE_P(Gpu, Moments, testing::Values("sm_90", "opencl"), nameOfTarget);

TEST_P(Moments, OfLongChannelsSurviveALargeMean) {
  Case c;
  const Expr depth = c.symbol("depth", 5);
  for (const Val x :
       {c.input({2, 3, depth, 13, 11}), transpose(c.input({2, depth, 13, 11, 8}), {0, 4, 1, 2, 3})}) {
    const auto [means, variances] = moments(cast(cast(x, DType::F64) + 100, DType::F32), {2, 3, 4});
    c.output(means);
    c.output(variances);
  }
  EXPECT_TRUE(c.matches(options()));
  EXPECT_EQ(c.kernelsUsing("moments.parts"), 2);
}

TEST_P(Moments, ComeWithTheScaleThatFollowsFromThem) {
  for (const int64_t side : {24, 72}) {
    Case c;
    const Val x = c.input({c.symbol("batch", 2), 6, side, side});
    c.output(normalize(x, {2, 3}, 1e-5, true) * c.weight({6, 1, 1}) + c.weight({6, 1, 1}));
    EXPECT_TRUE(c.matches(options()));
    EXPECT_EQ(c.impls.size(), 2);
  }
}

TEST_P(Moments, OfFewVeryLongChannelsAreJoinedInTwoSteps) {
  Case c;
  const auto [means, variances] = moments(c.input({1, 2, 700, 701}), {2, 3});
  c.output(means + 1);
  c.output(variances);
  EXPECT_TRUE(c.matches(options()));
  const CompiledCase file(c, options());
  const auto launches = nlohmann::json::parse(Module(file.path).info().json)["kernels"][0]["launches"];
  ASSERT_EQ(launches.size(), 3);
  EXPECT_GE(launches[1]["blocks"], GetParam() == "opencl" ? 16 : 132);
}

TEST_P(Moments, OfGroupsTakeNoMoreKernels) {
  // A large mean; more members than a warp has threads; and rows that are joined in two steps.
  for (const auto& [members, side, offset] : {std::tuple(4, 24, 0), {4, 24, 30}, {40, 9, 0}, {2, 500, 0}}) {
    Case c;
    const Val x = c.input({2, 3 * members, side, side});
    const auto perChannel = [&, channels = 3 * members] { return c.weight({channels, 1, 1}); };
    const Val rows = normalize(reshape(x + perChannel() + offset, {2, 3, members * side * side}), {2}, 1e-5);
    c.output(reshape(rows, x.shape()) * perChannel() + perChannel());
    EXPECT_TRUE(c.matches(options())) << members;
    EXPECT_EQ(c.impls.size(), 3) << members;  // The sum, its moments, and the norm's last step.
  }
}

TEST_F(OnCuda, AConvPoolsTheMomentsOfAGroupNorm) {
  Case c;
  const Val y = convolve(c.input({2, 8, 5, 14, 15}), c.weight({24, 8, 3, 3, 3})) + c.weight({24, 1, 1, 1});
  c.output(reshape(normalize(reshape(y, {2, 4, 6 * 5 * 14 * 15}), {2}, 1e-5), y.shape()));
  EXPECT_TRUE(c.matches({.target = "cuda", .arch = "sm_90", .selection = {.forced = {"fused.winograd"}}}));
  EXPECT_EQ(c.kernelsUsing("moments"), 0);
}

TEST_F(OnCuda, FusedWinogradGathersMoments) {
  for (const int64_t batch : {1, 3}) {
    Case c;
    const Val x = convolve(c.input({batch, 7, 5, c.symbol("height", 14), 15}), c.weight({37, 7, 3, 3, 3}));
    c.output(normalize(x + c.weight({37, 1, 1, 1}), {2, 3, 4}, 1e-5, true));
    EXPECT_TRUE(c.matches({.target = "cuda", .arch = "sm_90", .selection = {.forced = {"fused.winograd"}}}));
    EXPECT_EQ(c.kernelsUsing("fused.winograd"), 1);
    EXPECT_EQ(c.kernelsUsing("moments"), 0);
  }
}

TEST_F(OnCuda, NormsNeedNoPassOfTheirOwn) {
  for (const std::string impl : {"mma.halo", "mma.direct"}) {
    Case c;
    const Val x = convolve(transpose(c.input({2, 4, 16, 9, 8}), {0, 4, 1, 2, 3}), c.weight({24, 8, 3, 3, 3}));
    const Val normed = max(normalize(x + c.weight({24, 1, 1, 1}), {2, 3, 4}, 1e-5, true), 0);
    c.output(transpose(convolve(normed, c.weight({16, 24, 1, 1, 1})), {0, 2, 3, 4, 1}));
    const CompileOptions options{.target = "cuda",
                                 .arch = "sm_90",
                                 .precision = "fp16",
                                 .selection = {.forced = {impl + ":split_k=1"}}};
    EXPECT_TRUE(c.matches(options, 1e-3));
    EXPECT_THAT(storedTypes(c, options), ElementsAre(DType::F16, DType::F32)) << impl;
  }
}

}  // namespace
}  // namespace kiln::test
