#include "passes/graph/windows/sinks.h"

#include <algorithm>

#include "lib/graph/grid_ops.h"
#include "lib/graph/ops.h"
#include "passes/graph/windows/taps.h"

namespace kiln {
namespace {

using namespace ops;

DType labelType(int64_t largest) {
  return largest <= UINT8_MAX ? DType::U8 : largest <= UINT16_MAX ? DType::U16 : DType::U32;
}

/// A step of a weighted mean, however small the weights are; or a choice between classes that are equally
/// likely. Neither needs the network to be exact.
Val continuous(Val x) {
  x->producer->marks.isContinuous = true;
  return x;
}

class MeanScores : public ScoreSink {
 public:
  Val emptyOutput(GraphBuilder& g, const TensorType& scores) const override {
    return zeros(g, "logits", scores.dtype, scores.shape);
  }

  Val write(Trip&, Val output, const FinishedScores& scores) const override {
    const auto finished = [&](Val slab) { return scores.between(slab, scores.begin, scores.end); };
    const Val mean = continuous(finished(scores.sums) / finished(scores.weights));
    return overlay(output, cast(mean, output.dtype()), joined({scores.sample, 0}, scores.begin));
  }
};

class LargestClasses : public ScoreSink {
 public:
  // Dividing by the weights would not change which class is largest.
  bool needsWeights() const override { return false; }

  Val emptyOutput(GraphBuilder& g, const TensorType& scores) const override {
    return zeros(g, "labels", labelType(scores.shape[1].value() - 1),
                 joined({scores.shape[0]}, spatialOf(scores.shape)));
  }

  Val write(Trip&, Val output, const FinishedScores& scores) const override {
    // Of the whole slab, which unlike a box of it lies in one piece.
    const Val all = copy(cast(argReduce(scores.sums, 1, Reducer::Max, false), output.dtype()));
    const Val labels = scores.between(all, scores.begin, scores.end);
    return overlay(output, reshape(labels, joined({1}, spatialOf(labels.shape()))),
                   joined({scores.sample}, scores.begin));
  }
};

/// Resamples the scores to the scan's grid one slice at a time, and keeps only that slice's labels.
class ScanLabels : public ScoreSink {
 public:
  ScanLabels(GraphBuilder& g, const ScanGrid& grid, const ScanOptions& options)
      : grid_(grid), regions_(options.regions) {
    for (const ScanAxis& axis : grid)
      taps_.emplace_back(g, axis.resampled, axis.cropped, axis.isThickToScan, options.toScan);
  }

  // A voxel may lie between the last slice of one row and the first of the next.
  int64_t lookBack() const override { return 1; }

  Val emptyOutput(GraphBuilder& g, const TensorType& scores) const override {
    const int64_t largest = regions_.empty() ? scores.shape[1].value() - 1 : std::ranges::max(regions_);
    return zeros(g, "labels", labelType(largest), {grid_[0].extent, grid_[1].extent, grid_[2].extent});
  }

  Val write(Trip& row, Val output, const FinishedScores& scores) const override {
    Exprs begin, count;  // The box of the cropped scan that these scores settle.
    for (size_t axis = 0; axis < taps_.size(); ++axis) {
      begin.push_back(taps_[axis].countWithin(scores.begin[axis]));
      count.push_back(abbreviated(max(taps_[axis].countWithin(scores.end[axis]) - begin[axis], 0)));
    }
    Exprs from;
    for (const Expr position : scores.begin) from.push_back(abbreviated(max(position - lookBack(), 0)));

    return Trip::repeat(row.g, "slice", count[0], {output}, [&](Trip& slice) {
      const Expr depth = abbreviated(begin[0] + slice.number);
      const auto outer = [&](Val x) { return slice(row(x)); };
      // The part of the mean that comes from one of the two slices around `depth`.
      const auto share = [&](int64_t tap) {
        const Expr source = taps_[0].sourceOf(depth, tap);
        const auto plane = [&](Val slab) {
          return scores.between(slice(slab), withDim(from, 0, source), withDim(scores.end, 0, source + 1));
        };
        const Val weight =
            cast(reshape(box(outer(taps_[0].weights), {tap, depth}, {1, 1}), {}), scores.sums.dtype());
        return plane(scores.sums) * continuous(weight / plane(scores.weights));
      };
      Val means = share(0) + share(1);
      // The width first, while there are fewer rows: only its taps are gathered one by one.
      for (const int axis : {2, 1})
        means = taps_[axis].apply(means, kLeadingAxes + axis, from[axis], begin[axis], count[axis], outer);
      const Val labels = reshape(labelsOf(means, output.dtype()), {1, count[1], count[2]});
      return Vals{overlay(
          slice.carried[0], labels,
          {grid_[0].cropStart + depth, grid_[1].cropStart + begin[1], grid_[2].cropStart + begin[2]})};
    })[0];
  }

 private:
  Val labelsOf(Val scores, DType dtype) const {
    if (regions_.empty()) return copy(cast(argReduce(scores, 1, Reducer::Max, false), dtype));
    GraphBuilder& g = scores.builder();
    Val labels = g.scalar(dtype, 0);
    for (int64_t region = 0; region < std::ssize(regions_); ++region) {
      const Val isInside = continuous(sliceAxis(scores, 1, region, 1) > 0);
      labels = select(isInside, static_cast<double>(regions_[region]), labels);
    }
    return labels;
  }

  const ScanGrid grid_;
  const Ints regions_;
  std::vector<Taps> taps_;
};

}  // namespace

std::unique_ptr<ScoreSink> meanScores() { return std::make_unique<MeanScores>(); }

std::unique_ptr<ScoreSink> largestClasses() { return std::make_unique<LargestClasses>(); }

std::unique_ptr<ScoreSink> scanLabels(GraphBuilder& g, const ScanGrid& grid, const ScanOptions& options) {
  return std::make_unique<ScanLabels>(g, grid, options);
}

}  // namespace kiln
