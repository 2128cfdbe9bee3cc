// Seeded QDQ networks. Every scale is a power of two, so F32 rounds nothing and each byte must be the
// reference's.
#include <cmath>
#include <random>

#include "lib/graph/integer_ops.h"
#include "test/harness/quantized.h"

namespace kiln::test {
namespace {

using namespace ops;

class RandomNetwork {
 public:
  explicit RandomNetwork(int seed) : test(seed), random_(seed) {
    const auto size = [&](const char* name) {
      return chance(4) ? test.symbol(name, between(6, 11)) : Expr(between(6, 11));
    };
    const Expr height = size("height");
    const Val bytes = test.input({between(1, 2), between(1, 20), height, size("width")}, DType::U8);
    Val x = dequantize(bytes, test.g.scalar(DType::F32, 0x1p-6), test.g.scalar(DType::U8, between(0, 255)));
    for (int layer = 0; layer < 4; ++layer) x = requantized(next(x));
    test.output(x);
  }

  Case test;

 private:
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool chance(int oneIn) { return between(1, oneIn) == 1; }

  // Often with the last parameters again, as exporters leave them around an op that only moves values.
  Val requantized(Val x) {
    if (!zero_.defined() || chance(2)) {
      scale_ = std::ldexp(1, static_cast<int>(between(-6, -4)));
      zero_ = chance(2) ? test.g.scalar(DType::U8, between(0, 255))
                        : test.g.scalar(DType::I8, between(-128, 127));
    }
    return dequantize(quantize(x / scale_, zero_), test.g.scalar(DType::F32, scale_), zero_);
  }

  Val weight(const Ints& shape, int axis) {
    if (!chance(3)) return quantizedWeight(test, shape, axis, 0x1p-8);
    const Val bytes = chance(2) ? test.weight(shape, DType::U8) : test.input(toShape(shape), DType::U8);
    return dequantize(bytes, test.g.scalar(DType::F32, 0x1p-9), test.g.scalar(DType::U8, between(120, 130)));
  }

  Val conv(Val x, int64_t groups, int64_t filters) {
    const int64_t stride = chance(4) ? 2 : 1;
    const Ints shape = {filters, x.dim(1).value() / groups, 2 * between(0, 1) + 1, 2 * between(0, 2) + 1};
    const Val y = convolve(x, weight(shape, 0),
                           {.strides = {1, stride}, .dilations = {chance(5) ? 2 : 1, 1}, .groups = groups});
    const Val biased = y + cast(test.weight({filters, 1, 1}, DType::I8), DType::F32) * 0x1p-7;
    return chance(3) ? min(max(biased, 0), 6) : biased;
  }

  Val next(Val x) {
    const int64_t channels = x.dim(1).value();
    switch (between(0, 8)) {
      case 0: return conv(x, channels, channels * (chance(4) ? 2 : 1));
      case 1: return x + requantized(convolve(x, weight({channels, channels, 3, 3}, 0)));
      case 2: return concat({x, requantized(x * x)}, 1);
      case 3:
        return pool(x, {{1, 1, 3, 3}, {1, 1, 1, 1}, {1, 1, 1, 1}, {0, 0, 1, 1}, x.shape()}, Reducer::Max);
      case 4: return pad(x, test.g.scalar(DType::F32, 0.25), {0, 0, 1, 0}, {0, 1, 0, 2});
      case 5: {
        const Val matrix = transpose(weight({between(1, 20), channels}, 0), {1, 0});
        return transpose(matmul(transpose(x, {0, 2, 3, 1}), matrix), {0, 3, 1, 2});
      }
      case 6: return matmul(x, transpose(x, {0, 1, 3, 2})) * 0x1p-3;
      default: return conv(x, 1, between(1, 24));
    }
  }

  std::mt19937 random_;
  double scale_ = 0;
  Val zero_;
};

TEST(Int8, RandomNetworksAreExact) {
  const char* count = std::getenv("KILN_RANDOM_GRAPHS");
  int integerKernels = 0;
  for (int seed = 0; seed < (count != nullptr ? std::atoi(count) : 40); ++seed) {
    RandomNetwork network(seed);
    EXPECT_TRUE(network.test.matches({}, 0)) << "seed " << seed;
    integerKernels += network.test.kernelsUsing("int8");
  }
  EXPECT_GT(integerKernels, 0);
}

}  // namespace
}  // namespace kiln::test
