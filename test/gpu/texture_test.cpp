// --target adreno, on whatever OpenCL device has images.
#include <gmock/gmock.h>

#include "lib/debug/kernel_errors.h"
#include "lib/support/temporary_folder.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

/// An inverted residual block between a picture and a pool: seven kernels, and six tensors between them.
void addMobileBlock(Case& c) {
  const Val stem = max(convolve(c.input({2, 3, 21, 26}), c.weight({8, 3, 3, 3}), {.strides = {2, 2}}), 0);
  const Val wide = max(convolve(stem, c.weight({24, 8, 1, 1})), 0);
  const Val mixed = convolve(wide, c.weight({24, 1, 3, 3}), {.groups = 24});
  const Val y = convolve(mixed, c.weight({8, 12, 1, 3}), {.groups = 2}) + stem;
  const Val pooled =
      pool(y, {{1, 1, 2, 2}, {1, 1, 2, 2}, {1, 1, 1, 1}, {0, 0, 0, 0}, {2, 8, 5, 6}}, Reducer::Max);
  c.output(reduce(convolve(pooled, c.weight({5, 8, 1, 1})), {3}, Reducer::Sum));
}

Plan planOf(const Case& c, const CompileOptions& options = {"adreno"}) {
  const TemporaryFolder folder;
  return compile({clone(c.model.graph), c.model.outputNames}, options, folder.file("case.so"));
}

int64_t inImages(const Plan& plan, Storage::Kind kind) {
  return std::ranges::count_if(plan.storages,
                               [&](const Storage& each) { return each.kind == kind && each.image; });
}

int64_t temporariesInBuffers(const Plan& plan) {
  return std::ranges::count(plan.storages, Storage::Kind::Temporary, &Storage::kind) -
         inImages(plan, Storage::Kind::Temporary);
}

TEST(Textures, HoldAChainAndItsWeightsFromItsFirstConvToItsLast) {
  Case c;
  addMobileBlock(c);
  EXPECT_TRUE(c.matches({"adreno"}));
  EXPECT_EQ(c.kernelsUsing("texture"), 7);

  const Plan plan = planOf(c);
  EXPECT_EQ(inImages(plan, Storage::Kind::Temporary), 6);
  EXPECT_EQ(inImages(plan, Storage::Kind::Constant), 5);
  EXPECT_LT(plan.images.size(), 6 + 5);
}

TEST(Textures, StoreHalvesOnlyWhenAsked) {
  Case c;
  addMobileBlock(c);
  const double error = relativeError(c.run({.target = "adreno", .precision = "fp16"})[0], c.run()[0]);
  EXPECT_THAT(error, testing::AllOf(testing::Gt(kLayerBound), testing::Lt(2e-3)));
}

TEST(Textures, AreCountedInAModulesMetadata) {
  Case c;
  c.output(convolve(convolve(c.input({1, 3, 5, 7}), c.weight({6, 3, 3, 3})), c.weight({2, 6, 1, 1})));
  EXPECT_EQ(readModuleInfo(CompiledCase(c, {"adreno"}).path).imageBytes, 5 * 7 * 8 * 4);
  EXPECT_EQ(readModuleInfo(CompiledCase(c, {.target = "adreno", .precision = "fp16"}).path).imageBytes,
            5 * 7 * 8 * 2);
}

TEST(Textures, StoreNoSumAsAHalf) {
  Case c;
  c.output(reduce(c.input({2, 8, 5, 5}) + 1e4, {2}, Reducer::Sum) * c.input({3, 1, 1, 1, 1}));
  c.output(
      matmul(c.input(Tensor::ofDoubles(DType::F32, {8, 64}, std::vector(8 * 64, 1e6))), c.input({64, 16})));
  EXPECT_TRUE(
      c.matches({.target = "adreno", .precision = "fp16", .selection = {.forced = {"tiled:split_k=2"}}}));
}

TEST(Textures, FoldLongRowsAndHoldBoundedSizes) {
  Case c;
  const auto twoConvs = [&](Val x) {
    return convolve(convolve(x, c.weight({4, 2, 3})), c.weight({1, 4, 3}));
  };
  c.output(twoConvs(c.input({1, 2, 9001})));
  c.output(twoConvs(c.input({c.symbol("batch", 2, 3), 2, c.symbol("bounded", 13, 40)})));
  c.output(twoConvs(c.input({1, 2, c.symbol("unbounded", 13)})));
  EXPECT_TRUE(c.matches({"adreno"}));
  const Plan plan = planOf(c);
  EXPECT_EQ(inImages(plan, Storage::Kind::Temporary), 2);
  EXPECT_EQ(temporariesInBuffers(plan), 1);
}

// The logarithm and the quotient fill the padding with infinities and NaNs, which must reach no result.
TEST(Textures, PadAnyNumberOfChannels) {
  for (const int64_t channels : {3, 10}) {
    Case c;
    const Val first = log(abs(convolve(c.input({1, 3, 7, 11}), c.weight({channels, 3, 3, 3}))) +
                          c.weight({channels, 1, 1}) * 0);
    const Val mixed = convolve(first, c.weight({channels, 1, 3, 3}), {.groups = channels}) / (first - 20);
    const Val pooled = pool(
        mixed, {{1, 1, 2, 2}, {1, 1, 1, 1}, {1, 1, 1, 1}, {0, 0, 0, 0}, {1, channels, 6, 10}}, Reducer::Max);
    const Val gated = pooled * tanh(mean(pooled, {2, 3}));
    c.output(convolve(gated, c.weight({5, channels, 3, 3})));
    EXPECT_TRUE(c.matches({"adreno"}, kModelBound));
    EXPECT_EQ(temporariesInBuffers(planOf(c)), 1) << "only the mean, with " << channels << " channels";
  }
}

TEST(Textures, PaddedTensorsSuitEveryReader) {
  Case c;
  const Val y = convolve(c.input({2, 4, 5, 7}), c.weight({6, 4, 1, 1}));
  c.output(softmax(y, {1}));
  c.output(normalize(y, {2, 3}, 1e-5));
  c.output(argReduce(y, 2, Reducer::Max, false));
  c.output(matmul(reshape(y, {2, 210}), c.weight({210, 3})));
  c.output(convolve(concat({y, sliceAxis(y, 1, 1, 3)}, 1), c.weight({6, 3, 3, 3}), {.groups = 3}));
  c.output(convolve(y, c.weight({18, 1, 3, 3}), {.groups = 6}));
  c.output(cumulate(y, 1, Reducer::Sum));
  EXPECT_TRUE(c.matches({"adreno"}));
  EXPECT_EQ(c.kernelsUsing("generic.conv"), 0);
}

TEST(Textures, AnNhwcModelIsNeverCopied) {
  Case c;
  const auto nhwcConv = [&](Val x, int64_t outputs) {
    const Val y = convolve(transpose(x, {0, 3, 1, 2}), c.weight({outputs, x.dim(3).value(), 3, 3}));
    return max(transpose(y, {0, 2, 3, 1}) + c.weight({outputs}), 0);
  };
  c.output(nhwcConv(nhwcConv(nhwcConv(c.input({1, 9, 7, 3}), 8), 6), 4));
  EXPECT_TRUE(c.matches({"adreno"}));
  EXPECT_EQ(c.impls, std::vector<std::string>(3, "adreno.conv.strips.texture"));
  EXPECT_EQ(temporariesInBuffers(planOf(c)), 0);
}

TEST(Textures, PatchesCoverPrimeSizes) {
  for (const std::string knobs : {"outputs=7", "rows=2,columns=4", "rows=4,columns=2"}) {
    Case c;
    const Val y = convolve(c.input({1, 5, 13, 11}), c.weight({7, 5, 3, 3}), {.padsBefore = {0, 1}});
    c.output(convolve(y, c.weight({7, 1, 3, 3}), {.strides = {2, 2}, .groups = 7}));
    EXPECT_TRUE(
        c.matches({.target = "adreno", .selection = {.forced = {"strips:" + knobs, "depthwise:" + knobs}}}));
  }
}

TEST(Textures, PrimeSizesFillTheirGroupsAndNothingWaitsAtABarrier) {
  Case c;
  const Val y = convolve(c.input({1, 37, 113, 127}), c.weight({67, 37, 3, 3}));
  c.output(softmax(y, {1}));
  c.output(normalize(y, {2, 3}, 1e-5));
  const Plan plan = planOf(c);
  EXPECT_THAT(plan.kernels[1].config, testing::AnyOf("outputs=7", "columns=4,rows=2"));
  for (const Function& kernel : plan.functions) {
    EXPECT_THAT(kernel.threadsPerBlock, testing::AnyOf(32, 64)) << kernel.name;
    walk(kernel.body, [&](const Stmt& statement) {
      EXPECT_FALSE(std::holds_alternative<stmt::Barrier>(statement)) << kernel.name;
    });
  }
}

TEST(Textures, NoKernelPassesTheLimitOnArguments) {
  Case c;
  Val mixed = c.input({8}), summed = matmul(c.input({3, 4}), c.weight({4, 8}));
  Vals parts;
  for (int i = 0; i < 40; ++i) {
    mixed = select(c.input({8}, DType::Bool), c.input({8}), mixed);
    summed = select(c.input({8}, DType::Bool), c.input({8}), summed);
    parts.insert(parts.end(), {c.input({2}), c.input({1})});
  }
  for (const Val output : {mixed, summed, concat(parts, 0)}) c.output(output);
  const CompileOptions options{.target = "adreno", .disabledPasses = {"place-concats"}};
  EXPECT_TRUE(c.matches(options));
  const Plan plan = planOf(c, options);
  EXPECT_EQ(plan.kernels.size(), 2 + 2 + 2);
  for (const Function& kernel : plan.functions)
    EXPECT_LE(2 * kernel.buffers.size() + kernel.scalars.size(), 128);
}

TEST(Textures, VerifyMeasuresEachKernel) {
  for (const auto& [precision, bound] : {std::pair("fp32", kLayerBound), {"fp16", 1e-3}}) {
    Case c;
    Val x = c.input({1, 3, 6, 5});
    for (const int64_t channels : {8, 6, 12}) {
      x = convolve(x, c.weight({channels, x.dim(1).value(), 3, 3}));
      x->name = std::to_string(channels);
    }
    c.output(x);
    Compilation compiled({.target = "adreno", .precision = precision});
    compiled.start({clone(c.model.graph), c.model.outputNames});
    compiled.runPasses();
    compiled.lower();
    const TemporaryFolder folder;
    compiled.write(folder.file("case.so"));
    Module module(folder.file("case.so"));
    const std::vector<KernelError> errors = measureKernels(c.model.graph, compiled, module, c.inputs);
    EXPECT_EQ(inImages(compiled.plan, Storage::Kind::Temporary), 2);
    EXPECT_EQ(errors.size(), compiled.plan.kernels.size());
    for (const KernelError& found : errors) EXPECT_LT(found.error, bound) << found.tensor;
  }
}

}  // namespace
}  // namespace kiln::test
