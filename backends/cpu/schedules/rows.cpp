// The generic row emitter. The lanes lie along the axis that is innermost in memory: within a row if that
// axis is reduced, and otherwise across neighbouring rows.
//
// Rows that lie across many planes, as in a softmax over classes, are first copied to scratch in runs. Read
// where they lie, each pass would follow more streams than the prefetcher does, and often in the same sets of
// the cache.
#include <algorithm>
#include <bit>

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/schedules.h"
#include "backends/cpu/schedules/tiling.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kElementsPerTask = 4096;
// A long sum is taken in pieces of this many steps, so that its rounding error stays small.
constexpr int64_t kStepsPerPiece = 256;
// Planes often share their sets of L1, which have eight ways.
constexpr int64_t kMostStreams = 8;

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

/// Some lanes of a run of rows in scratch, which lies [position in the row][row of the run].
struct StagedRows {
  Buffer buffer;
  int64_t run = 0;
  Expr lanes;
  bool holdsResults = false;  ///< Set once `storeEach` has left them there.
};

class VectorRow : public Row {
 public:
  VectorRow(Kernel& kernel, LoopBuilder& code, const RowGeometry& geometry, Exprs corner, Expr mask,
            StagedRows* staged = nullptr)
      : ports_(kernel.ports),
        code_(code),
        geometry_(geometry),
        corner_(std::move(corner)),
        mask_(mask),
        staged_(staged),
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
        if (change_ && staged_ != nullptr) code_.store(staged_->buffer, stagedAt(line), x);
        add(into, select(mask, term(x, line * inner_ + position), identity));
      };
      gather(sum, inner_ / lanes_,
             [&](Register into, Expr i) { visit(into, i * lanes_ + laneIndex(lanes_), true); });
      code_.when(inner_ % lanes_ > 0, [&] {
        visit(sum, inner_ / lanes_ * lanes_ + laneIndex(lanes_), laneIndex(lanes_) < inner_ % lanes_);
      });
    });
    if (keeps) kept_ = kept;
    if (keeps || staged_ != nullptr) change_ = {};

    const Expr result = code_.read(total);
    return code_.let("reduced", lanes_ == 1 ? result : acrossLanes(result, [&](Expr a, Expr b) {
                       return combine(reducer, a, b);
                     }));
  }

  void update(std::function<Expr(Expr)> change) override {
    change_ = change_ ? [=, earlier = change_](Expr x) { return change(earlier(x)); } : change;
  }

  void storeEach(const std::function<Expr(Expr)>& result) override {
    if (staged_ != nullptr) staged_->holdsResults = true;
    code_.loop("line", product(outer_), [&](Expr line) {
      if (staged_ != nullptr)
        return code_.store(staged_->buffer, stagedAt(line), result(element(line, 0, true)));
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

  Expr stagedAt(Expr line) const { return line * staged_->run + staged_->lanes; }

  Expr element(Expr line, Expr position, Expr mask) {
    const Expr x = staged_ != nullptr ? code_.load(staged_->buffer, stagedAt(line))
                   : kept_            ? code_.load(kept_, position)
                           : ports_.operands(code_)->load(0, indexAt(line, position), mask_ && mask);
    return change_ ? change_(x) : x;
  }

  Ports& ports_;
  LoopBuilder& code_;
  const RowGeometry& geometry_;
  const Exprs corner_;
  const Expr mask_;
  StagedRows* const staged_;
  const DType dtype_;
  // A row is lines of `inner_` elements, `lanes_` of which are taken at a time.
  Shape outer_;
  Expr inner_ = 1;
  int lanes_ = 1;
  std::function<Expr(Expr)> change_;
  Buffer kept_;
};

// How many neighbouring rows to copy to scratch at a time, or 0 to read them where they lie.
int64_t stagedRunOf(const Kernel& kernel, const RowGeometry& geometry) {
  const Expr length = geometry.length();
  const bool isOnePass = kernel.node.is("reduce");
  if (!geometry.across || isOnePass || geometry.reduced.size() != 1 || !length.isConst() ||
      length.value() <= kMostStreams || computeType(kernel.node.inputs[0]->dtype()) != DType::F32 ||
      kernel.target.cpu.isBareMetal())
    return 0;
  const int64_t fitting = kernel.target.cpu.l2BytesPerThread() / 4 / (length.value() * sizeof(float));
  const int64_t run = std::min(fitting, kElementsPerTask / 4) / geometry.lanes * geometry.lanes;
  return run >= 2 * geometry.lanes ? run : 0;
}

void emitStagedRows(Kernel& kernel, const RowGeometry& geometry, int64_t run) {
  const int64_t axis = geometry.reduced[0];
  // The kept axes within the reduced one lie side by side, and a run may cross from one into the next.
  const Ints order = kernel.node.inputs[0]->type.axisOrder();
  const auto isOutside = [&](int64_t kept) {
    return std::ranges::find(order, kept) < std::ranges::find(order, axis);
  };
  const auto firstInside = std::ranges::find_if_not(geometry.kept, isOutside);
  const Shape outside = permuted(geometry.shape, Ints(geometry.kept.begin(), firstInside));
  const Shape inside = permuted(geometry.shape, Ints(firstInside, geometry.kept.end()));
  const Chunks runs{product(inside), run};
  const int lanes = floatLanes(kernel.target);

  kernel.stage("rows", product(outside) * runs.count(), 1, [&](LoopBuilder& code, Expr task, Expr) {
    const Expr number = code.let("run", task % runs.count());
    const auto indexAt = [&](Expr line, Expr row) {
      const Exprs position =
          joined(unflatten(task / runs.count(), outside), unflatten(runs.begin(number) + row, inside));
      Exprs index = withDim(Exprs(geometry.shape.size(), 0), axis, line);
      for (size_t i = 0; i < position.size(); ++i) index[geometry.kept[i]] = position[i];
      return index;
    };
    const int64_t stride = oddLines(run).value();
    StagedRows staged{code.allocate("rows", DType::F32, Scope::Shared, geometry.length() * stride), stride};
    // Calls `move` for each vector of the run, and fetches the same place in the next plane.
    const auto sweep = [&](const std::function<std::vector<Access>(const Exprs&)>& accesses,
                           const std::function<void(const Exprs&, Expr, Expr)>& move) {
      code.loop("line", geometry.length(), [&](Expr line) {
        vectorLoop(code, "row", runs.length(number), lanes, [&](Expr row, Expr mask) {
          prefetchMoving(code, accesses(indexAt(line + 1, row - laneIndex(lanes))), line, Cache::L2);
          move(indexAt(line, row), line * stride + row, mask);
        });
      });
    };
    sweep([&](const Exprs& index) { return kernel.ports.loadsBehind(0, index); },
          [&](const Exprs& index, Expr at, Expr mask) {
            code.store(staged.buffer, at, kernel.ports.load(code, 0, index, mask));
          });
    vectorLoop(code, "rows", runs.length(number), geometry.lanes, [&](Expr rows, Expr mask) {
      staged.lanes = rows;
      VectorRow row(kernel, code, geometry, indexAt(0, rows), mask, &staged);
      kernel.node.op->row(kernel.node, row);
    });
    if (!staged.holdsResults) return;
    sweep([&](const Exprs& index) { return kernel.ports.accessesAfter(index); },
          [&](const Exprs& index, Expr at, Expr mask) {
            kernel.ports.store(code, index, code.load(staged.buffer, at), mask);
          });
  });
}

}  // namespace

void emitRows(Kernel& kernel) {
  const RowGeometry geometry(kernel.node, kernel.target);
  if (const int64_t run = stagedRunOf(kernel, geometry); run > 0)
    return emitStagedRows(kernel, geometry, run);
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
