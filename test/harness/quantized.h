// Quantized models as the importer leaves them, for every target's tests.
#pragma once

#include "test/harness/harness.h"

namespace kiln::test {

/// How a test's bytes are drawn. With only the ends of the range, any 16-bit sum would saturate.
enum class Bytes : uint8_t { Any, Extreme };
Tensor drawBytes(DType dtype, const Ints& shape, Bytes kind, uint64_t seed);

/// An operand of ConvInteger or MatMulInteger: I32 bytes less their zero point.
Val centered(Val bytes, Val zero);
/// QuantizeLinear to U8, and then DequantizeLinear.
Val throughBytes(Val x, double scale, int zero);
/// An I8 weight that is dequantized with a scale for each index of `axis`. The scales are powers of two times
/// `scale`, so that the reference's float64 rounds as integers and F32 do.
Val quantizedWeight(Case& c, const Ints& shape, int axis, double scale);

/// Checks a range of integer convs, depthwise convs or matmuls for exact results, and that `impl` computes
/// them: both signs, zero points of every kind, awkward sizes and extreme values.
void expectExactConvs(const CompileOptions& options, std::string_view impl);
void expectExactDepthwiseConvs(const CompileOptions& options, std::string_view impl);
void expectExactMatmuls(const CompileOptions& options, std::string_view impl);

/// A small CNN in QDQ form from U8 to U8: a stem, a pool, an inverted residual, and a dense layer.
void addQuantizedNetwork(Case& c);

}  // namespace kiln::test
