#include "test/harness/quantized.h"

#include <cmath>

#include "lib/graph/integer_ops.h"
#include "lib/module/inputs.h"

namespace kiln::test {
namespace {

using namespace ops;

struct Operands8 {
  DType input, weight;
  Bytes kind;
  bool weightHasZero;
};
constexpr Operands8 kSigns[] = {
    {DType::U8, DType::I8, Bytes::Extreme, false},
    {DType::I8, DType::I8, Bytes::Any, false},
    {DType::I8, DType::U8, Bytes::Extreme, true},
    {DType::U8, DType::U8, Bytes::Any, true},
};

/// Adds products to one model, each with the next kind of operands.
class Products {
 public:
  void conv(const Ints& input, const Ints& weight, const ConvForm& form = {}) {
    Ints perFilter(weight.size(), 1);
    perFilter[0] = weight[0];
    const auto [x, w] = operands(input, {}, weight, perFilter, true);
    c_.output(convolve(x, w, form));
  }

  void multiply(const Ints& a, const Ints& zeroOfA, const Ints& b, bool constant) {
    const auto [x, w] = operands(a, zeroOfA, b, {b.back()}, constant);
    c_.output(matmul(x, w));
  }

  void expectExact(const CompileOptions& options, std::string_view impl) {
    EXPECT_TRUE(c_.matches(options));
    EXPECT_GE(c_.kernelsUsing(impl), std::ssize(c_.model.outputNames));
    for (const char* fallback : {"generic.integer", "generic.conv", "generic.matmul"})
      EXPECT_EQ(c_.kernelsUsing(fallback), 0);
  }

 private:
  std::pair<Val, Val> operands(const Ints& input, const Ints& inputZero, const Ints& weight,
                               const Ints& weightZero, bool constant) {
    const size_t number = c_.model.outputNames.size();
    const Operands8& kinds = kSigns[number % std::size(kSigns)];
    const auto draw = [&](DType dtype, const Ints& shape, bool isConstant) {
      Tensor data = drawBytes(dtype, shape, kinds.kind, ++seed_);
      return isConstant ? c_.g.constant(std::move(data)) : c_.input(std::move(data));
    };
    const Val x = draw(kinds.input, input, false);
    const Val zero = draw(kinds.input, inputZero, number % 3 != 0);  // Else as dynamic quantization gives it.
    const Val w = draw(kinds.weight, weight, constant);
    return {centered(x, zero),
            kinds.weightHasZero ? centered(w, draw(kinds.weight, weightZero, true)) : cast(w, DType::I32)};
  }

  Case c_;
  uint64_t seed_ = 0;
};

}  // namespace

Tensor drawBytes(DType dtype, const Ints& shape, Bytes kind, uint64_t seed) {
  Tensor bytes = seededTensor(dtype, shape, seed);
  const int64_t lowest = dtype == DType::I8 ? -128 : 0;
  for (int64_t i = 0; kind == Bytes::Extreme && i < bytes.size(); ++i)
    bytes.setInt(i, (bytes.getInt(i) & 1) != 0 ? lowest : lowest + 255);
  return bytes;
}

Val centered(Val bytes, Val zero) { return cast(bytes, DType::I32) - cast(zero, DType::I32); }

Val throughBytes(Val x, double scale, int zero) {
  const Val zeroPoint = x.builder().scalar(DType::U8, zero);
  return dequantize(quantize(x / scale, zeroPoint), x.builder().scalar(DType::F32, scale), zeroPoint);
}

Val quantizedWeight(Case& c, const Ints& shape, int axis, double scale) {
  Ints spread(shape.size() - axis, 1);
  spread[0] = shape[axis];
  Tensor scales(DType::F32, spread);
  for (int64_t i = 0; i < scales.size(); ++i)
    scales.setDouble(i, std::ldexp(scale, -static_cast<int>(i % 2)));
  return dequantize(c.weight(shape, DType::I8), c.g.constant(scales),
                    c.g.constant(Tensor(DType::I8, spread)));
}

void expectExactConvs(const CompileOptions& options, std::string_view impl) {
  Products products;
  products.conv({1, 32, 7, 6}, {24, 32, 3, 3});
  products.conv({2, 3, 11, 9}, {10, 3, 5, 3}, {.strides = {2, 2}});
  products.conv({1, 13, 3, 4, 5}, {7, 13, 3, 3, 3}, {.dilations = {1, 2, 1}});
  products.conv({1, 18, 9}, {12, 6, 3}, {.padsBefore = {2}, .padsAfter = {0}, .groups = 3});
  products.conv({1, 7, 5, 5}, {33, 7, 3, 3});
  products.conv({1, 2101, 2, 3}, {5, 2101, 1, 1});
  products.conv({1, 1, 6, 6}, {4, 1, 3, 3});
  products.expectExact(options, impl);
}

void expectExactDepthwiseConvs(const CompileOptions& options, std::string_view impl) {
  Products products;
  products.conv({1, 16, 6, 19}, {16, 1, 3, 3}, {.groups = 16});
  products.conv({2, 11, 9, 9}, {11, 1, 5, 5}, {.strides = {2, 2}, .groups = 11});
  products.conv({1, 8, 3, 4, 7}, {8, 1, 3, 1, 2}, {.dilations = {1, 1, 3}, .groups = 8});
  products.conv({1, 9, 30}, {9, 1, 4}, {.padsBefore = {3}, .padsAfter = {1}, .groups = 9});
  products.expectExact(options, impl);
}

void expectExactMatmuls(const CompileOptions& options, std::string_view impl) {
  Products products;
  products.multiply({13, 64}, {}, {64, 40}, true);
  products.multiply({2, 5, 37}, {5, 1}, {37, 19}, true);
  products.multiply({1, 2100}, {}, {2100, 9}, true);
  products.multiply({3, 7, 21}, {7, 1}, {3, 21, 18}, false);
  products.multiply({2, 1, 4, 8}, {}, {3, 8, 5}, false);
  products.expectExact(options, impl);
}

void addQuantizedNetwork(Case& c) {
  const Val zero = c.g.scalar(DType::U8, 120);
  const auto layer = [&](Val x, const Ints& weight, ConvForm form, double scale, int outputZero) {
    const Val bias = cast(c.weight({weight[0], 1, 1}, DType::I8), DType::F32) * 0x1p-7;
    return throughBytes(convolve(x, quantizedWeight(c, weight, 0, 0x1p-8), std::move(form)) + bias, scale,
                        outputZero);
  };
  const Val image = dequantize(c.input({1, 3, 16, 16}, DType::U8), c.g.scalar(DType::F32, 0x1p-6), zero);
  const Val stem = layer(image, {16, 3, 3, 3}, {}, 0x1p-5, 0);
  const Window halves{{1, 1, 2, 2}, {1, 1, 2, 2}, {1, 1, 1, 1}, {0, 0, 0, 0}, {1, 16, 8, 8}};
  const Val pooled = throughBytes(pool(stem, halves, Reducer::Max), 0x1p-5, 0);
  const Val wide = layer(pooled, {32, 16, 1, 1}, {}, 0x1p-5, 0);
  const Val filtered = layer(wide, {32, 1, 3, 3}, {.groups = 32}, 0x1p-6, 0);
  const Val sum = throughBytes(layer(filtered, {16, 32, 1, 1}, {}, 0x1p-5, 131) + pooled, 0x1p-4, 99);
  const Val flat = throughBytes(reshape(sum, {1, 1024}), 0x1p-4, 99);
  c.output(
      quantize(matmul(flat, transpose(quantizedWeight(c, {10, 1024}, 0, 0x1p-10), {1, 0})) / 0x1p-4, zero));
}

}  // namespace kiln::test
