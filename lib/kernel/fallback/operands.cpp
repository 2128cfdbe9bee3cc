// What a fallback reads its weights from. A copy of them would add up to half to a module, so where
// Winograd's are stored in full precision, it gets the recipe to transform them back.
#include <algorithm>
#include <cmath>

#include "lib/graph/ops.h"
#include "lib/graph/real_taps.h"
#include "lib/graph/winograd_tiling.h"
#include "lib/kernel/fallback.h"

namespace kiln {
namespace {

using namespace ops;

// [outputs, channels, filter...] to [taps, channels, outputs]
Val byTap(Val weight) {
  const Expr taps = product({weight.shape().begin() + 2, weight.shape().end()});
  return transpose(reshape(weight, {weight.dim(0), weight.dim(1), taps}), {2, 1, 0});
}

struct Term {
  int64_t point = 0, ownTap = 0;
  double factor = 1;
};

// For each tap of the filter, in row-major order.
std::vector<std::vector<Term>> termsOf(const WinogradTiling& tiling) {
  std::vector<std::vector<Term>> taps = {{Term{}}};
  for (const WinogradAxis& axis : tiling.axes) {
    const Matrix inverse =
        axis.isTransformed() ? axis.matrices(DType::F32).weightInverse() : Matrix(axis.filter, {1.0});
    std::vector<std::vector<Term>> finer;
    for (const std::vector<Term>& outer : taps) {
      for (int64_t tap = 0; tap < axis.filter; ++tap) {
        std::vector<Term>& terms = finer.emplace_back();
        for (const Term& term : outer) {
          for (int64_t point = 0; point < axis.points(); ++point) {
            if (inverse[tap][point] == 0) continue;
            terms.push_back({term.point * axis.points() + point,
                             term.ownTap * axis.taps() + tap % axis.taps(),
                             term.factor * inverse[tap][point]});
          }
        }
      }
    }
    taps = std::move(finer);
  }
  return taps;
}

Values recipeFor(GraphBuilder& g, const Node& transform) {
  const int64_t channels = transform.inputs[0]->shape()[1].value();
  Ints firsts = {0}, places;
  std::vector<double> factors;
  for (const std::vector<Term>& terms : termsOf(WinogradTiling::ofWeightTransform(transform))) {
    for (const Term& term : terms) {
      places.insert(places.end(), {term.point, term.ownTap * channels});
      factors.push_back(term.factor);
    }
    firsts.push_back(std::ssize(factors));
  }
  return {g.constant(Tensor::ofInts(DType::I32, {std::ssize(firsts)}, firsts)).value(),
          g.constant(Tensor::ofInts(DType::I32, {std::ssize(factors), 2}, places)).value(),
          g.constant(Tensor::ofDoubles(DType::F32, {std::ssize(factors)}, factors)).value()};
}

// Whether halves hold the weights of each output and of each input channel about as well as a 16-bit schedule
// does. A channel's small weights may meet huge data.
bool fitsInHalves(const Tensor& weight) {
  constexpr double kLeastLargest = 0x1p-10, kLargestHalf = 65504;
  const int64_t outputs = weight.shape()[0], channels = weight.shape()[1];
  const int64_t taps = weight.size() / outputs / channels;
  std::vector<double> largest(outputs + channels);
  for (int64_t i = 0; i < weight.size(); ++i) {
    for (const int64_t line : {i / taps / channels, outputs + i / taps % channels})
      largest[line] = std::max(largest[line], std::abs(weight.getDouble(i)));
  }
  return std::ranges::all_of(
      largest, [](double each) { return each == 0 || (each >= kLeastLargest && each <= kLargestHalf); });
}

}  // namespace

Values fallbackOperands(GraphBuilder& g, const Node& original, const Node& product, Value* allClear) {
  if (product.is("sparse_product")) return {allClear};
  const std::optional<Tensor> realTaps = realTapsOf(original);
  const Val mask = realTaps ? byTap(g.constant(*realTaps)) : g.scalar(DType::Bool, 1);
  const Value* prepared = product.inputs[1];
  Val weight = g.wrap(original.inputs[1]);
  const Node* transform = prepared->producedBy("winograd_weight_transform");
  if (transform != nullptr && transform->inputs[0] == weight.value() && weight->constant() != nullptr &&
      prepared->dtype() == DType::F32)
    return joined<Value*>({allClear, mask.value()}, recipeFor(g, *transform));

  const bool isRounded = weight.dtype() == DType::F32 && bytesOf(prepared->dtype()) == 2;
  if (isRounded && weight->constant() != nullptr && fitsInHalves(*weight->constant()))
    weight = cast(weight, DType::F16);
  return {allClear, mask.value(), byTap(weight).value()};
}

}  // namespace kiln
