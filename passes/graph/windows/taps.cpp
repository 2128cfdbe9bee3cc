#include "passes/graph/windows/taps.h"

#include <array>
#include <cmath>
#include <numbers>

#include "lib/graph/grid_ops.h"
#include "lib/graph/ops.h"

namespace kiln {
namespace {

using namespace ops;

// An interpolating spline is a B-spline over coefficients that a recursive filter finds. That filter's
// response at a distance of k is sqrt(3) * kPole^k, which falls below f32's precision within kSplineReach. So
// the filter and the spline together are one finite filter, and no line has to be walked in order.
constexpr double kPole = std::numbers::sqrt3 - 2;
constexpr int64_t kSplineReach = 11;

/// [2 + 2 * kSplineReach, results], for results that lie `t` past a source.
Val splineWeights(Val t) {
  const Val u = 1 - t;
  const std::array basis = {u * u * u / 6, (t * t * (3 * t - 6) + 4) / 6, (u * u * (3 * u - 6) + 4) / 6,
                            t * t * t / 6};
  Val weights;
  for (int64_t knot = -1; knot <= 2; ++knot) {
    std::vector<double> response;
    for (int64_t tap = -kSplineReach; tap <= kSplineReach + 1; ++tap)
      response.push_back(std::numbers::sqrt3 * std::pow(kPole, std::abs(tap - knot)));
    const Val column =
        t.builder().constant(Tensor::ofDoubles(DType::F32, {std::ssize(response), 1}, response));
    weights = weights.defined() ? weights + column * basis[knot + 1] : column * basis[knot + 1];
  }
  return weights;
}

}  // namespace

Taps::Taps(GraphBuilder& g, Expr from, Expr to, Expr isThick, const Resampling& resampling)
    : from_(from), to_(to) {
  const Expr takesNearest = resampling.order == 0 || isThick || eq(from, to);
  reach_ = resampling.order == 3 ? abbreviated(select(takesNearest, 0, kSplineReach)) : 0;
  const Expr count = 2 + 2 * reach_;

  // The position plus one, in whole numbers over `scale`.
  const Val result = g.iota({1, to}, 1), scale = g.dim(2 * to);
  const Val position = (2 * result + 1) * g.dim(from) + g.dim(to);
  const Val before = position / scale - 1;
  const Val past = cast(position % scale, DType::F32) / cast(scale, DType::F32);

  const auto real = [&](Val x) { return cast(x, resampling.positionType); };
  const Val nearestIsAfter = real(g.dim(from)) / real(g.dim(to)) * (real(result) + 0.5) >= real(before + 1);
  const Val tap = g.iota({count, 1}, 0);
  const Val nearest = cast(eq(tap, cast(nearestIsAfter, DType::I64)), DType::F32);
  const Val smooth = resampling.order == 3 ? sliceAxis(splineWeights(past), 0, 0, count)
                                           : select(eq(tap, 0), 1 - past, past);

  first = reshape(cast(before - g.dim(reach_), DType::I32), {to});
  weights = select(eq(g.dim(select(takesNearest, 1, 0)), 1), nearest, smooth);
}

Expr Taps::sourceOf(Expr result, Expr tap) const {
  const Expr before = ((2 * result + 1) * from_ - to_) / (2 * to_);
  return abbreviated(clamp(before - reach_ + tap, 0, from_ - 1));
}

// The last tap is before `end` where the position is before end - 1 - reach.
Expr Taps::countWithin(Expr end) const {
  const Expr count = ceilDiv((2 * (end - reach_) - 1) * to_ - from_, 2 * from_);
  return abbreviated(select(end < from_, clamp(count, 0, to_), to_));
}

Val Taps::apply(Val x, int64_t axis, Expr offset, Expr begin, Expr count,
                const std::function<Val(Val)>& inScope) const {
  const Val inX = sliceAxis(inScope(first), 0, begin, count) - cast(x.builder().dim(offset), DType::I32);
  return resample(x, axis, inX, cast(sliceAxis(inScope(weights), 1, begin, count), x.dtype()));
}

}  // namespace kiln
