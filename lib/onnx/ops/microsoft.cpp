// The fused ops that ONNX Runtime's optimiser, and exporters built on it, leave in a model.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

std::function<Outputs(Call&)> biasedGelu(bool approximate) {
  return [=](Call& call) {
    const Val x = promoted(call.input(0));
    return cast(gelu(call.has(1) ? x + promoted(call.input(1)) : x, approximate), call.input(0).dtype());
  };
}

Outputs quickGelu(Call& call) {
  const Val x = promoted(call.input(0));
  return cast(x * sigmoid(x * call.real("alpha", 1.702F)), call.input(0).dtype());
}

// The simplified form is an RMS norm, and has no beta.
std::function<Outputs(Call&)> skipNorm(bool simplified) {
  return [=](Call& call) {
    Val x = call.inputOfRank(0, 1) + call.input(1);
    if (const int bias = simplified ? 3 : 4; call.has(bias)) x = x + call.input(bias);
    const Ints axes = {x.rank() - 1};
    const double epsilon = call.real("epsilon", 1e-12F);
    Val y = normalize(x, axes, epsilon, !simplified) * call.input(2);
    if (!simplified && call.has(3)) y = y + call.input(3);
    const auto [mean, variance] = moments(x, axes);
    return Vals{y, mean, 1 / sqrt((simplified ? variance + mean * mean : variance) + epsilon), x};
  };
}

Outputs fusedMatMul(Call& call) {
  const auto operand = [&](int index, const std::string& name) {
    Val x = call.input(index);
    if (call.flag("transBatch" + name) && x.rank() > 2) x = moveAxis(x, 0, x.rank() - 2);
    return call.flag("trans" + name) && x.rank() > 1 ? swapLastAxes(x) : x;
  };
  const Val a = operand(0, "A");
  return scaled(multiplyMatrices(a, operand(1, "B")), call.real("alpha", 1));
}

Val activated(Call& call, Val x, Reals alphas, Reals betas) {
  const std::string name = call.text("activation", "");
  return name.empty() ? x : namedActivation(name, alphas, betas)(x);
}

Outputs fusedConv(Call& call) {
  const Val y = addBias(convolve(call, call.input(0), call.input(1)), call.optional(2));
  const Reals parameters = call.reals("activation_params", Reals());
  return activated(call, call.has(3) ? y + call.input(3) : y, parameters,
                   parameters.size() > 1 ? Reals{parameters[1]} : Reals());
}

Outputs fusedGemm(Call& call) {
  const auto parameter = [&](std::string_view name) {
    return call.has(name) ? Reals{call.real(name)} : Reals();
  };
  return activated(call, gemm(call), parameter("activation_alpha"), parameter("activation_beta"));
}

Outputs biasSplitGelu(Call& call) {
  const Val x = promoted(call.input(0, 3)) + promoted(call.input(1, 1));
  const Vals halves = splitInto(x, 2, Exprs(2, x.dim(2) / 2));
  return cast(halves[0] * gelu(halves[1], false), call.input(0).dtype());
}

// Of `x`, which has the layout of the first input.
Val groupNorm(Call& call, Val x) {
  const int64_t channels = call.flag("channels_last", true) ? 3 : 1;
  const int64_t groups = call.positive("groups");
  const Val image = moveAxis(promoted(x), channels, 1);
  const Val grouped = splitAxis(image, 1, {groups, image.dim(1) / groups});
  const Val normal = reshape(normalize(grouped, {2, 3, 4}, call.real("epsilon", 1e-5F)), image.shape());
  const Val gain = alongAxis(cast(expectShape(call.input(1), {image.dim(1)}, "gamma"), normal.dtype()), 1, 4);
  const Val y = addBias(normal * gain, cast(call.input(2), normal.dtype()));
  return cast(moveAxis(call.flag("activation") ? y * sigmoid(y) : y, 1, channels), x.dtype());
}

Outputs skipGroupNorm(Call& call) {
  const int64_t channels = call.flag("channels_last", true) ? 3 : 1;
  const Val skip = call.inputOfRank(3, 2, 4);
  Val x = call.input(0, 4);
  x = x + (skip.rank() == 2 ? reshape(skip, withDim({skip.dim(0), 1, 1, 1}, channels, skip.dim(1))) : skip);
  if (call.has(4)) x = x + alongAxis(call.input(4, 1), channels, 4);
  return Vals{groupNorm(call, x), x};
}

Outputs nhwcConv(Call& call) {
  const int last = call.inputOfRank(0, 3).rank() - 1;
  const Val x = moveAxis(call.input(0), last, 1);
  return moveAxis(addBias(convolve(call, x, moveAxis(call.input(1, last + 1), last, 1)), call.optional(2)), 1,
                  last);
}

}  // namespace

OnnxOps microsoftOps() {
  return {
      {"com.microsoft.BiasAdd", 1, [](Call& call) { return call.input(0) + call.input(1) + call.input(2); }},
      {"com.microsoft.BiasGelu", 1, biasedGelu(false)},
      {"com.microsoft.BiasSplitGelu", 1, biasSplitGelu},
      {"com.microsoft.DequantizeLinear", 1, dequantizeLinear},
      {"com.microsoft.FastGelu", 1, biasedGelu(true)},
      {"com.microsoft.FusedConv", 1, fusedConv},
      {"com.microsoft.FusedGemm", 1, fusedGemm},
      {"com.microsoft.FusedMatMul", 1, fusedMatMul},
      {"com.microsoft.Gelu", 1, biasedGelu(false)},
      {"com.microsoft.GroupNorm", 1, [](Call& call) { return groupNorm(call, call.input(0, 4)); }},
      {"com.microsoft.NhwcConv", 1, nhwcConv},
      {"com.microsoft.QuantizeLinear", 1, quantizeLinear},
      {"com.microsoft.QuickGelu", 1, quickGelu},
      {"com.microsoft.SkipGroupNorm", 1, skipGroupNorm},
      {"com.microsoft.SkipLayerNormalization", 1, skipNorm(false)},
      {"com.microsoft.SkipSimplifiedLayerNormalization", 1, skipNorm(true)},
      {"com.microsoft.TransposeMatMul", 1, fusedMatMul},
  };
}

}  // namespace kiln::frontend
