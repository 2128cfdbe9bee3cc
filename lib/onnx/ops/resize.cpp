// Resize, one axis at a time: each output position has a few source indices and a weight for each. Where the
// sizes are constants, those tables are computed here, in F64.
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

constexpr int64_t kMaxUnrolledTaps = 4;

struct Method {
  std::string mode, transform = "asymmetric", rounding = "floor";
  double cubicA = -0.75, extrapolation = 0;
  bool antialias = false, excludeOutside = false;

  bool crops() const { return transform == "tf_crop_and_resize"; }
};

// One axis. Its scale is `numerator / denominator`, kept apart so that ties come out exactly.
struct Stretch {
  int64_t axis;
  Expr size;
  Val numerator, denominator;
  Val roiStart, roiEnd;
};

class AxisResizer {
 public:
  AxisResizer(Call& call, const Method& method, const Stretch& stretch, Val x)
      : call_(call), g_(call.g), method_(method), stretch_(stretch), x_(x), extent_(x.dim(stretch.axis)) {
    const bool isFixed = extent_.isConst() && stretch.size.isConst() && call.known(stretch.numerator) &&
                         (!method.crops() || call.known(stretch.roiStart));
    real_ = isFixed || x.dtype() == DType::F64 ? DType::F64 : DType::F32;
  }

  Val resize() {
    const std::optional<int64_t> factor = wholeFactor();
    if (factor == 1 && method_.transform != "tf_half_pixel_for_nn") return x_;
    if (factor && repeats()) {
      Ints factors(x_.rank(), 1);
      factors[axis()] = *factor;
      return repeat(x_, factors);
    }
    g_.require(extent_ > 0 || eq(stretch_.size, 0), "cannot resize an empty axis");
    const Val source = sourcePositions();
    const Val result = method_.mode == "nearest" ? takeClamped(nearest(source)) : interpolate(source);
    if (!method_.crops()) return result;
    const Val outside = call_.folded((source < 0) | (source > real(extent_ - 1)));
    return select(alongAxis(outside, axis(), x_.rank()), method_.extrapolation, result);
  }

 private:
  int64_t axis() const { return stretch_.axis; }
  Val real(Expr size) const { return number(g_, size, real_); }
  Val scale() const { return cast(stretch_.numerator, real_) / cast(stretch_.denominator, real_); }
  Val unscaled(Val x) const {
    return x * cast(stretch_.denominator, real_) / cast(stretch_.numerator, real_);
  }

  std::optional<int64_t> wholeFactor() const {
    const std::optional<Expr> factor = exactDiv(stretch_.size, extent_);
    if (method_.crops() || !factor || !factor->isConst() || *factor == 0) return std::nullopt;
    const std::optional<Tensor> known = call_.known(scale());
    const bool isExact =
        known ? known->getDouble(0) == factor->value() : isInteger(stretch_.numerator.dtype());
    return isExact ? factor->asInt() : std::nullopt;
  }

  // Whether enlarging by a whole factor only repeats each element.
  bool repeats() const {
    if (method_.mode != "nearest") return false;
    if (method_.transform == "asymmetric")
      return method_.rounding == "floor" || method_.rounding == "by_direction";
    return method_.rounding.starts_with("round") && method_.transform != "align_corners" &&
           method_.transform != "tf_half_pixel_for_nn";
  }

  Val sourcePositions() const {
    const std::string& transform = method_.transform;
    const Val output = positions(g_, stretch_.size, 0, 1, real_);
    if (transform == "asymmetric") return unscaled(output);
    if (transform == "tf_half_pixel_for_nn") return unscaled(output + 0.5);
    const Val centered = unscaled(output + 0.5) - 0.5;
    if (transform == "half_pixel") return centered;
    const Val length = real(stretch_.size);
    if (transform == "pytorch_half_pixel") return select(length > 1, centered, 0);
    // It centres the part of the axis that is left when the length is rounded down.
    if (transform == "half_pixel_symmetric") return centered + (real(extent_) - unscaled(length)) * 0.5;
    const Val last = real(extent_ - 1);
    if (transform == "align_corners") return select(length > 1, output * last / (length - 1), 0);
    const Val start = cast(stretch_.roiStart, real_);
    const Val span = cast(stretch_.roiEnd, real_) - start;
    return select(length > 1, output * span * last / (length - 1), span * last * 0.5) + start * last;
  }

  Val nearest(Val source) const {
    // A scale such as 0.6 is not exact in F32. Rounding to F32 brings back the ties that it stands for.
    const Val position = cast(source, DType::F32);
    if (method_.rounding == "round_prefer_floor") return ceil(position - 0.5);
    if (method_.rounding == "round_prefer_ceil") return floor(position + 0.5);
    if (method_.rounding == "by_direction") return select(scale() < 1, ceil(position), floor(position));
    return method_.rounding == "floor" ? floor(position) : ceil(position);
  }

  Val takeClamped(Val position) const {
    return take(x_, call_.folded(clamp(cast(position, DType::I64), 0, number(g_, extent_ - 1))), axis());
  }

  Val interpolate(Val source) {
    const DType dtype = x_.dtype();
    x_ = isFloat(dtype) ? promoted(x_) : cast(x_, DType::F32);
    // Antialiasing widens the filter by the factor that the axis shrinks by.
    const Val narrowing = method_.antialias ? min(scale(), 1) : real(1);
    const bool isCubic = method_.mode == "cubic";
    const Expr radius = call_.countIn(cast(ceil((isCubic ? 2 : 1) / narrowing), DType::I64));
    const Val column = unsqueeze(source, 1);
    const Val taps = floor(column) + (positions(g_, 2 * radius, 0, 1, real_) - real(radius - 1));
    const Val distance = abs(taps - column) * narrowing;
    Val weights = isCubic ? cubicWeight(distance, method_.cubicA) : max(1 - distance, 0);
    if (method_.excludeOutside) weights = select((taps < 0) | (taps >= real(extent_)), 0, weights);
    if (method_.excludeOutside || method_.antialias) weights = weights / sum(weights, {1});
    const Val result = weightedSum(taps, call_.folded(cast(weights, x_.dtype())));
    return isFloat(dtype) ? cast(result, dtype) : saturated(round(result), dtype);
  }

  Val weightedSum(Val taps, Val weights) const {
    const Expr count = taps.dim(1);
    if (!count.isConst() || count.value() > kMaxUnrolledTaps) {
      const Val aligned = reshape(weights, joined(weights.shape(), Shape(x_.rank() - axis() - 1, 1)));
      return squeeze(sum(takeClamped(taps) * aligned, {axis() + 1}), {axis() + 1});
    }
    Val total;
    for (int64_t tap = 0; tap < count.value(); ++tap) {
      const Val term = takeClamped(pick(taps, 1, tap)) * alongAxis(pick(weights, 1, tap), axis(), x_.rank());
      total = total.defined() ? total + term : term;
    }
    return total;
  }

  Call& call_;
  GraphBuilder& g_;
  const Method& method_;
  const Stretch& stretch_;
  Val x_;
  Expr extent_;
  DType real_;
};

std::vector<Stretch> stretchesByScales(Call& call, Val x, const Ints& axes, Val scales) {
  scales = expectShape(scales, {std::ssize(axes)}, "the list of scales");
  std::vector<Stretch> stretches;
  for (const int64_t axis : axes) {
    const Val scale = cast(pick(scales, 0, std::ssize(stretches)), DType::F32);
    const std::optional<Tensor> known = call.known(scale);
    if (known && !(known->getDouble(0) > 0)) fail("a scale is {}, but must be positive", known->getDouble(0));
    const Val size = cast(floor(number(call.g, x.dim(axis), DType::F32) * scale), DType::I64);
    const bool keeps = known && known->getDouble(0) == 1;
    stretches.push_back({axis, keeps ? x.dim(axis) : call.countIn(size), scale, number(call.g, 1)});
  }
  return stretches;
}

std::vector<Stretch> stretchesBySizes(Call& call, Val x, const Ints& axes, Val given,
                                      const std::string& policy) {
  const Exprs sizes = call.countsIn(given);
  if (sizes.size() != axes.size()) fail("there are {} sizes for {} axes", sizes.size(), axes.size());
  std::vector<Stretch> stretches;
  Val common;
  for (size_t i = 0; i < axes.size(); ++i) {
    stretches.push_back({axes[i], sizes[i], number(call.g, sizes[i]), number(call.g, x.dim(axes[i]))});
    const Val scale = cast(stretches[i].numerator, DType::F32) / cast(stretches[i].denominator, DType::F32);
    common = i == 0 ? scale : policy == "not_larger" ? min(common, scale) : max(common, scale);
  }
  if (policy == "stretch") return stretches;
  for (Stretch& stretch : stretches) {
    const Val size = floor(cast(stretch.denominator, DType::F32) * common + 0.5);
    stretch = {stretch.axis, call.countIn(cast(size, DType::I64)), common, number(call.g, 1)};
  }
  return stretches;
}

Val resizeAxes(Call& call, const Method& method, Val x, const std::vector<Stretch>& stretches) {
  for (const Stretch& stretch : stretches) x = AxisResizer(call, method, stretch, x).resize();
  return x;
}

// Upsample, and Resize at opset 10.
Outputs upsample(Call& call) {
  const Val x = call.input(0);
  const Method method{.mode = call.choice("mode", {"nearest", "linear", "bilinear"}),
                      .rounding = "by_direction"};
  const auto scalesAttribute = [&] {
    const Reals values = call.opset < 7 ? Reals{1, 1, call.real("height_scale"), call.real("width_scale")}
                                        : call.reals("scales");
    return call.g.constant(Tensor::ofDoubles(DType::F32, {std::ssize(values)}, values));
  };
  const Val scales = call.opset < 9 ? scalesAttribute() : call.input(1);
  return resizeAxes(call, method, x, stretchesByScales(call, x, firstAxes(x.rank()), scales));
}

Method methodOf(Call& call) {
  return {call.choice("mode", {"nearest", "linear", "cubic"}),
          call.choice("coordinate_transformation_mode",
                      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                       "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
          call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
          call.real("cubic_coeff_a", -0.75),
          call.real("extrapolation_value", 0),
          call.flag("antialias"),
          call.flag("exclude_outside")};
}

Outputs resize(Call& call) {
  if (call.opset < 11) return upsample(call);
  const Val x = call.input(0);
  const Method method = methodOf(call);
  const Ints axes = normalizedAxes(call.ints("axes", firstAxes(x.rank())), x.rank());
  const std::string policy =
      call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  const auto isGiven = [&](int index) { return call.has(index) && call.input(index)->type.size() != 0; };
  if (isGiven(2) == isGiven(3)) fail("exactly one of scales and sizes must be given");
  std::vector<Stretch> stretches = isGiven(2) ? stretchesByScales(call, x, axes, call.input(2))
                                              : stretchesBySizes(call, x, axes, call.input(3), policy);
  const auto count = std::ssize(axes);
  const bool hasRoi = isGiven(1) && method.crops();
  for (int64_t i = 0; i < count; ++i) {
    const Val roi = hasRoi ? expectShape(call.input(1), {2 * count}, "the roi") : Val();
    stretches[i].roiStart = hasRoi ? pick(roi, 0, i) : number(call.g, 0);
    stretches[i].roiEnd = hasRoi ? pick(roi, 0, i + count) : number(call.g, 1);
  }
  return resizeAxes(call, method, x, stretches);
}

}  // namespace

Val cubicWeight(Val distance, double a) {
  const Val near = ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  const Val far = (((distance - 5) * distance + 8) * distance - 4) * a;
  return select(distance <= 1, near, select(distance < 2, far, 0));
}

OnnxOps resizeOps() {
  return {
      {"Resize", 10, resize},
      {"Upsample", 1, upsample},
  };
}

}  // namespace kiln::frontend
