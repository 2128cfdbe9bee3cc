// Random ops. A module keeps no state, so each element is a hash of its position and of a key. The key comes
// from the node's seed and the run's, if there are any, and is otherwise drawn each time that the node runs.
#include <bit>
#include <numbers>

#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

// A node with no seed takes one from its name, so that two such nodes differ.
uint32_t seedFromName(const Call& call) {
  uint32_t hash = 0;
  for (const char c : call.g.origins[0]) hash = hash * 16777619 + static_cast<unsigned char>(c);
  return hash;
}

uint32_t seedOf(Call& call) {
  return call.has("seed") ? std::bit_cast<uint32_t>(static_cast<float>(call.real("seed")))
                          : seedFromName(call);
}

// MurmurHash3's finaliser.
Val mixed(Val x) {
  x = (x ^ binary(Op::Shr, x, 16)) * 0x85ebca6b;
  x = (x ^ binary(Op::Shr, x, 13)) * 0xc2b2ae35;
  return x ^ binary(Op::Shr, x, 16);
}

Val highWord(Val x) { return cast(binary(Op::Shr, x, 32), DType::U32); }

/// Two U32 scalars.
struct Key {
  Val first, second;
};

Key keyOf(Call& call, uint32_t seed) {
  Region& region = call.scope.region();
  const ImportState& state = call.scope.state();
  const Val given = region.bring(state.seed);
  if (!given.defined() && !call.has("seed") && !state.repeatsDraws) {
    const Val drawn = draw(call.g);
    const Val first = mixed(cast(drawn, DType::U32));
    return {first, mixed(highWord(drawn) ^ first)};
  }
  // Zero hashes to zero, so a run's seed of 0 is as good as none.
  Val run = given.defined() ? mixed(cast(given, DType::U32) ^ mixed(highWord(given)))
                            : call.g.scalar(DType::U32, 0);
  for (const Expr step : region.loopSteps) run = mixed(run + number(call.g, step, DType::U32));
  const Val key = mixed((call.g.scalar(DType::U32, seed) + 0x9e3779b9) ^ run);
  return {key, key};
}

// F32 numbers strictly between 0 and 1. Each `stream` is independent of the others.
Val uniform(Call& call, const Shape& shape, uint32_t seed, int stream = 0) {
  const Val position = reshape(positions(call.g, product(shape)), shape) * 2 + stream;
  const Key key = keyOf(call, seed);
  const Val bits = mixed(mixed(cast(position, DType::U32) ^ key.first) + key.second + highWord(position));
  return (cast(binary(Op::Shr, bits, 9), DType::F32) + 0.5) * 0x1p-23;
}

Val uniformValues(Call& call, const Shape& shape) {
  const double low = call.real("low", 0);
  return uniform(call, shape, seedOf(call)) * (call.real("high", 1) - low) + low;
}

// By Box and Muller's transform.
Val normalValues(Call& call, const Shape& shape) {
  const Val radius = sqrt(log(uniform(call, shape, seedOf(call))) * -2);
  const Val angle = uniform(call, shape, seedOf(call), 1) * (2 * std::numbers::pi);
  return radius * cos(angle) * call.real("scale", 1) + call.real("mean", 0);
}

using Distribution = Val (*)(Call&, const Shape&);

std::function<Outputs(Call&)> ofShape(Distribution distribution) {
  return [=](Call& call) {
    const Shape shape = toShape(call.intsFrom("shape", call.ints("shape").size(), 0));
    return cast(distribution(call, shape), call.dtype("dtype", DType::F32));
  };
}

std::function<Outputs(Call&)> likeInput(Distribution distribution) {
  return [=](Call& call) {
    return cast(distribution(call, call.input(0).shape()), call.dtype("dtype", call.input(0).dtype()));
  };
}

Val bernoulliValues(Call& call, const Shape& shape) {
  return uniform(call, shape, seedOf(call)) < cast(call.input(0), DType::F32);
}

// The class whose log-probability is largest after adding Gumbel noise.
Outputs multinomial(Call& call) {
  const Val logits = cast(call.input(0, 2), DType::F32);
  const Val noise =
      uniform(call, {logits.dim(0), call.positive("sample_size", 1), logits.dim(1)}, seedOf(call));
  const Val classes = argReduce(unsqueeze(logits, 1) - log(-log(noise)), 2, Reducer::Max, false);
  return cast(squeeze(classes, {2}), call.dtype("dtype", DType::I32));
}

Outputs dropout(Call& call) {
  const Val x = call.input(0);
  const auto seed = static_cast<uint32_t>(call.integer("seed", seedFromName(call)));
  const Val ratio =
      call.has(1) ? cast(call.scalar(1), DType::F32) : call.g.scalar(DType::F32, call.real("ratio", 0.5));
  if (call.opset < 7) call.ignore("is_test");
  const std::optional<Tensor> training = call.has(2) ? call.known(call.scalar(2)) : Tensor(DType::Bool, {});
  if (training && training->getInt(0) == 0)
    return Vals{x, filled(call.g, call.opset < 10 ? x.dtype() : DType::Bool, x.shape(), 1)};
  const Val dropped = select(call.scalar(2), ratio, 0);
  const Val kept = uniform(call, x.shape(), seed) >= dropped;
  const Val factor = cast(1 / (1 - dropped), computeType(x.dtype()));
  return Vals{cast(select(kept, promoted(x) * factor, 0), x.dtype()), kept};
}

constexpr std::string_view kDraws =
    "Draws afresh in each run, unless it has a `seed` or `--seed-input` adds one.";

}  // namespace

OnnxOps randomOps() {
  return {
      {"Bernoulli", 15, likeInput(bernoulliValues), kDraws},
      {"Dropout", 1, dropout, "The identity unless `training_mode` is true; then it draws as the others do."},
      {"Multinomial", 7, multinomial, kDraws},
      {"RandomNormal", 1, ofShape(normalValues), kDraws},
      {"RandomNormalLike", 1, likeInput(normalValues), kDraws},
      {"RandomUniform", 1, ofShape(uniformValues), kDraws},
      {"RandomUniformLike", 1, likeInput(uniformValues), kDraws},
  };
}

}  // namespace kiln::frontend
