// The generic row emitter. The lanes lie along the axis that is innermost in memory: within a row if that
// axis is reduced, and otherwise across neighbouring rows.
#include <algorithm>
#include <bit>

#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/tiling.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kElementsPerTask = 4096;
// A long sum is taken in pieces of this many steps, so that its rounding error stays small.
constexpr int64_t kStepsPerPiece = 256;

struct RowGeometry {
  Shape shape;
  Ints kept, reduced;  ///< Outermost first.
  bool across = false;
  int lanes = 1;

  RowGeometry(const Node& node, const Target& target) : shape(node.inputs[0]->shape()) {
    int64_t innermost = -1;
    for (const int64_t axis : node.inputs[0]->type.axisOrder()) {
      if (shape[axis] == 1) continue;
      across = std::ranges::count(node.get<Ints>("axes"), axis) == 0;
      (across ? kept : reduced).push_back(innermost = axis);
    }
    if (innermost < 0) return;
    // Several registers wide, so that the sums do not wait on each other.
    const int widest = floatLanes(target) * (across ? 4 : 2);
    lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(std::clamp<int64_t>(shape[innermost]->range.max, 1, widest)));
  }

  Expr length() const { return product(permuted(shape, reduced)); }
};

class VectorRow : public Row {
 public:
  VectorRow(Kernel& kernel, LoopBuilder& code, const RowGeometry& geometry, Exprs corner, Expr mask)
      : ports_(kernel.ports),
        code_(code),
        geometry_(geometry),
        corner_(std::move(corner)),
        mask_(mask),
        dtype_(computeType(kernel.node.inputs[0]->dtype())),
        outer_(permuted(geometry.shape, geometry.reduced)) {
    if (geometry.across || outer_.empty()) return;
    inner_ = outer_.back();
    outer_.pop_back();
    lanes_ = geometry.lanes;
  }

  Expr length() const override { return geometry_.length(); }

  Expr reduce(Reducer reducer, const std::function<Expr(Expr, Expr)>& term) override {
    const Expr identity = identityOf(reducer, term(makeVar("x", dtype_), 0)->dtype);
    const auto begin = [&] { return code_.declare("total", identity, geometry_.lanes); };
    const auto add = [&](Register total, Expr value) {
      code_.assign(total, combine(reducer, code_.read(total), value));
    };
    // Runs `step` `count` times, and adds what the steps gather to `total`.
    const auto gather = [&](Register total, Expr count, const std::function<void(Register, Expr)>& step) {
      const Chunks pieces =
          reducer == Reducer::Sum ? Chunks::evenly(count, kStepsPerPiece) : Chunks{count, count};
      if (pieces.count() == 1) return code_.loop("step", count, [&](Expr i) { step(total, i); });
      code_.loop("piece", pieces.count(), [&](Expr piece) {
        const Register partial = begin();
        code_.loop("step", pieces.length(piece), [&](Expr i) { step(partial, pieces.begin(piece) + i); });
        add(total, code_.read(partial));
      });
    };

    const Register total = begin();
    const bool keeps = change_ && lanes_ > 1 && outer_.empty();
    const Buffer kept =
        keeps ? code_.allocate("row", dtype_, Scope::Shared, roundUp(inner_, lanes_)) : nullptr;
    gather(total, product(outer_), [&](Register sum, Expr line) {
      const auto visit = [&](Register into, Expr position, Expr mask) {
        const Expr x = element(line, position, mask);
        if (keeps) code_.store(kept, position, x);
        add(into, select(mask, term(x, line * inner_ + position), identity));
      };
      gather(sum, inner_ / lanes_,
             [&](Register into, Expr i) { visit(into, i * lanes_ + laneIndex(lanes_), true); });
      code_.when(inner_ % lanes_ > 0, [&] {
        visit(sum, inner_ / lanes_ * lanes_ + laneIndex(lanes_), laneIndex(lanes_) < inner_ % lanes_);
      });
    });
    if (keeps) {
      kept_ = kept;
      change_ = {};
    }

    Expr result = code_.read(total);
    for (int half = lanes_ / 2; half > 0; half /= 2) result = combine(reducer, result, rotate(result, half));
    return code_.let("reduced", lanes_ > 1 ? extract(result, 0) : result);
  }

  void update(std::function<Expr(Expr)> change) override {
    change_ = change_ ? [=, earlier = change_](Expr x) { return change(earlier(x)); } : change;
  }

  void storeEach(const std::function<Expr(Expr)>& result) override {
    code_.loop("line", product(outer_), [&](Expr line) {
      vectorLoop(code_, "vector", inner_, lanes_, [&](Expr position, Expr mask) {
        ports_.store(code_, indexAt(line, position), result(element(line, position, mask)), mask_ && mask);
      });
    });
  }

  void storeOnce(const Exprs& results) override {
    for (int i = 0; i < std::ssize(results); ++i) ports_.store(code_, corner_, results[i], mask_, i);
  }

 private:
  Exprs indexAt(Expr line, Expr position) const {
    Exprs along = unflatten(line, outer_);
    along.push_back(position);
    Exprs index = corner_;
    for (size_t i = 0; i < geometry_.reduced.size(); ++i) index[geometry_.reduced[i]] = along[i];
    return index;
  }

  Expr element(Expr line, Expr position, Expr mask) {
    const Expr x = kept_ ? code_.load(kept_, position)
                         : ports_.operands(code_)->load(0, indexAt(line, position), mask_ && mask);
    return change_ ? change_(x) : x;
  }

  Ports& ports_;
  LoopBuilder& code_;
  const RowGeometry& geometry_;
  const Exprs corner_;
  const Expr mask_;
  const DType dtype_;
  // A row is lines of `inner_` elements, `lanes_` of which are taken at a time.
  Shape outer_;
  Expr inner_ = 1;
  int lanes_ = 1;
  std::function<Expr(Expr)> change_;
  Buffer kept_;
};

}  // namespace

void emitRows(Kernel& kernel) {
  const RowGeometry geometry(kernel.node, kernel.target);
  const int lanes = geometry.across ? geometry.lanes : 1;
  Shape grid = permuted(geometry.shape, geometry.kept);
  if (geometry.across) grid.back() = ceilDiv(grid.back(), lanes);
  const Chunks rows = Chunks::evenly(
      product(grid), std::max<int64_t>(1, kElementsPerTask / (typical(geometry.length()) * lanes)));

  kernel.stage("rows", rows.count(), 1, [&](LoopBuilder& code, Expr block, Expr) {
    code.loop("row", rows.length(block), [&](Expr local) {
      const Exprs position = unflatten(rows.begin(block) + local, grid);
      Exprs corner(geometry.shape.size(), 0);
      for (size_t i = 0; i < position.size(); ++i) corner[geometry.kept[i]] = position[i];
      const auto emit = [&](Expr mask) {
        VectorRow row(kernel, code, geometry, corner, mask);
        kernel.node.op->row(kernel.node, row);
      };
      if (!geometry.across) return emit(true);
      withStretch(code, position.back(), geometry.shape[geometry.kept.back()], 1, lanes,
                  [&](const Stretch& stretch) {
                    corner[geometry.kept.back()] = stretch.indices[0];
                    emit(stretch.masks[0]);
                  });
    });
  });
}

}  // namespace kiln::cpu
