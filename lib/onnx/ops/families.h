// The families of ONNX ops, one to a file, and what one family borrows from another.
#pragma once

#include <algorithm>

#include "lib/onnx/op_table.h"
#include "lib/onnx/ops/idioms.h"

namespace kiln::frontend {

OnnxOps activationOps();
OnnxOps arithmeticOps();
OnnxOps attentionOps();
OnnxOps controlFlowOps();
OnnxOps convolutionOps();
OnnxOps generatorOps();
OnnxOps ggufOps();
OnnxOps indexingOps();
OnnxOps lossOps();
OnnxOps lowBitOps();
OnnxOps matrixOps();
OnnxOps microsoftOps();
OnnxOps microsoftAttentionOps();
OnnxOps normalizationOps();
OnnxOps poolingOps();
OnnxOps qLinearOps();
OnnxOps quantizationOps();
OnnxOps randomOps();
OnnxOps recurrentOps();
OnnxOps reductionOps();
OnnxOps resizeOps();
OnnxOps retiredOps();
OnnxOps samplingOps();
OnnxOps selectionOps();
OnnxOps sequenceOps();
OnnxOps shapeOps();
OnnxOps signalOps();
OnnxOps slicingOps();

/// An activation that another op names in an attribute. It takes its parameters from the fronts of the lists.
using Activation = std::function<Val(Val)>;
Activation namedActivation(std::string name, Reals& alphas, Reals& betas);
Val sigmoid(Val x);
/// e^x - 1, accurate for small x too.
Val expMinusOne(Val x);
Val gelu(Val x, bool approximate);

/// The window that a node's strides, dilations, pads and auto_pad describe, and the padding at its far end.
struct PaddedWindow : Window {
  Exprs endPads;
};
PaddedWindow windowOf(Call& call, const Shape& input, const Ints& kernel, bool ceilMode = false);
/// The I64 input positions along one axis of a window, as [outputs..., taps...] with 1s on the other axes.
Val tapPositions(GraphBuilder& g, const Window& window, int axis);
/// The kernel's size, from kernel_shape or the weight.
Ints kernelOf(Call& call, Val weight);
/// A Conv with no bias.
Val convolve(Call& call, Val x, Val weight);
/// Adds a bias, if there is one, along axis 1.
Val addBias(Val x, Val bias);

/// An AveragePool of `x`, which has the shape of the first input.
Val averagePool(Call& call, Val x);

/// A sequence's elements along a new axis 0, without those of earlier trips. Undefined if there are none.
Val stackedElements(const Item& sequence);

/// Consecutive parts that must cover the axis.
Vals splitInto(Val x, int64_t axis, const Exprs& sizes);

/// NumPy's matmul, which takes vectors too.
Val multiplyMatrices(Val a, Val b);
Val gemm(Call& call);
/// Gemm's product, with its transposes and its alpha.
Val gemmProduct(Call& call, Val a, Val b);
/// x * factor, for integers too.
Val scaled(Val x, double factor);

Val quantizeLinear(Call& call);
Val dequantizeLinear(Call& call);
/// `steps` is a real value over its scale. It is rounded before the zero point, which may be absent, is
/// added.
Val quantized(Val steps, Val zeroPoint, DType to, bool saturate = true);
Val dequantized(Val x, Val scale, Val zeroPoint);

/// Integers, and what turns them into real numbers. The zero point may be undefined.
struct Quantized {
  Val values, scale, zeroPoint;
};
/// As bytes that span the range of `x` and zero.
Quantized quantizedDynamically(Val x);
/// The exact product of the integers, scaled. `a` may have parameters for each row, and `b` for each column.
Val realProduct(const Quantized& a, const Quantized& b);

/// The weight of a sample at `distance` in cubic interpolation with coefficient `a`.
Val cubicWeight(Val distance, double a);

}  // namespace kiln::frontend
