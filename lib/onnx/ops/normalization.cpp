// Norms and softmax.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

double epsilonOf(Call& call) { return call.real("epsilon", 1e-5F); }

// Input `index`, which has one value for each of `count` channels, shaped to broadcast over x.
Val channelValues(Call& call, int index, Val x, Expr count) {
  const Val values = call.input(index);
  return alongAxis(cast(expectShape(values, {count}, "a per-channel input"), x.dtype()), 1, x.rank());
}

Outputs batchNorm(Call& call) {
  const Val given = call.inputOfRank(0, 1);
  const Val x = promoted(given.rank() == 1 ? unsqueeze(given, 1) : given);
  const bool spatial = call.opset >= 9 || call.flag("spatial", true);
  const auto statistic = [&](int index) {
    return spatial ? channelValues(call, index, x, x.dim(1)) : cast(call.input(index), x.dtype());
  };
  const auto normalized = [&](Val mean, Val variance) {
    const Val scale = statistic(1) / sqrt(variance + epsilonOf(call));
    const Val shift = statistic(2) - mean * scale;
    return reshape(cast(x * scale + shift, given.dtype()), given.shape());
  };
  const double momentum = call.real("momentum", 0.9F);
  if (call.opset < 7) call.ignore("is_test");
  if (call.opset < 14 && call.wants(1)) fail("its training outputs are supported only from opset 14");
  if (!call.flag("training_mode")) return normalized(statistic(3), statistic(4));

  const auto [mean, variance] = moments(x, joined({0}, axesBetween(2, x.rank())));
  const auto running = [&](int index, Val current) {
    const Val blended = statistic(index) * momentum + current * (1 - momentum);
    return cast(reshape(blended, {x.dim(1)}), call.input(index).dtype());
  };
  return Vals{normalized(mean, variance), running(3, mean), running(4, variance)};
}

Outputs instanceNorm(Call& call) {
  const Val x = promoted(call.inputOfRank(0, 3));
  const Val scaled =
      normalize(x, axesBetween(2, x.rank()), epsilonOf(call)) * channelValues(call, 1, x, x.dim(1));
  return cast(scaled + channelValues(call, 2, x, x.dim(1)), call.input(0).dtype());
}

Outputs groupNorm(Call& call) {
  const Val x = call.inputOfRank(0, 2);
  const int64_t groups = call.positive("num_groups");
  call.ignore("stash_type");
  call.g.require(eq(x.dim(1) % groups, 0), "{} channels do not split into {} groups", {x.dim(1), groups});
  const Val grouped = splitAxis(x, 1, {groups, x.dim(1) / groups});
  const Val normal = normalize(grouped, axesBetween(2, grouped.rank()), epsilonOf(call));
  // Before opset 21 the scale and the bias have a value for each group, and not for each channel.
  const bool perGroup = call.opset < 21 && call.input(1)->type.size() == groups;
  const Val y = perGroup ? normal : reshape(normal, x.shape());
  const Val scaled = y * channelValues(call, 1, y, y.dim(1));
  return reshape(scaled + channelValues(call, 2, y, y.dim(1)), x.shape());
}

Outputs layerNorm(Call& call) {
  const Val x = call.input(0);
  const Ints axes = axesBetween(call.axis(x.rank(), -1), x.rank());
  const DType stash = call.dtype("stash_type", DType::F32);
  const Val scaled = normalize(x, axes, epsilonOf(call)) * call.input(1);
  const Val y = call.has(2) ? scaled + call.input(2) : scaled;
  if (!call.wants(1) && !call.wants(2)) return y;
  const auto [mean, variance] = moments(x, axes);
  return Vals{y, cast(mean, stash), cast(1 / sqrt(variance + epsilonOf(call)), stash)};
}

Outputs rmsNorm(Call& call) {
  const Val x = call.input(0);
  const Val scale = call.input(1);
  call.ignore("stash_type");
  const Ints axes = axesBetween(call.axis(x.rank(), -1), x.rank());
  return cast(normalize(x, axes, epsilonOf(call), false), scale.dtype()) * scale;
}

Outputs meanVarianceNorm(Call& call) {
  const Val x = promoted(call.input(0));
  Ints axes = normalizedAxes(call.ints("axes", Ints{0, 2, 3}), x.rank());
  if (axes.empty()) axes = firstAxes(x.rank());
  std::ranges::sort(axes);
  const auto [mean, variance] = moments(x, axes);
  return cast((x - mean) / (sqrt(variance) + call.real("epsilon", 1e-9)), call.input(0).dtype());
}

Outputs lpNorm(Call& call) {
  const Val x = promoted(call.input(0));
  const Ints axes = {call.axis(x.rank(), -1)};
  const int64_t p = call.integer("p", 2);
  if (p != 1 && p != 2) fail("p is {}, but must be 1 or 2", p);
  const Val norm = p == 1 ? sum(abs(x), axes) : sqrt(sum(x * x, axes));
  // The division answers for what happens near zero.
  const Val isZero = continuous(call.g, [&] { return eq(norm, 0); });
  return cast(select(isZero, 0, x / norm), call.input(0).dtype());
}

Outputs lrn(Call& call) {
  const Val x = promoted(call.inputOfRank(0, 2));
  const int64_t size = call.positive("size");
  const Ints ones(x.rank(), 1);
  Window window{ones, ones, ones, withDim(Exprs(x.rank(), 0), 1, (size - 1) / 2), x.shape()};
  window.filter[1] = size;
  const Val base =
      pool(x * x, window, Reducer::Sum) * (call.real("alpha", 1e-4F) / size) + call.real("bias", 1);
  const double beta = call.real("beta", 0.75);
  // The default exponent, which nearly every model keeps, needs only square roots.
  return cast(x / (beta == 0.75 ? sqrt(base * sqrt(base)) : pow(base, beta)), call.input(0).dtype());
}

// Before opset 13 these ops span their axis and all after it.
Ints softmaxAxes(Call& call) {
  const int rank = call.input(0).rank();
  if (call.opset >= 13) return {call.axis(rank, -1)};
  return axesBetween(call.axis(rank, 1), rank);
}

Outputs hardmax(Call& call) {
  const Val x = call.input(0);
  const Ints axes = softmaxAxes(call);
  const int64_t axis = axes[0];
  const Val rows = mergeAxes(x, axis, axes.back() + 1);
  const Val isFirst =
      eq(argReduce(rows, axis, Reducer::Max, false), positions(call.g, rows.dim(axis), axis, rows.rank()));
  return reshape(cast(isFirst, x.dtype()), x.shape());
}

}  // namespace

OnnxOps normalizationOps() {
  return {
      {"BatchNormalization", 1, batchNorm, "Training outputs from opset 14."},
      {"GroupNormalization", 18, groupNorm},
      {"Hardmax", 1, hardmax},
      {"InstanceNormalization", 1, instanceNorm},
      {"LRN", 1, lrn},
      {"LayerNormalization", 1, layerNorm, "Also before opset 17, as ONNX Runtime's optimiser writes it."},
      {"LogSoftmax", 1, [](Call& call) { return softmax(call.input(0), softmaxAxes(call), true); }},
      {"LpNormalization", 1, lpNorm},
      {"MeanVarianceNormalization", 9, meanVarianceNorm},
      {"RMSNormalization", 23, rmsNorm},
      {"SimplifiedLayerNormalization", 1, rmsNorm, "ONNX Runtime's name for RMSNormalization."},
      {"Softmax", 1, [](Call& call) { return softmax(call.input(0), softmaxAxes(call)); }},
  };
}

}  // namespace kiln::frontend
