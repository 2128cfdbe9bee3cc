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

}  // namespace

OnnxOps microsoftOps() {
  return {
      {"com.microsoft.BiasGelu", 1, biasedGelu(false)},
      {"com.microsoft.DequantizeLinear", 1, dequantizeLinear},
      {"com.microsoft.FastGelu", 1, biasedGelu(true)},
      {"com.microsoft.FusedConv", 1, fusedConv},
      {"com.microsoft.FusedGemm", 1, fusedGemm},
      {"com.microsoft.FusedMatMul", 1, fusedMatMul},
      {"com.microsoft.Gelu", 1, biasedGelu(false)},
      {"com.microsoft.QuantizeLinear", 1, quantizeLinear},
      {"com.microsoft.QuickGelu", 1, quickGelu},
      {"com.microsoft.SkipLayerNormalization", 1, skipNorm(false)},
      {"com.microsoft.SkipSimplifiedLayerNormalization", 1, skipNorm(true)},
  };
}

}  // namespace kiln::frontend
