#include "passes/graph/windows/scan_grid.h"

#include "lib/graph/ops.h"
#include "passes/graph/windows/window_rules.h"

namespace kiln {
namespace {

using namespace ops;

constexpr std::array<const char*, kScanAxes> kAxisNames = {"depth", "height", "width"};

Val reduceAll(Val x, Reducer reducer) { return reshape(reduce(x, firstAxes(x.rank()), reducer), {}); }

Expr readFlag(Val flag, std::string name) { return readDim(flag, std::move(name), {0, 1}, 0) > 0; }

/// The largest magnitude in each line along `axis`. Taking magnitudes first would store them all.
Val magnitudesAlong(Val scan, int64_t axis) {
  return max(reduce(scan, {axis}, Reducer::Max), -reduce(scan, {axis}, Reducer::Min));
}

/// Narrows the axis to the slices that are not all zero. If all are, it stays whole.
void crop(ScanAxis& axis, int64_t number, Val magnitudes) {
  Ints others = firstAxes(magnitudes.rank());
  std::erase(others, 1 + number);
  const Val isUsed = cast(reshape(reduce(magnitudes, others, Reducer::Max), {axis.extent}) > 0, DType::I32);
  const Val start = argReduce(isUsed, 0, Reducer::Max, false),
            last = argReduce(isUsed, 0, Reducer::Max, true);
  const std::string name = kAxisNames[number];
  axis.cropStart = readDim(start, "first_" + name, {0, kLongestVolumeAxis}, 0);
  axis.cropped =
      readDim(last + 1 - start, "cropped_" + name, {1, kLongestVolumeAxis}, typicalValue(axis.extent));
}

/// Bool [3]: the axis of the largest spacing, unless two share it. The spacing that is asked first is `from`.
Val thickAxes(Val from, Val to, const Resampling& resampling) {
  using enum Resampling::ThickSlices;
  if (resampling.thickSlices == Never) return broadcast(from.builder().scalar(DType::Bool, 0), from.shape());
  const double ratio = resampling.thickSlices == Always ? 0 : resampling.ratio;
  const auto isUneven = [&](Val spacing) {
    return reduceAll(spacing, Reducer::Max) / reduceAll(spacing, Reducer::Min) > ratio;
  };
  const Val spacing = select(isUneven(from), from, to);
  const Val isLargest = eq(spacing, reduceAll(spacing, Reducer::Max));
  return isLargest & isUneven(spacing) & eq(reduceAll(cast(isLargest, DType::I32), Reducer::Sum), 1);
}

}  // namespace

ScanGrid measureScan(Val scan, Val spacing, const std::vector<double>& target, const ScanOptions& options) {
  GraphBuilder& g = scan.builder();
  g.require(readFlag(reduceAll((spacing > 0) & (spacing < INFINITY), Reducer::Min), "has_spacing"),
            "each of the scan's three spacings must be a finite number above zero");
  const Val ofRows = magnitudesAlong(scan, 3);
  g.require(readFlag(reduceAll(ofRows, Reducer::Max) < INFINITY, "is_finite"),
            "the scan holds a NaN or an infinity; replace those with the background's value");

  const Val given = g.constant(Tensor::ofDoubles(DType::F64, {kScanAxes}, target));
  const Val wanted = select(given > 0, given, spacing);
  const Val toNetwork = thickAxes(spacing, wanted, options.toNetwork);
  const Val toScan = thickAxes(wanted, spacing, options.toScan);

  ScanGrid grid;
  for (int64_t i = 0; i < kScanAxes; ++i) {
    const std::string name = kAxisNames[i];
    const auto own = [&](Val x) { return sliceAxis(x, 0, i, 1); };
    ScanAxis& axis = grid[i];
    axis = {.extent = scan.dim(1 + i), .cropStart = 0, .cropped = scan.dim(1 + i)};
    if (options.crop) crop(axis, i, i < 2 ? ofRows : magnitudesAlong(scan, 2));
    axis.resampled = axis.cropped;
    if (target[i] > 0) {
      const Val size = max(round(own(spacing) / target[i] * cast(g.dim(axis.cropped), DType::F64)), 1);
      g.require(readFlag(size <= kLongestVolumeAxis, "fits_" + name),
                "the resampled scan would be too large; its spacing must be in the network's unit");
      axis.resampled = readDim(size, "resampled_" + name, {1, kLongestVolumeAxis}, typicalValue(axis.extent));
    }
    axis.isThickToNetwork = readFlag(own(toNetwork), "thick_in_" + name);
    axis.isThickToScan = readFlag(own(toScan), "thick_out_" + name);
  }
  return grid;
}

}  // namespace kiln
