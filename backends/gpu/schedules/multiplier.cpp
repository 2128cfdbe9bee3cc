#include "backends/gpu/schedules/multiplier.h"

#include <utility>

#include "backends/gpu/schedules/fragments.h"

namespace kiln::gpu {
namespace {

constexpr int kLanes = 4;

/// Registers of four lanes, by row and column.
std::vector<std::vector<Register>> declareSums(LoopBuilder& code, DType dtype, int64_t rows,
                                               int64_t columns) {
  std::vector<std::vector<Register>> sums(rows);
  for (std::vector<Register>& row : sums) {
    for (int64_t j = 0; j < columns; ++j) row.push_back(code.declare("sum", constant(dtype, 0), kLanes));
  }
  return sums;
}

/// Each warp owns a part of the tile, as fragments.
class TensorCoreMultiplier : public Multiplier {
 public:
  TensorCoreMultiplier(LoopBuilder& code, Expr thread, const GemmTiling& tiling)
      : code_(code),
        tiling_(tiling),
        lane_(thread),
        threadsPerShare_(tiling.threads() / tiling.warpsAlongK()),
        share_(thread / threadsPerShare_),
        member_(thread % threadsPerShare_),
        firstRow_(member_ / kWarpSize / (tiling.tileN / tiling.partN) * tiling.partM),
        firstColumn_(member_ / kWarpSize % (tiling.tileN / tiling.partN) * tiling.partN),
        sums_(declareSums(code, tiling.arithmetic.sum(), tiling.partM / kFragmentRows,
                          tiling.partN / kFragmentColumns)) {}

  void multiply(const std::vector<Term>& terms) override {
    const int64_t depth = 2 * tiling_.arithmetic.chunk() * (tiling_.arithmetic.isSplit() ? kSplitSteps : 1);
    const int64_t steps = tiling_.tileK / depth / tiling_.warpsAlongK();
    const auto multiplyOnce = [&](Expr step) {
      loadedRows_.clear();
      const Expr k = (share_ * steps + step) * depth;
      for (const auto& [a, b] : terms) tiling_.arithmetic.isSplit() ? addSplit(a, b, k) : add(a, b, k);
    };
    // Given several split steps at once, ptxas starts on them all, until it spills.
    code_.loop("k", steps, multiplyOnce, tiling_.arithmetic.isSplit() ? 1 : static_cast<int>(steps));
  }

  Expr joinWarps() override {
    if (tiling_.warpsAlongK() == 1) return true;
    const Buffer handed =
        code_.allocate("handed", tiling_.arithmetic.sum(), Scope::Shared, tiling_.handedSums());
    const auto forEachCell = [&](Expr share, const std::function<void(Register, Expr cell)>& visit) {
      Expr cell = (share - 1) * tiling_.tileM * tiling_.tileN + member_ * kLanes + laneIndex(kLanes);
      for (const std::vector<Register>& row : sums_) {
        for (const Register sum : row) visit(sum, std::exchange(cell, cell + threadsPerShare_ * kLanes));
      }
    };
    code_.comment("Hand the sums to the first warps.");
    code_.when(share_ > 0, [&] {
      forEachCell(share_, [&](Register sum, Expr cell) { code_.store(handed, cell, code_.read(sum)); });
    });
    code_.barrier();
    code_.when(eq(share_, 0), [&] {
      for (int64_t share = 1; share < tiling_.warpsAlongK(); ++share) {
        forEachCell(share, [&](Register sum, Expr cell) {
          code_.assign(sum, code_.read(sum) + code_.load(handed, cell));
        });
      }
    });
    return eq(share_, 0);
  }

  void forEachResult(const std::function<void(Expr, Expr, Expr)>& visit) const override {
    const int group = fragmentsInGroup();
    for (size_t i = 0; i < sums_.size(); ++i) {
      for (const int half : {0, 1}) {
        for (size_t first = 0; first < sums_[i].size(); first += group) {
          Exprs values;
          for (int n = 0; n < 2 * group; ++n)
            values.push_back(extract(code_.read(sums_[i][first + n % group]), 2 * half + n / group));
          visit(firstRow_ + i * kFragmentRows + lane_.row(half),
                firstColumn_ + first * kFragmentColumns + lane_.place * 2 * group + laneIndex(2 * group),
                pack(values));
        }
      }
    }
  }

 private:
  /// The instructions' depths that one split product spans.
  static constexpr int kSplitSteps = 2;

  int fragmentsInGroup() const { return static_cast<int>(tiling_.interleavedColumns() / kFragmentColumns); }

  void add(const Slice& a, const Slice& b, Expr k) {
    Exprs right = isNarrowFloat(tiling_.arithmetic.staged) ? loadHalfColumns(b, k) : loadWordColumns(b, k);
    for (Expr& fragment : right) fragment = asOperand(fragment, tiling_.isBPrepared);
    for (size_t i = 0; i < sums_.size(); ++i) {
      const Expr left = asOperand(loadRows(a, i, k), tiling_.isANarrowed);
      for (size_t j = 0; j < right.size(); ++j)
        multiplyFragments(code_, tiling_.arithmetic, left, right[j], sums_[i][j]);
    }
  }

  void addSplit(const Slice& a, const Slice& b, Expr k) {
    const int64_t depth = 2 * tiling_.arithmetic.chunk();
    std::vector<std::vector<SplitFragment>> right(sums_[0].size());
    for (int step = 0; step < kSplitSteps; ++step) {
      const Exprs columns = loadWordColumns(b, k + step * depth);
      for (size_t j = 0; j < right.size(); ++j) right[j].emplace_back(code_, tiling_.arithmetic, columns[j]);
    }
    for (size_t i = 0; i < sums_.size(); ++i) {
      std::vector<SplitFragment> left;
      for (int step = 0; step < kSplitSteps; ++step)
        left.emplace_back(code_, tiling_.arithmetic, bitcast(DType::F32, loadRows(a, i, k + step * depth)));
      for (size_t j = 0; j < right.size(); ++j) multiplySplit(code_, left, right[j], sums_[i][j]);
    }
  }

  Expr asOperand(Expr words, bool isNarrowed) const {
    const bool rounds = tiling_.arithmetic.isTf32() && !isNarrowed;
    return bitcast(DType::U32, rounds ? roundedForTf32(bitcast(DType::F32, words)) : words);
  }

  Expr loadRows(const Slice& a, size_t i, Expr k) {
    const Access rows = lane_.square(a, firstRow_ + i * kFragmentRows, k);
    Expr& fragment = loadedRows_[rows.offset];
    if (!fragment.defined()) fragment = loadMatrices(code_, rows, false);
    return fragment;
  }

  Exprs loadHalfColumns(const Slice& b, Expr k) {
    Exprs fragments;
    for (int64_t column = 0; column < tiling_.partN; column += 2 * kFragmentColumns) {
      const Expr two = loadMatrices(code_, lane_.square(b, k, firstColumn_ + column), true);
      for (const int first : {0, 2}) fragments.push_back(pairOf(two, first, first + 1));
    }
    return fragments;
  }

  Exprs loadWordColumns(const Slice& b, Expr k) {
    const int group = fragmentsInGroup();
    Exprs fragments;
    for (int64_t first = 0; first < tiling_.partN; first += tiling_.interleavedColumns()) {
      const Expr columns = firstColumn_ + first + lane_.line * group + laneIndex(group);
      const Expr upper = code_.load(b.buffer, b.at(k + lane_.place, columns));
      const Expr lower = code_.load(b.buffer, b.at(k + lane_.place + FragmentLane::kPlaces, columns));
      for (int j = 0; j < group; ++j) fragments.push_back(pack({extract(upper, j), extract(lower, j)}));
    }
    return fragments;
  }

  LoopBuilder& code_;
  const GemmTiling& tiling_;
  FragmentLane lane_;
  Substitution loadedRows_;  ///< By their offset, in the current step.
  int64_t threadsPerShare_;
  Expr share_, member_;  ///< Which share of each slice's depth a thread takes, and its number within that.
  Expr firstRow_, firstColumn_;
  std::vector<std::vector<Register>> sums_;
};

}  // namespace

FmaMultiplier::FmaMultiplier(LoopBuilder& code, Expr thread, const GemmTiling& tiling)
    : code_(code),
      arithmetic_(tiling.arithmetic),
      depth_(tiling.tileK),
      sums_(declareSums(code, tiling.arithmetic.sum(), tiling.partM, tiling.partN / kLanes)) {
  const int64_t down = tiling.tileM / tiling.partM, across = tiling.tileN / tiling.partN;
  for (int64_t i = 0; i < tiling.partM; ++i) rows_.push_back(i * down + thread / across);
  for (int64_t j = 0; j < tiling.partN / kLanes; ++j)
    columns_.push_back((j * across + thread % across) * kLanes + laneIndex(kLanes));
}

Expr FmaMultiplier::multiplyAdd(Expr left, Expr right, Expr sums) {
  if (!arithmetic_.isInteger()) return fma(left, right, sums);
  Exprs results;
  for (int lane = 0; lane < sums->lanes; ++lane)
    results.push_back(dotBytes(code_, arithmetic_.byte, left, extract(right, lane), extract(sums, lane)));
  return pack(results);
}

void FmaMultiplier::multiply(const Slice& a, const Slice& b) {
  constexpr int kUnrolled = 4;
  const auto multiplyFour = [&](Expr quad) {
    Exprs left;
    for (const Expr row : rows_)
      left.push_back(code_.load(a.buffer, a.at(row, quad * kLanes + laneIndex(kLanes))));
    for (int k = 0; k < kLanes; ++k) {
      for (size_t j = 0; j < columns_.size(); ++j) {
        const Expr right = code_.load(b.buffer, b.at(quad * kLanes + k, columns_[j]));
        for (size_t i = 0; i < rows_.size(); ++i)
          code_.assign(sums_[i][j], multiplyAdd(extract(left[i], k), right, code_.read(sums_[i][j])));
      }
    }
  };
  code_.loop("quad", depth_ / kLanes, multiplyFour, kUnrolled);
}

void FmaMultiplier::scaleRows(const Exprs& factors) {
  for (size_t i = 0; i < rows_.size(); ++i) {
    for (const Register sum : sums_[i]) code_.assign(sum, code_.read(sum) * factors[i]);
  }
}

void FmaMultiplier::forEachResult(const std::function<void(Expr, Expr, Expr)>& visit) const {
  for (size_t i = 0; i < rows_.size(); ++i) {
    for (size_t j = 0; j < columns_.size(); ++j) visit(rows_[i], columns_[j], code_.read(sums_[i][j]));
  }
}

std::unique_ptr<Multiplier> makeMultiplier(LoopBuilder& code, Expr thread, const GemmTiling& tiling) {
  if (tiling.arithmetic.usesTensorCores())
    return std::make_unique<TensorCoreMultiplier>(code, thread, tiling);
  return std::make_unique<FmaMultiplier>(code, thread, tiling);
}

}  // namespace kiln::gpu
