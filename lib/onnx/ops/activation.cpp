// Activation functions.
#include <array>
#include <cmath>
#include <numbers>
#include <span>

#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

constexpr double kSeluAlpha = 1.67326319217681884765625;
constexpr double kSeluGamma = 1.05070102214813232421875;

// e^x - 1 for x below about 1, without the cancellation near 0.
Val expMinusOneByTanh(Val x) {
  const Val half = tanh(x * 0.5);
  return 2 * half / (1 - half);
}

Val leakyRelu(Val x, Operand slope) {
  return continuous(x.builder(), [&] { return select(x < 0, x * slope, x); });
}
Val elu(Val x, double alpha) {
  return continuous(x.builder(), [&] { return select(x < 0, expMinusOneByTanh(x) * alpha, x); });
}
Val hardSigmoid(Val x, double alpha, double beta) { return clamp(x * alpha + beta, 0, 1); }
Val softplus(Val x) {
  return continuous(x.builder(), [&] { return max(x, 0) + logOnePlus(exp(-abs(x))); });
}
Val softsign(Val x) {
  return continuous(x.builder(), [&] { return x / (abs(x) + 1); });
}
Val thresholdedRelu(Val x, double alpha) { return select(x > alpha, x, 0); }

Val shrink(Call& call, Val given) {
  const Val x = isFloat(given.dtype()) ? given : cast(given, DType::F64);
  const double threshold = call.real("lambd", 0.5);
  const double bias = call.real("bias", 0);
  return select(x < -threshold, x + bias, select(x > threshold, x - bias, 0));
}

Val prelu(Call& call, Val x) {
  const Val slope = promoted(call.input(1));
  const bool perChannel = call.opset < 7 && slope.rank() == 1 && x.rank() > 1;
  return leakyRelu(x, perChannel ? alongAxis(slope, 1, x.rank()) : slope);
}

Val celu(Call& call, Val x) {
  const double alpha = call.real("alpha", 1);
  return continuous(call.g, [&] {
    return select(x < 0, (alpha > 0 ? expMinusOneByTanh(x / alpha) : expMinusOne(x / alpha)) * alpha, x);
  });
}

std::function<Outputs(Call&)> formula(Val (*function)(Call&, Val)) {
  return [=](Call& call) { return cast(function(call, promoted(call.input(0))), call.input(0).dtype()); };
}

Val gatedByLogit(Val x, Val negatedLogit) {
  return continuous(x.builder(), [&] { return x / (exp(negatedLogit) + 1); });
}

Val geluOf(Call& call, Val x) { return gelu(x, call.choice("approximate", {"none", "tanh"}) == "tanh"); }
Val swish(Call& call, Val x) { return x * sigmoid(x * call.real("alpha", 1)); }

std::function<Outputs(Call&)> gated(Val (*gate)(Call&, Val)) {
  return [=](Call& call) {
    const Val x = call.input(0);
    const Val value = promoted(expectShape(call.input(1), x.shape(), "the second input"));
    return cast(gate(call, promoted(x)) * value, x.dtype());
  };
}

double takeFront(Reals& list, double fallback) {
  if (list.empty()) return fallback;
  const double front = list.front();
  list.erase(list.begin());
  return front;
}

}  // namespace

Val expMinusOne(Val x) {
  // Halving the least numbers would lose them.
  return select(abs(x) < 0x1p-60, x, select(x < 1, expMinusOneByTanh(x), exp(x) - 1));
}

Val sigmoid(Val x) {
  return continuous(x.builder(), [&] { return 1 / (exp(-x) + 1); });
}

// Where it can, as x * sigmoid(...): the sum of 1 and a tanh or an erf loses the digits of the negative tail.
Val gelu(Val x, bool approximate) {
  if (approximate) return gatedByLogit(x, (x + x * x * x * 0.044715) * -std::sqrt(8 / std::numbers::pi));
  if (x.dtype() != DType::F32) return x * 0.5 * (erf(x * (1 / std::numbers::sqrt2)) + 1);
  // A minimax fit in x * x, highest power first, of logit(P) / x up to 6, where P is the normal distribution.
  // P is then within 2e-7, and within 3e-4 of itself.
  constexpr std::array kLogit = {6.35019524e-13, -1.15044137e-10, 8.7581628e-9,
                                 -3.63512562e-7, 8.80827043e-6,   -1.14356054e-4,
                                 -5.79532224e-5, 7.26607713e-2,   1.59577089};
  const Val square = min(x * x, 36);
  Val ratio = x.builder().scalar(x.dtype(), -kLogit[0]);
  for (const double coefficient : std::span(kLogit).subspan(1)) ratio = ratio * square - coefficient;
  return gatedByLogit(x, x * ratio);
}

Activation namedActivation(std::string name, Reals& alphas, Reals& betas) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto alpha = [&](double fallback) { return takeFront(alphas, fallback); };
  const auto beta = [&](double fallback) { return takeFront(betas, fallback); };
  if (name == "relu") return [](Val x) { return max(x, 0); };
  if (name == "tanh") return ops::tanh;
  if (name == "sigmoid") return sigmoid;
  if (name == "softsign") return softsign;
  if (name == "softplus") return softplus;
  if (name == "elu") return [a = alpha(1)](Val x) { return elu(x, a); };
  if (name == "leakyrelu") return [a = alpha(0.01F)](Val x) { return leakyRelu(x, a); };
  if (name == "thresholdedrelu") return [a = alpha(1)](Val x) { return thresholdedRelu(x, a); };
  if (name == "affine") return [a = alpha(1), b = beta(0)](Val x) { return x * a + b; };
  if (name == "scaledtanh") return [a = alpha(1), b = beta(1)](Val x) { return tanh(x * b) * a; };
  if (name == "hardsigmoid") return [a = alpha(0.2F), b = beta(0.5)](Val x) { return hardSigmoid(x, a, b); };
  if (name == "clip") return [a = alpha(-INFINITY), b = beta(INFINITY)](Val x) { return clamp(x, a, b); };
  fail("there is no activation '{}'", name);
}

OnnxOps activationOps() {
  return {
      {"Celu", 12, formula(celu)},
      {"Elu", 1, formula([](Call& call, Val x) { return elu(x, call.real("alpha", 1)); })},
      {"GeGLU", 29, gated(geluOf)},
      {"Gelu", 20, formula(geluOf)},
      {"HardSigmoid", 1, formula([](Call& call, Val x) {
         return hardSigmoid(x, call.real("alpha", 0.2F), call.real("beta", 0.5));
       })},
      {"HardSwish", 14, formula([](Call&, Val x) { return x * hardSigmoid(x, 1.0 / 6, 0.5); })},
      {"LeakyRelu", 1, formula([](Call& call, Val x) { return leakyRelu(x, call.real("alpha", 0.01F)); })},
      {"Mish", 18, formula([](Call&, Val x) { return x * tanh(softplus(x)); })},
      {"PRelu", 1, formula(prelu)},
      {"Relu", 1, [](Call& call) { return max(call.input(0), 0); }},
      {"Selu", 6, formula([](Call& call, Val x) {
         return elu(x, call.real("alpha", kSeluAlpha)) * call.real("gamma", kSeluGamma);
       })},
      {"Shrink", 9, formula(shrink)},
      {"Sigmoid", 1, formula([](Call&, Val x) { return sigmoid(x); })},
      {"Softplus", 1, formula([](Call&, Val x) { return softplus(x); })},
      {"Softsign", 1, formula([](Call&, Val x) { return softsign(x); })},
      {"SwiGLU", 28, gated(swish)},
      {"Swish", 24, formula(swish)},
      {"Tanh", 1, [](Call& call) { return tanh(call.input(0)); }},
      {"ThresholdedRelu", 10,
       formula([](Call& call, Val x) { return thresholdedRelu(x, call.real("alpha", 1)); })},
  };
}

}  // namespace kiln::frontend
