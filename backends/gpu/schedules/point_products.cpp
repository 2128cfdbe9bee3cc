#include "backends/gpu/schedules/point_products.h"

#include <utility>

#include "backends/gpu/schedules/fragments.h"

namespace kiln::gpu {
namespace {

constexpr int kLanes = 4;

using Sums = std::vector<std::vector<Register>>;

Sums declareSums(LoopBuilder& code, const PointShape& shape) {
  Sums sums(shape.points);
  for (std::vector<Register>& point : sums) {
    while (std::ssize(point) * kLanes * kWarpSize < PointShape::kRows * shape.columns)
      point.push_back(code.declare("sum", constant(DType::F32, 0), kLanes));
  }
  return sums;
}

/// A thread has four columns of every `down_`-th row, so the taps mostly need the same rows of it.
class FmaProducts : public PointProducts {
 public:
  FmaProducts(LoopBuilder& code, Expr thread, const PointShape& shape, Operands operands)
      : code_(code),
        shape_(shape),
        operands_(std::move(operands)),
        down_(kWarpSize * kLanes / shape.columns),
        row_(thread % kWarpSize / (shape.columns / kLanes)),
        columns_(thread % (shape.columns / kLanes) * kLanes + laneIndex(kLanes)),
        sums_(declareSums(code, shape)) {}

  // A point's weights for the next k are loaded while the other points are multiplied.
  void addStep(Expr step) override {
    const auto weightsOf = [&](int64_t point, Expr k) {
      Exprs weights;
      for (int64_t tap = 0; tap < shape_.taps; ++tap) {
        const Access from = operands_.weight(step, point, tap, k, columns_);
        weights.push_back(code_.load(from.buffer, from.offset + laneIndex(kLanes), from.mask));
      }
      return weights;
    };
    std::vector<std::vector<Register>> weights(shape_.points);
    for (int64_t point = 0; point < shape_.points; ++point) {
      for (const Expr weight : weightsOf(point, 0)) weights[point].push_back(code_.declare("weight", weight));
    }
    code_.loop("k", PointShape::kDepth, [&](Expr k) {
      for (int64_t point = 0; point < shape_.points; ++point) {
        multiply(step, point, k, weights[point]);
        const Exprs next = weightsOf(point, min(k + 1, PointShape::kDepth - 1));
        for (int64_t tap = 0; tap < shape_.taps; ++tap) code_.assign(weights[point][tap], next[tap]);
      }
    });
  }

  void forEachSum(int64_t firstRow, int64_t count, const Visit& visit) const override {
    for (int64_t point = 0; point < shape_.points; ++point) {
      for (int64_t row = firstRow; row < firstRow + count; row += down_)
        visit(point, row + row_, columns_, code_.read(sums_[point][row / down_]));
    }
  }

 private:
  void multiply(Expr step, int64_t point, Expr k, const std::vector<Register>& weights) {
    for (int64_t row = 0; row < shape_.stagedRows(); ++row) {
      Expr input;
      for (int64_t tap = 0; tap < shape_.taps; ++tap) {
        const int64_t output = row - tap * shape_.rowsPerTap;
        if (output < 0 || output >= PointShape::kRows || output % down_ != 0) continue;
        if (!input.defined()) input = operands_.input(step, point, row + row_, k);
        const Register sum = sums_[point][output / down_];
        code_.assign(sum, fma(input, code_.read(weights[tap]), code_.read(sum)));
      }
    }
  }

  LoopBuilder& code_;
  PointShape shape_;
  Operands operands_;
  int64_t down_;
  Expr row_, columns_;
  Sums sums_;
};

/// The weights are the left operand, so that a tap moves whole fragments of eight tiles. The order of k and
/// of the columns is free, and is chosen so that a thread's share of each lies side by side in memory.
class TensorCoreProducts : public PointProducts {
 public:
  TensorCoreProducts(LoopBuilder& code, Expr thread, const PointShape& shape, Operands operands)
      : code_(code),
        shape_(shape),
        operands_(std::move(operands)),
        thread_(thread),
        lane_(thread),
        lefts_(static_cast<int>(shape.columns / kFragmentRows)),
        columns_(lane_.line * 2 * lefts_ + laneIndex(2 * lefts_)),
        staged_(code.allocate("weights", DType::F32, Scope::Shared, shape.stagedWeights())),
        sums_(declareSums(code, shape)) {
    for (int64_t point = 0; point < shape.points; ++point) fetch(0, 0, point);
  }

  // A thread reads only the weights that it has copied, and starts the next tap's into their place.
  void addStep(Expr step) override {
    const auto addTap = [&](Expr tap) {
      for (int64_t point = 0; point < shape_.points; ++point) {
        awaitCopies(code_, shape_.points - 1);
        const Exprs weights = {code_.load(staged_, cellOf(point, 0)), code_.load(staged_, cellOf(point, 1))};
        const Expr isLast = eq(tap, shape_.taps - 1);
        fetch(select(isLast, step + 1, step), select(isLast, 0, tap + 1), point);
        // The last warp may have fewer points. Even where it has not, the branch keeps ptxas from starting on
        // the next point, for which there are no registers.
        const Expr warp = readThread(code_, (shape_.warps + 1) * kWarpSize) / kWarpSize;
        code_.when(warp * shape_.points + point < shape_.allPoints,
                   [&] { multiply(step, point, tap, weights); });
      }
    };
    code_.loop("tap", shape_.taps, [&](Expr tap) { withoutHoisting(code_, thread_, [&] { addTap(tap); }); });
    code_.when(eq(step, shape_.steps - 1), [&] { awaitCopies(code_, 0); });
  }

  void forEachSum(int64_t firstRow, int64_t count, const Visit& visit) const override {
    for (int64_t point = 0; point < shape_.points; ++point) {
      for (int64_t row = firstRow; row < firstRow + count; row += kFragmentColumns) {
        for (const int odd : {0, 1}) {
          Exprs values;
          for (int n = 0; n < 2 * lefts_; ++n)
            values.push_back(extract(code_.read(sumOf(point, n / 2, row)), n % 2 * 2 + odd));
          visit(point, row + 2 * lane_.place + odd, columns_, pack(values));
        }
      }
    }
  }

 private:
  Register sumOf(int64_t point, int left, int64_t row) const {
    return sums_[point][row / kFragmentColumns * lefts_ + left];
  }

  Expr cellOf(int64_t point, int k) const {
    return ((point * 2 + k) * shape_.warps * kWarpSize + thread_) * columns_->lanes +
           laneIndex(columns_->lanes);
  }

  void fetch(Expr step, Expr tap, int64_t point) {
    for (const int k : {0, 1})
      copyAsync(code_, LoopBuilder::access(staged_, cellOf(point, k)),
                operands_.weight(step, point, tap, 2 * lane_.place + k, columns_));
    commitCopies(code_);
  }

  void multiply(Expr step, int64_t point, Expr tap, const Exprs& weights) {
    Exprs left(lefts_);
    for (int i = 0; i < lefts_; ++i) {
      Exprs words;
      for (int n = 0; n < kLanes; ++n) words.push_back(extract(weights[n / 2], 2 * i + n % 2));
      left[i] = pack(words);
    }
    std::vector<SplitFragment> splitLeft;
    for (int i = 0; shape_.arithmetic.isSplit() && i < lefts_; ++i)
      splitLeft.emplace_back(code_, shape_.arithmetic, left[i]);
    for (int64_t row = 0; row < PointShape::kRows; row += kFragmentColumns) {
      const Expr right =
          operands_.input(step, point, row + tap * shape_.rowsPerTap + lane_.line, lane_.columns());
      if (shape_.arithmetic.isSplit()) {
        const SplitFragment splitRight(code_, shape_.arithmetic, right);
        for (int i = 0; i < lefts_; ++i)
          multiplySplit(code_, {splitLeft[i]}, {splitRight}, sumOf(point, i, row));
      } else {
        for (int i = 0; i < lefts_; ++i)
          multiplyFragments(code_, shape_.arithmetic, bitcast(DType::U32, left[i]),
                            bitcast(DType::U32, right), sumOf(point, i, row));
      }
    }
  }

  LoopBuilder& code_;
  PointShape shape_;
  Operands operands_;
  Expr thread_;
  FragmentLane lane_;
  int lefts_;
  Expr columns_;
  Buffer staged_;
  Sums sums_;
};

}  // namespace

BlockWork PointShape::work() const {
  const auto count = [&](int64_t each) { return static_cast<double>(points * each); };
  const double weightBytes = count(taps * kDepth * columns * int64_t{sizeof(float)});
  const double products = count(taps * kDepth * columns * kRows);
  if (!arithmetic.usesTensorCores()) {
    const double fmas = products / kWarpSize, loads = count(kDepth * (taps + stagedRows() * columns / 128));
    return {
        .instructions = fmas + loads, .fmas = fmas, .sharedBytes = 128 * loads, .cacheBytes = weightBytes};
  }
  const double inputBytes = count(taps * kRows * kDepth * int64_t{sizeof(float)});
  BlockWork work{.instructions = count(taps * 12),
                 .matrixProducts = products / (kFragmentRows * kFragmentColumns * kDepth),
                 .sharedBytes = weightBytes + inputBytes,
                 .cacheBytes = weightBytes};
  if (arithmetic.isSplit()) {
    // A split takes three instructions for each word, and each fragment of sums four additions.
    work.instructions += 3 * (weightBytes + inputBytes) / 128 + 4 * work.matrixProducts;
    work.matrixProducts *= 3;
  }
  work.instructions += work.matrixProducts;
  return work;
}

std::unique_ptr<PointProducts> PointProducts::make(LoopBuilder& code, Expr thread, const PointShape& shape,
                                                   Operands operands) {
  if (shape.arithmetic.usesTensorCores())
    return std::make_unique<TensorCoreProducts>(code, thread, shape, std::move(operands));
  return std::make_unique<FmaProducts>(code, thread, shape, std::move(operands));
}

}  // namespace kiln::gpu
