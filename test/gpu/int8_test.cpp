// Integer products, which must equal the reference's exactly.
#include "test/gpu/gpu_test.h"
#include "test/harness/quantized.h"

namespace kiln::test {
namespace {

using namespace ops;

Val wide(Val bytes) { return cast(bytes, DType::I32); }

/// Symbolic sizes, a transposed left side, and a conv with a zero point of 0, which goes by `cp.async`.
int addAwkwardProducts(Case& c) {
  const Val x = centered(c.input({c.symbol("n", 2), 10, c.symbol("h", 7), c.symbol("w", 11)}, DType::U8),
                         c.input({}, DType::U8));
  c.output(convolve(x, wide(c.weight({9, 10, 3, 3}, DType::I8))));
  c.output(convolve(wide(c.input({1, 48, 6, 5}, DType::I8)), wide(c.weight({20, 48, 3, 3}, DType::I8))));
  c.output(matmul(x, wide(c.input({x.dim(3), 5}, DType::I8))));
  c.output(
      matmul(wide(transpose(c.input({160, 12}, DType::I8), {1, 0})), wide(c.weight({160, 7}, DType::I8))));
  return 4;
}

struct Int8 : OnGpu {};
INSTANTIATE_TEST_SUITE_P(Gpu, Int8, testing::Values("sm_80", "opencl"), nameOfTarget);

TEST_P(Int8, Convs) { expectExactConvs(options("conv.direct"), "conv.direct.int8"); }
TEST_P(Int8, Matmuls) { expectExactMatmuls(options("matmul.tiled"), "matmul.tiled.int8"); }
TEST_P(Int8, DepthwiseConvs) { expectExactDepthwiseConvs(options("depthwise"), "depthwise.int8"); }

TEST_P(Int8, SplitSumsOfAwkwardProducts) {
  Case c;
  const int count = addAwkwardProducts(c);
  CompileOptions split = options("conv.direct:split_k=3");
  split.selection.forced.emplace_back("matmul.tiled:split_k=2");
  EXPECT_TRUE(c.matches(split));
  EXPECT_EQ(c.kernelsUsing("int8"), count);
}

struct Int8TensorCores : OnCuda {
  static CompileOptions options(const std::string& arch, const std::string& forced) {
    return {.target = "cuda", .arch = arch, .selection = {.forced = {forced}}};
  }
};

TEST_F(Int8TensorCores, Convs) { expectExactConvs(options("sm_90", "mma"), "conv.mma.direct.int8"); }
TEST_F(Int8TensorCores, Matmuls) { expectExactMatmuls(options("sm_75", "mma"), "matmul.mma.tiled.int8"); }

TEST_F(Int8TensorCores, SplitSumsOfAwkwardProducts) {
  Case c;
  const int count = addAwkwardProducts(c);
  EXPECT_TRUE(c.matches(options("sm_80", "mma:split_k=2")));
  EXPECT_EQ(c.kernelsUsing("mma"), count);
}

TEST_F(Int8TensorCores, ANetwork) {
  Case c;
  addQuantizedNetwork(c);
  EXPECT_TRUE(c.matches(options("sm_80", "mma")));
  EXPECT_EQ(c.kernelsUsing("int8"), 5);
}

TEST(Int8OnAdreno, Convs) { expectExactConvs({"adreno"}, "int8"); }

TEST(Int8OnAdreno, ANetwork) {
  Case c;
  addQuantizedNetwork(c);
  EXPECT_TRUE(c.matches({"adreno"}));
  EXPECT_EQ(c.kernelsUsing("int8"), 5);
}

}  // namespace
}  // namespace kiln::test
