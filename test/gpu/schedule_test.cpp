// Every GPU schedule, forced over awkward shapes and knobs.
#include <random>

#include "lib/driver/backends.h"
#include "lib/support/error.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

int addAwkwardConvs(Case& c) {
  const Val image = c.input({2, 24, 9, 11});
  c.output(max(convolve(image, c.weight({37, 24, 3, 3})) + c.weight({37, 1, 1}), 0));
  c.output(convolve(image, c.input({12, 8, 2, 3}), {.strides = {2, 1}, .dilations = {1, 2}, .groups = 3}));
  c.output(
      convolve(c.input({1, 3, 5, c.symbol("h", 9), 8}), c.weight({20, 3, 3, 5, 3}), {.strides = {1, 2, 2}}));
  return 3;
}

int addAwkwardMatmuls(Case& c, DType dtype = DType::F32) {
  c.output(matmul(c.input({2, c.symbol("rows", 19), 72}, dtype), c.weight({72, 50}, dtype)));
  c.output(matmul(c.input({3, 1, 33, 16}, dtype), transpose(c.input({2, 24, 16}, dtype), {0, 2, 1})));
  c.output(matmul(transpose(c.input({301, 8}, dtype), {1, 0}), c.input({301, 7}, dtype)));
  return 3;
}

int addAwkwardAttentions(Case& c) {
  const auto heads = [&](Expr length, int64_t size) {
    return transpose(c.input({2, length, 3, size}), {0, 2, 1, 3});
  };
  const Expr length = c.symbol("length", 75);
  const Val scores = matmul(heads(19, 24), transpose(heads(length, 24), {0, 1, 3, 2})) / 1.5;
  // The first tile of keys is masked whole.
  const Val mask = select(c.g.iota({length}, 0) < 66, -INFINITY, c.input({19, length}));
  c.output(matmul(softmax(scores + mask, {3}), heads(length, 40)));
  c.output(matmul(softmax(matmul(c.input({2, 70, 7}), c.input({1, 7, 130})) * 4, {2}), c.input({130, 5})));
  const Expr none = c.symbol("none", 0);
  c.output(matmul(softmax(matmul(c.input({3, 8}), c.input({8, none})), {1}), c.input({none, 4})));

  // Causal after 3 earlier keys, with two query heads to each of the keys' and the values'.
  std::vector<double> causal;
  for (int i = 0; i < 70 * 73; ++i) causal.push_back(i % 73 <= i / 73 + 3 ? 0 : -INFINITY);
  const auto grouped = [&] {
    return reshape(broadcast(c.input({2, 1, 73, 16}), {2, 2, 73, 16}), {4, 73, 16});
  };
  const Val products = matmul(c.input({4, 70, 16}), transpose(grouped(), {0, 2, 1}));
  c.output(matmul(softmax(products + c.g.constant(Tensor::ofDoubles(DType::F32, {70, 73}, causal)), {2}),
                  grouped()));
  return 4;
}

/// One head with pieces of its depth and of its columns left over, and the largest.
int addLargeHeads(Case& c) {
  for (const int64_t head : {328, 512}) {
    const Val scores = matmul(c.input({1, 19, head}), transpose(c.input({1, 41, head}), {0, 2, 1})) / 8;
    c.output(matmul(softmax(scores, {2}), c.input({1, 41, head})));
  }
  return 2;
}

/// Gives `node` the config that a seeded walk among the legal ones reaches, and returns that as text.
std::string chooseAtRandom(const CompileOptions& options, const std::string& impl, Node& node,
                           uint64_t seed) {
  const std::unique_ptr<Backend> backend = makeBackend(options);
  node.choice.impl = backend->target.name + "." + impl;
  const Implementation& schedule = *backend->implementationOf(node);
  std::mt19937_64 random(seed);
  Config config = schedule.configs(node, backend->target)[0];
  for (int step = 0; step < 30; ++step) {
    const std::vector<Config> neighbors = schedule.neighbors(node, config, backend->target);
    config = neighbors[random() % neighbors.size()];
  }
  node.choice.config = config;
  return toString(config);
}

struct Schedules : OnGpu {};
INSTANTIATE_TEST_SUITE_P(Gpu, Schedules, testing::Values("sm_75", "sm_90", "sm_120", "opencl"), nameOfTarget);

TEST_P(Schedules, DirectConv) {
  Case c;
  const int count = addAwkwardConvs(c);
  EXPECT_TRUE(c.matches(options("conv.direct")));
  EXPECT_EQ(c.kernelsUsing("conv.direct"), count);
}

TEST_P(Schedules, Matmul) {
  Case c;
  const int count = addAwkwardMatmuls(c);
  EXPECT_TRUE(c.matches(options("matmul.tiled")));
  EXPECT_EQ(c.kernelsUsing("matmul.tiled"), count);
}

TEST_P(Schedules, RandomConfigs) {
  Case c;
  std::string configs;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    const Val y = convolve(c.input({1, 20, 13, 12}), c.weight({70, 20, 3, 2}));
    configs +=
        chooseAtRandom(options(), "conv.direct", *y->producer, seed + std::hash<std::string>{}(GetParam())) +
        "\n";
    c.output(y);
  }
  EXPECT_TRUE(c.matches(options())) << configs;
}

TEST_P(Schedules, Depthwise) {
  Case c;
  c.output(convolve(c.input({2, 12, 9, 11}), c.weight({12, 1, 3, 3}), {.groups = 12}));
  c.output(convolve(c.input({1, 5, c.symbol("n", 23)}), c.weight({10, 1, 5}),
                    {.strides = {2}, .padsBefore = {0}, .groups = 5}));
  c.output(
      convolve(c.input({1, 8, 4, 5, 6}), c.input({8, 1, 3, 3, 3}), {.dilations = {1, 1, 2}, .groups = 8}));
  EXPECT_TRUE(c.matches(options("depthwise:outputs=4")));
  EXPECT_EQ(c.kernelsUsing("depthwise"), 3);
}

TEST_P(Schedules, Attention) {
  Case c;
  const int count = addAwkwardAttentions(c);
  EXPECT_TRUE(c.matches(options()));
  EXPECT_EQ(c.kernelsUsing("attention.fused"), count);
  if (GetParam() == "sm_75") EXPECT_TRUE(c.matches(options("generic")));
}

TEST_F(OnCuda, AttentionTakesLargeHeads) {
  Case c;
  const int count = addLargeHeads(c);
  for (const auto& [precision, bound] : {std::pair("fp32", kLayerBound), {"fp16", 2e-3}}) {
    EXPECT_TRUE(c.matches({.target = "cuda", .arch = "sm_86", .precision = precision}, bound));
    EXPECT_EQ(c.kernelsUsing("attention"), count) << precision;
  }
}

struct Winograd : OnGpu {
  static void check(const std::string& tile, const Shape& input, const Ints& weight,
                    const ConvForm& form = {}) {
    Case c;
    const Val y = convolve(max(c.input(input), -0.5), c.weight(weight), form);
    c.output(max(y + c.input(y.shape()), 0));
    EXPECT_TRUE(c.matches(options("conv.winograd." + tile)));
    EXPECT_EQ(c.kernelsUsing("winograd." + tile), 1);
  }
};
INSTANTIATE_TEST_SUITE_P(Gpu, Winograd, testing::Values("sm_80", "opencl"), nameOfTarget);

TEST_P(Winograd, Volume) { check("f4x4x4", {2, 12, 5, 9, 7}, {21, 12, 3, 3, 3}); }
TEST_P(Winograd, MixedTilesAndKernels) {
  check("f2x4x2", {1, 5, 4, 8, 9}, {8, 5, 3, 3, 5}, {.padsBefore = {0, 2, 1}});
}
TEST_P(Winograd, StridedDepth) { check("f1x4x4", {1, 8, 7, 6, 6}, {16, 8, 3, 3, 3}, {.strides = {2, 1, 1}}); }

TEST_P(Winograd, SymbolicImageAndRunTimeWeights) {
  Case c;
  c.output(convolve(c.input({c.symbol("n", 2), 8, c.symbol("h", 11), 10}), c.input({6, 8, 3, 3})));
  EXPECT_TRUE(c.matches(options("conv.winograd.f2x2")));
  EXPECT_EQ(c.kernelsUsing("winograd.f2x2"), 1);
}

TEST_P(Winograd, GathersMomentsOverItsChunks) {
  Case c;
  const Val x = convolve(c.input({2, 4, 9, 11, 13}), c.weight({5, 4, 3, 3, 3}));
  c.output(normalize(x + c.weight({5, 1, 1, 1}), {2, 3, 4}, 1e-5, true));
  for (const char* tile : {"f4x4x4:chunk=16", "f1x4x4"}) {
    EXPECT_TRUE(c.matches(options(std::string("conv.winograd.") + tile)));
    EXPECT_EQ(c.kernelsUsing("moments"), 0);
  }
}

TEST_P(Winograd, WorksInChunks) {
  Case c;
  c.output(convolve(c.input({1, 4, 13, 14}), c.weight({4, 4, 3, 3})));
  c.output(convolve(c.input({1, 4, c.symbol("h", 17), 9}), c.weight({4, 4, 3, 3})));
  EXPECT_TRUE(c.matches(options("winograd.f2x2:chunk=16")));
}

TEST_F(OnCuda, WinogradInHalvesOverflowsOnlyWhereItsInputWould) {
  for (const DType dtype : {DType::F32, DType::F16}) {
    Case c;
    const Val large = cast(select(c.input({1, 16, 12, 12}) < 0, -6e4, c.g.scalar(DType::F32, 6e4)), dtype);
    c.output(convolve(large, cast(c.weight({16, 16, 3, 3}) / 64, dtype)));
    EXPECT_TRUE(c.matches({.target = "cuda",
                           .arch = "sm_80",
                           .precision = "fp16",
                           .selection = {.forced = {"mma.winograd.f4x4"}}},
                          4e-3));
  }
}

struct TensorCores : OnTensorCores {};
INSTANTIATE_TEST_SUITE_P(Gpu, TensorCores, kEachTensorCore, nameOfLowered);

TEST_P(TensorCores, Attention) {
  Case c;
  const int count = addAwkwardAttentions(c);
  EXPECT_TRUE(c.matches(options("mma"), 4 * GetParam().bound));
  EXPECT_EQ(c.kernelsUsing("attention.mma"), GetParam().precision == "tf32" ? 0 : count);
}

TEST_P(TensorCores, DirectAndMatmul) {
  Case c;
  const int count = addAwkwardConvs(c) + addAwkwardMatmuls(c);
  CompileOptions both = options("mma.direct");
  both.selection.forced.emplace_back("mma.tiled");
  EXPECT_TRUE(c.matches(both, GetParam().bound));
  EXPECT_EQ(c.kernelsUsing("mma"), count);
}

TEST_P(TensorCores, WarpsShareADeepSlice) {
  Case c;
  const Val y = convolve(c.input({1, 72, 7, 9}), c.weight({37, 72, 3, 3}));
  c.output(max(y + c.weight({37, 1, 1}), 0));
  c.output(matmul(c.input({c.symbol("rows", 19), 296}), c.input({296, 50})));
  for (const std::string split : {"1", "2"}) {
    const std::string knobs = ":tile_m=32,tile_n=16,part_m=16,part_n=16,stages=2,tile_k=128,split_k=" + split;
    CompileOptions both = options("mma.direct" + knobs);
    both.selection.forced.push_back("mma.tiled" + knobs);
    EXPECT_TRUE(c.matches(both, GetParam().bound));
    EXPECT_EQ(c.kernelsUsing("mma"), 2);
  }
}

TEST_P(TensorCores, WinogradAndRandomConfigs) {
  Case c;
  std::string configs;
  for (const char* impl : {"conv.mma.direct", "conv.mma.halo", "conv.mma.winograd"}) {
    const Val y = convolve(c.input({1, 16, 4, 7, 9}), c.weight({40, 16, 3, 3, 3}));
    configs += chooseAtRandom(options(""), impl, *y->producer,
                              std::hash<std::string>{}(GetParam().precision + impl)) +
               "\n";
    c.output(y);
  }
  EXPECT_TRUE(c.matches(options("generic"), 8 * GetParam().bound)) << configs;
  EXPECT_EQ(c.kernelsUsing("mma"), 3);
}

TEST_F(OnCuda, ANamedNodeStaysInFp32) {
  Case c;
  c.g.origins = {"exact"};
  c.output(matmul(c.input({512, 512}), c.weight({512, 512})));
  CompileOptions options{.target = "cuda", .arch = "sm_80", .precision = "fp16"};
  EXPECT_TRUE(c.matches(options, 5e-4));
  EXPECT_EQ(c.kernelsUsing("mma"), 1);
  options.selection.keptInFp32 = {"exact"};
  EXPECT_TRUE(c.matches(options));
  options.selection.keptInFp32 = {"exatc"};
  EXPECT_THROW(c.run(options), UserError);
}

TEST_F(OnCuda, HalfModelsUseTensorCoresUnasked) {
  Case c;
  const int count = addAwkwardMatmuls(c, DType::F16);
  EXPECT_TRUE(c.matches({.target = "cuda", .arch = "sm_80", .selection = {.forced = {"mma"}}}, 5e-4));
  EXPECT_EQ(c.kernelsUsing("mma"), count);
}

}  // namespace
}  // namespace kiln::test
