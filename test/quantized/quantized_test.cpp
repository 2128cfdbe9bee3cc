// Integer kernels on the CPU, and the passes that lead to them.
#include "test/harness/quantized.h"

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "lib/driver/compiler.h"
#include "lib/graph/integer_ops.h"
#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"

namespace kiln::test {
namespace {

using namespace ops;

struct Instruction {
  int knob;
  std::string name;
};

// An instruction that this machine lacks runs as its portable expansion.
class Instructions : public testing::TestWithParam<Instruction> {
 protected:
  static CompileOptions options(const char* impl) {
    return {.selection = {.forced = {std::string(impl) + ".int8:dot=" + std::to_string(GetParam().knob)}}};
  }
};

TEST_P(Instructions, ConvolveExactly) {
  expectExactConvs(options("direct"), "direct.int8." + GetParam().name);
}
TEST_P(Instructions, MultiplyExactly) {
  expectExactMatmuls(options("packed"), "packed.int8." + GetParam().name);
}

INSTANTIATE_TEST_SUITE_P(, Instructions,
                         testing::Values(Instruction{1, "i16"}, Instruction{2, "i16x2"},
                                         Instruction{3, "i16x2_i8"}, Instruction{4, "u8x4"},
                                         Instruction{5, "i8x4"}, Instruction{6, "i8x8x2"}),
                         [](const auto& info) { return info.param.name; });

TEST(Int8, TilesMultiplyExactly) { expectExactMatmuls(forcing("packed.int8:dot=11"), "packed.int8.amx_u8"); }

TEST(Int8, DepthwiseConvsAreExact) { expectExactDepthwiseConvs(forcing("depthwise.int8"), "depthwise.int8"); }

TEST(Int8, WinogradIsExactForEveryKindOfTile) {
  const std::tuple<const char*, Ints, Ints> layers[] = {{"f4x4", {1, 34, 9, 10}, {19, 34, 3, 3}},
                                                        {"f3x2", {2, 16, 7, 5}, {8, 16, 3, 3}},
                                                        {"f2x3x4", {1, 6, 3, 7, 9}, {9, 6, 3, 3, 3}},
                                                        {"f1x2", {1, 8, 6, 9}, {16, 8, 3, 5}},
                                                        {"f5", {1, 2, 23}, {3, 2, 2}}};
  for (const auto& [tile, input, weight] : layers) {
    Case c;
    for (const DType dtype : {DType::U8, DType::I8}) {
      const Val x = centered(c.input(drawBytes(dtype, input, Bytes::Extreme, 1)),
                             c.input(drawBytes(dtype, {}, Bytes::Extreme, 2)));
      c.output(convolve(x, cast(c.g.constant(drawBytes(DType::I8, weight, Bytes::Extreme, 3)), DType::I32)));
    }
    EXPECT_TRUE(
        c.matches(forcing(std::string("winograd.int8.") + tile + (tile[1] == '3' ? ":staged=1" : ""))))
        << tile;
    EXPECT_EQ(c.kernelsUsing(tile), 2);
  }
}

// F(4x4) costs six bits, so it has room for sums of up to 2^25: 114 channels of the largest terms.
TEST(Int8, WinogradStopsWhereItsSumsCouldNotBeRecovered) {
  for (const int64_t channels : {114, 116}) {
    Case c;
    const auto full = [](DType dtype, const Ints& shape, int64_t value) {
      return Tensor::ofInts(dtype, shape, Ints(elementCount(shape), value));
    };
    c.output(convolve(cast(c.input(full(DType::U8, {1, channels, 8, 8}, 255)), DType::I32),
                      cast(c.g.constant(full(DType::I8, {8, channels, 3, 3}, -128)), DType::I32)));
    EXPECT_TRUE(c.matches({.selection = {.forced = {channels == 114 ? "int8.f4x4" : "winograd"}}}));
    if (channels == 116) EXPECT_THROW(c.run(forcing("int8.f4x4")), UserError);
  }
}

TEST(Int8, SymbolicSizesAreExact) {
  Case c;
  const Val x = centered(c.input({c.symbol("n", 2), 10, c.symbol("h", 7), c.symbol("w", 11)}, DType::U8),
                         c.input({}, DType::U8));
  const auto weight = [&](const Ints& shape) { return cast(c.weight(shape, DType::I8), DType::I32); };
  c.output(convolve(x, weight({9, 10, 3, 3})));
  c.output(convolve(x, weight({10, 1, 3, 3}), {.groups = 10}));
  c.output(matmul(x, cast(c.input({x.dim(3), 5}, DType::I8), DType::I32)));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("int8"), 3);
}

TEST(Int8, ANetworkStaysInBytesFromEndToEnd) {
  Case c;
  addQuantizedNetwork(c);
  const Ints scores = c.run()[0].toInts();
  EXPECT_GT(std::set(scores.begin(), scores.end()).size(), 7) << "the network saturates";
  for (const CompileOptions& options : {CompileOptions{.level = 0}, forcing("generic"), CompileOptions{}})
    EXPECT_TRUE(c.matches(options));
  EXPECT_EQ(c.kernelsUsing("int8"), 5);

  Compilation compilation({});
  compilation.start({clone(c.model.graph), c.model.outputNames});
  compilation.runPasses();
  for (const auto& node : compilation.model.graph.nodes) {
    if (!node->is("fused")) continue;
    EXPECT_FALSE(isFloat(node->output()->dtype()));
    for (const auto& member : node->regions[0].nodes) EXPECT_FALSE(member->is("div"));
  }
}

TEST(Int8, AScaleThatVariesAlongTheSumLeavesTheProductInFloats) {
  Case c;
  c.output(matmul(throughBytes(c.input({4, 16}), 0x1p-7, 128), quantizedWeight(c, {16, 8}, 0, 0x1p-7)));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("int8"), 0);
}

TEST(Int8, ASumThatCouldWrapStaysInFloats) {
  Case c;
  const auto full = [&](const Ints& shape) {
    const Tensor bytes = Tensor::ofInts(DType::U8, shape, Ints(elementCount(shape), 128));
    return dequantize(c.input(bytes), c.g.scalar(DType::F32, 1), c.g.scalar(DType::U8, 0));
  };
  c.output(matmul(full({1, 1 << 17}), full({1 << 17, 1})));
  EXPECT_TRUE(c.matches());
}

TEST(Quantize, RoundsToEvenBeforeTheZeroPointAndSaturates) {
  Case c;
  const Val x = c.input(Tensor::ofDoubles(DType::F32, {8}, {0.5, 1.5, 2.5, -0.5, 3e9, -3e9, INFINITY, NAN}));
  c.output(quantize(x, c.g.scalar(DType::U8, 3)));
  c.output(quantize(x, c.input(Tensor::ofInts(DType::I8, {}, {-5}))));
  EXPECT_TRUE(c.matches());
  const std::vector<Tensor> results = c.run();
  EXPECT_THAT(results[0].toInts(), testing::ElementsAre(3, 5, 5, 3, 255, 0, 255, 0));
  EXPECT_THAT(results[1].toInts(), testing::ElementsAre(-5, -3, -3, -5, 127, -128, 127, -128));
}

TEST(Int8, EachProcessorGetsItsOwnInstruction) {
  const std::pair<const char*, const char*> expected[] = {
      {"x86-64", "pmaddwd.*xmm"},          {"x86-64-v3", "vpmaddwd.*ymm"},
      {"skylake-avx512", "vpmaddwd.*zmm"}, {"alderlake", "vex.*vpdpbusd.*ymm"},
      {"cascadelake", "vpdpbusd.*zmm"},    {"cortex-a72", "smlal.*v[0-9]"},
      {"neoverse-n1", "sdot.*v[0-9]"},     {"neoverse-v1", "smmla.*v[0-9]"},
  };
  for (const auto& [arch, instruction] : expected) {
    Case c;
    c.output(matmul(cast(c.input({24, 64}, DType::U8), DType::I32),
                    cast(c.weight({64, 64}, DType::I8), DType::I32)));
    const TemporaryFolder folder;
    compile(std::move(c.model), {.arch = arch, .dumpDir = folder.file("dump")}, folder.file("model.so"));
    EXPECT_EQ(
        std::system(
            ("grep -qr --include=*.s '" + std::string(instruction) + "' " + folder.file("dump")).c_str()),
        0)
        << arch;
  }
}

}  // namespace
}  // namespace kiln::test
