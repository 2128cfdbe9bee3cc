// Products whose floats are rounded to 16 bits, on ordinary data and on data that is hard to scale.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "lib/driver/compiler.h"
#include "lib/reference/evaluator.h"
#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"
#include "lib/target/cpu_spec.h"
#include "test/harness/harness.h"
#include "test/harness/rounded.h"

namespace kiln::test {
namespace {

using namespace ops;

// What one layer may lose under --precision fp16.
constexpr double kRoundedLayerBound = 2e-3;

CompileOptions rounding(const std::string& impl) {
  CompileOptions options = forcing(impl);
  options.precision = "fp16";
  return options;
}

Tensor drawn(const Ints& shape, const std::function<double(int64_t)>& element) {
  Tensor tensor(DType::F32, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.setDouble(i, element(i));
  return tensor;
}

struct Instruction {
  std::string name, precision, variant;
};

class Instructions : public testing::TestWithParam<Instruction> {};

INSTANTIATE_TEST_SUITE_P(, Instructions,
                         testing::Values(Instruction{"Int16", "fp16", "int16.i16"},
                                         Instruction{"Int16Pairs", "fp16", "int16.i16x2"},
                                         Instruction{"Halves", "fp16", "fp16.f16"},
                                         Instruction{"Bf16Pairs", "bf16", "bf16.bf16x2"},
                                         Instruction{"Bf16Matrices", "bf16", "bf16.bf16x4x2"},
                                         Instruction{"Amx", "bf16", "bf16.amx"}),
                         [](const auto& info) { return info.param.name; });

// As an instruction on a processor that has it, and otherwise as its expansion.
TEST_P(Instructions, AreRightOnTheHost) {
  expectRoundedProducts({.precision = GetParam().precision}, GetParam().variant);
}

TEST(Expansions, AreRightOnTheOldestProcessor) {
  const std::string arch = hostCpu().isX86() ? "x86-64" : "aarch64";
  expectRoundedProducts({.arch = arch, .precision = "fp16"}, "int16.i16x2");
  expectRoundedProducts({.arch = arch, .precision = "fp16"}, "fp16.f16");
  expectRoundedProducts({.arch = arch, .precision = "bf16"}, "bf16.bf16x2");
}

TEST(InstructionsThatHaveNotRun, AreChosenOnlyWhereTheArchAsksForThem) {
  Case c;
  c.output(matmul(c.input({256, 512}), c.weight({512, 512})));
  const TemporaryFolder folder;
  const auto implFor = [&](const std::string& arch) {
    return compile({clone(c.model.graph), c.model.outputNames}, {.arch = arch, .precision = "bf16"},
                   folder.file("model.so"))
        .kernels.at(0)
        .impl;
  };
  EXPECT_EQ(implFor("sapphirerapids+amx"), "cpu.matmul.packed.bf16.amx");
  EXPECT_TRUE(makeTarget("cpu", "sapphirerapids+amx", "bf16").cpu.has("amx-tile"));
  EXPECT_EQ(implFor("sapphirerapids"), "cpu.matmul.packed.int16.i16x2");
  EXPECT_FALSE(makeTarget("cpu", "sapphirerapids", "bf16").cpu.has("amx-tile"));
  EXPECT_EQ(implFor("znver4"), "cpu.matmul.packed.int16.i16x2");
  EXPECT_THAT([&] { implFor("znver4+amx"); },
              testing::ThrowsMessage<UserError>(testing::HasSubstr("has no AMX")));
}

struct Layer {
  std::string name, impl;
  Ints input, weight;
  ConvForm form;
};

const Layer kLayers[] = {
    {"Cube", "winograd.int16.f4x4x4", {2, 20, 5, 9, 11}, {20, 20, 3, 3, 3}},
    {"Staged", "winograd.int16.f2x2x4:staged=1", {1, 34, 4, 9, 13}, {50, 34, 3, 3, 3}},
    {"WithTaps", "winograd.int16.f1x4x4", {1, 10, 11, 6, 7}, {17, 10, 5, 3, 3}, {.strides = {2, 1, 1}}},
    {"Strided", "winograd.int16.f2x3x2", {2, 18, 7, 12, 15}, {20, 18, 3, 3, 3}, {.strides = {2, 2, 2}}},
    {"Temporal", "winograd.int16.f4x1x1", {1, 46, 9, 7, 11}, {70, 46, 3, 1, 1}},
    {"DirectGrouped", "direct.int16", {1, 30, 13, 11}, {15, 10, 3, 2}, {.dilations = {2, 3}, .groups = 3}},
    {"Planar", "planar.int16", {2, 22, 5, 9, 13}, {29, 22, 1, 1, 1}},
    {"DirectDeep", "direct.int16", {1, 2200, 5, 3}, {70, 2200, 1, 1}},
};

class RoundedConv : public testing::TestWithParam<Layer> {
 protected:
  /// Fills the input and the weight from each element's channel, and a number from a normal distribution.
  using Element = std::function<double(int64_t channel, double normal)>;

  static void build(Case& c, const Element& input, const Element& weight) {
    const Layer& layer = GetParam();
    std::mt19937 random(5);
    std::normal_distribution normal;
    const int64_t places = elementCount(layer.input) / layer.input[0] / layer.input[1];
    const int64_t taps = elementCount(layer.weight) / layer.weight[0] / layer.weight[1];
    const Val x = c.input(
        drawn(layer.input, [&](int64_t i) { return input(i / places % layer.weight[1], normal(random)); }));
    const Val w = c.g.constant(
        drawn(layer.weight, [&](int64_t i) { return weight(i / taps % layer.weight[1], normal(random)); }));
    c.output(convolve(x, w, layer.form));
  }

  // The tensors themselves keep all their bits, so that only the product is on trial.
  static CompileOptions options() {
    CompileOptions options = rounding(GetParam().impl);
    options.disabledPasses = {"narrow-storage"};
    return options;
  }

  static testing::AssertionResult isRight(const Element& input, const Element& weight,
                                          double bound = kRoundedLayerBound) {
    Case c;
    build(c, input, weight);
    testing::AssertionResult result = c.matches(options(), bound);
    EXPECT_EQ(c.kernelsUsing("int16"), 1);
    return result;
  }

  static double plain(int64_t, double normal) { return normal; }
};

INSTANTIATE_TEST_SUITE_P(, RoundedConv, testing::ValuesIn(kLayers),
                         [](const auto& info) { return info.param.name; });

TEST_P(RoundedConv, IsRightWithSymbolicSizesAPrologueAndAnEpilogue) {
  const Layer& layer = GetParam();
  Case c;
  Shape shape = toShape(layer.input);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis != 1) shape[axis] = c.symbol(fmt::format("d{}", axis), layer.input[axis]);
  }
  c.output(max(convolve(tanh(c.input(shape)), c.weight(layer.weight), layer.form) + 0.5, -1));
  EXPECT_TRUE(c.matches(rounding(layer.impl), kRoundedLayerBound));
  EXPECT_EQ(c.kernelsUsing("int16"), 1);
}

// The share is planned for a row whose length is spread over its channels. Where one value is all of it, that
// value must fit 16 bits, which makes the step of a Winograd tile two or three times as coarse.
TEST_P(RoundedConv, LosesAtMostOneMoreBitOnHeavyTails) {
  const auto heavy = [](int64_t, double normal) { return std::sinh(3 * normal); };
  EXPECT_TRUE(isRight(heavy, plain, 2 * kRoundedLayerBound));
  EXPECT_TRUE(isRight(heavy, heavy, 2 * kRoundedLayerBound));
}

// As in a transformer, or after a batch norm has been folded.
TEST_P(RoundedConv, TakesHugeChannelsThatMeetSmallWeights) {
  const auto size = [](int64_t channel) { return channel % 5 == 0 ? 1e6 : 1; };
  EXPECT_TRUE(
      isRight([&](int64_t channel, double normal) { return normal * size(channel); },
              [&](int64_t channel, double normal) { return channel == 0 ? 0 : normal / size(channel); }));
}

// Rows and columns that point the same way reach the bound on their sum.
TEST_P(RoundedConv, CannotOverflow) {
  const auto even = [](int64_t, double) { return 1e12; };
  const auto lone = [](int64_t channel, double) { return channel == 1 ? -1e-6 : 0; };
  EXPECT_TRUE(isRight(even, [](int64_t, double) { return -3; }));
  EXPECT_TRUE(isRight(lone, lone));
}

TEST_P(RoundedConv, KeepsZerosAndPassesNansOn) {
  Case c;
  build(c, [](int64_t, double) { return 0; }, plain);
  const Tensor zeros = c.run(options())[0];
  EXPECT_THAT(zeros.as<float>(), testing::Each(0));
  for (const double bad : {NAN, INFINITY}) {
    c.inputs[0].setDouble(0, bad);
    const Tensor spoilt = c.run(options())[0];
    EXPECT_THAT(spoilt.as<float>(),
                testing::Contains(testing::ResultOf([](float y) { return std::isfinite(y); }, false)));
  }
}

// Two levels of a U-Net, with a skip connection and norms whose statistics come from the convs.
Val unet(Case& c) {
  const auto block = [&](Val x, int64_t width, Ints strides = {}) {
    const Val weight = c.weight({width, x.dim(1).value(), 3, 3, 3});
    return max(normalize(convolve(x, weight, {.strides = std::move(strides)}), {2, 3, 4}, 1e-5), 0);
  };
  const Val top = block(block(c.input({1, 1, 16, 20, 24}), 16), 16);
  const Val bottom = block(block(top, 32, {2, 2, 2}), 32);
  const Val up = convTranspose(bottom, c.weight({32, 16, 2, 2, 2}),
                               {{2, 2, 2}, {2, 2, 2}, {1, 1, 1}, {0, 0, 0}, {16, 20, 24}});
  return convolve(block(concat({up, top}, 1), 16), c.weight({3, 16, 1, 1, 1}));
}

TEST(RoundedNetwork, IsWithinItsBoundInHalfTheArena) {
  Case c;
  c.output(unet(c));
  const TemporaryFolder folder;
  // Without Winograd, whose workspace is in f32 and is most of so small an arena.
  const auto arenaOf = [&](const std::string& precision) {
    return compile({clone(c.model.graph), c.model.outputNames}, {.precision = precision, .level = 2},
                   folder.file("model.so"))
        .arenaBytes;
  };
  for (const auto& [name, precision] :
       {std::pair("fp16", Precision::Fp16), std::pair("bf16", Precision::Bf16)}) {
    EXPECT_TRUE(c.matches({.precision = name}, errorBoundOf(precision)));
    EXPECT_LT(arenaOf(name), 0.6 * arenaOf("fp32"));
  }
}

TEST(RoundedNetwork, MayTransformItsWeightsAtLoad) {
  Case c;
  c.output(convolve(c.input({1, 16, 8, 8, 8}), c.weight({32, 16, 3, 3, 3})));
  CompileOptions options = rounding("winograd.int16");
  options.plainWeights = true;
  EXPECT_TRUE(c.matches(options, kRoundedLayerBound));
  EXPECT_EQ(c.kernelsUsing("winograd.int16"), 1);
}

TEST(RoundedNetwork, KeepsAllBitsOfWinogradWeightsThatARunTransforms) {
  Case c;
  c.output(convolve(c.input({1, 16, 8, 8, 8}), c.input({16, 16, 3, 3, 3})));
  EXPECT_TRUE(c.matches(rounding("winograd:tile0=4,tile1=4,tile2=4"), 5e-4));
  EXPECT_EQ(c.kernelsUsing("winograd.f4x4x4"), 1);
}

TEST(RoundedNetwork, LeavesExactWhatIsKeptInFp32) {
  Case c;
  const Val x = c.input({64, 256});
  c.g.origins = {"kept"};
  c.output(matmul(x, c.weight({256, 256})));
  CompileOptions options{.precision = "fp16"};
  options.selection.keptInFp32 = {"kept"};
  EXPECT_TRUE(c.matches(options));
  options.selection.forced = {"int16"};
  EXPECT_THAT([&] { c.run(options); }, testing::ThrowsMessage<UserError>(testing::HasSubstr("kept in fp32")));
}

}  // namespace
}  // namespace kiln::test
