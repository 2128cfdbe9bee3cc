// Products whose weights stay packed.
#include "test/harness/low_bit.h"

#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

void expectPacked(int64_t length, const CompileOptions& options) {
  Case c;
  const int products = addLowBitProducts(c, length);
  EXPECT_TRUE(c.matches(options)) << length;
  EXPECT_EQ(c.kernelsUsing("matmul.low_bit"), products);
}

struct LowBit : OnGpu {};
INSTANTIATE_TEST_SUITE_P(Gpu, LowBit, testing::Values("sm_80", "opencl"), nameOfTarget);

TEST_P(LowBit, FewRows) { expectPacked(2, options()); }
TEST_P(LowBit, ManyRows) { expectPacked(19, options("low_bit:split_k=2")); }

TEST(LowBitOnAdreno, FewAndManyRows) { expectPacked(3, {"adreno"}); }

struct LowBitTensorCores : OnCuda {};

TEST_F(LowBitTensorCores, Halves) {
  constexpr double kHalfBound = 0x1p-10;  // Both factors are rounded to 11 bits.
  Case c;
  c.output(timesLowBitWeight(c, c.input({c.symbol("length", 19), 136}), {75, 4, 32, Zeros::Bytes}));
  CompileOptions options = {.target = "cuda", .arch = "sm_80", .selection = {.forced = {"mma"}}};
  options.precision = "fp16";
  EXPECT_TRUE(c.matches(options, kHalfBound));
  EXPECT_EQ(c.kernelsUsing("mma.low_bit"), 1);
}

}  // namespace
}  // namespace kiln::test
