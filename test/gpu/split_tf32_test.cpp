// Products in f32 that run on tensor cores, as three TF32 products each.
#include <gmock/gmock.h>

#include <cmath>

#include "lib/support/error.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

struct SplitTf32 : OnCuda {
  static CompileOptions options(const std::string& forced, const std::string& arch = "sm_90") {
    return {.target = "cuda", .arch = arch, .selection = {.forced = {forced}}};
  }
};

TEST_F(SplitTf32, ServesConvsAndMatmuls) {
  Case c;
  c.output(convolve(c.input({2, 24, 9, 11}), c.weight({37, 24, 3, 3}), {.strides = {2, 1}}));
  c.output(convolve(c.input({1, 3, 5, c.symbol("h", 9), 8}), c.input({20, 3, 3, 3, 3})));
  c.output(matmul(c.input({3, 1, 33, 16}), transpose(c.input({2, 24, 16}), {0, 2, 1})));
  for (const char* conv : {"tf32x3.direct", "tf32x3.winograd"}) {
    CompileOptions both = options(conv);
    both.selection.forced.emplace_back("tf32x3.tiled");
    EXPECT_TRUE(c.matches(both));
    EXPECT_EQ(c.kernelsUsing("tf32x3"), 3);
  }
}

// With terms of one sign, a tensor core's truncations all err the same way.
TEST_F(SplitTf32, ALongSumIsAsAccurateAsWithFmas) {
  Case c;
  c.output(matmul(abs(c.input({16, 8192})), abs(c.input({8192, 16}))));
  EXPECT_TRUE(c.matches(options("tf32x3.tiled:tile_k=32,split_k=1"), 1e-6));
}

TEST_F(SplitTf32, KeepsInfinitiesAndNans) {
  std::vector<double> left(4 * 16, 1), right(16 * 2);
  left[0] = INFINITY, left[16] = -INFINITY, left[32] = NAN, left[48] = 0x1.fffffep127;
  // The first has no low half, and the second a negative one.
  for (size_t i = 0; i < right.size(); ++i) right[i] = i % 2 == 0 ? 0.5 : 0.5 - 0x1p-20;
  Case c;
  c.output(matmul(c.input(Tensor::ofDoubles(DType::F32, {4, 16}, left)),
                  c.input(Tensor::ofDoubles(DType::F32, {16, 2}, right))));
  const Tensor y = c.run(options("tf32x3.tiled"))[0];
  for (const int column : {0, 1}) {
    EXPECT_EQ(y.getDouble(column), INFINITY);
    EXPECT_EQ(y.getDouble(2 + column), -INFINITY);
    EXPECT_TRUE(std::isnan(y.getDouble(4 + column)));
    EXPECT_NEAR(y.getDouble(6 + column) / (left[48] * right[column]), 1, 1e-6);
  }
}

TEST_F(SplitTf32, IsOnlyForCardsOnWhichItGains) {
  Case c;
  c.output(matmul(c.input({64, 64}), c.weight({64, 64})));
  EXPECT_THAT(
      [&] { c.run(options("tf32x3", "rtx4090")); },
      testing::ThrowsMessage<UserError>(testing::HasSubstr("the FMA units of the RTX 4090 are faster")));
}

}  // namespace
}  // namespace kiln::test
