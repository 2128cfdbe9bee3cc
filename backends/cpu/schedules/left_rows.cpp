#include "backends/cpu/schedules/left_rows.h"

#include "lib/graph/integer_ops.h"

namespace kiln::cpu {

LeftRows::LeftRows(Kernel& kernel, LoopBuilder& code, const Contraction& problem, Exprs batch, Expr rows,
                   Expr steps)
    : ports_(kernel.ports),
      code_(code),
      problem_(problem),
      batch_(std::move(batch)),
      tile_(TileShape::of(kernel.node.choice.config, kernel.target)),
      dot_(*tile_.dot),
      stride_(oddLines(steps, std::max(kFloatsPerLine, kLineBytes / (dot_.depth * bytesOf(dot_.left))))) {
  if (dot_.takesTiles()) rows = rows + dot_.rows;  // The last tile is loaded whole.
  rows_ = code.allocate("left", dot_.left, Scope::Shared, rows * stride_ * dot_.depth);
  if (!problem.operand) return;
  unrounded_ = code.allocate("unrounded", DType::F32, Scope::Shared, stride_ * dot_.depth);
  rowSteps_ = code.allocate("row_steps", DType::F32, Scope::Shared, rows);
}

void LeftRows::copy(const DepthBlock& depth, Expr firstRow, Expr rows) {
  code_.comment("copy the left operand, with its prologue and padding");
  code_.loop("row", rows, [&](Expr local) {
    const Expr row = code_.let("row", firstRow + local);
    if (problem_.operand) return roundRow(depth, row, local);
    readRow(depth, row, tile_.lanes * dot_.depth, [&](Expr k, Expr value, const Exprs&, Expr) {
      code_.store(rows_, local * stride_ * dot_.depth + k, value);
    });
  });
}

void LeftRows::roundRow(const DepthBlock& depth, Expr row, Expr local) {
  const Rounding rounding = problem_.rounding();
  // Two registers at a time, which halves the chain of additions and fills one register with operands.
  const int lanes = 2 * tile_.lanes;
  const Register squares = code_.declare("squares", constant(DType::F32, 0), lanes);
  readRow(depth, row, lanes, [&](Expr k, Expr value, const Exprs& index, Expr mask) {
    const Exprs channel = broadcastIndex(index, ports_.anchor().inputs[kGainsInput]->shape());
    const Expr x = code_.let("x", value * ports_.load(code_, kGainsInput, channel, mask));
    code_.assign(squares, fma(x, x, code_.read(squares)));
    code_.store(unrounded_, k, x);
  });
  const Expr total = code_.let("total", acrossLanes(code_.read(squares), std::plus()));
  const Expr step = code_.let("step", rounding.rowStep(total, total));
  const Expr factor = code_.let("factor", 1 / step);
  code_.store(rowSteps_, local, step);
  code_.loop(
      "k", ceilDiv(depth.steps() * dot_.depth, lanes),
      [&](Expr vector) {
        const Expr k = vector * lanes + laneIndex(lanes);
        code_.store(rows_, local * stride_ * dot_.depth + k,
                    rounding.rounded(code_.load(unrounded_, k), factor));
      },
      2);
}

// A tap's last, partial vector may be stored whole: the next overwrites the excess, and a row has room.
void LeftRows::readRow(const DepthBlock& depth, Expr row, int lanes, const RowSink& sink) {
  const Expr first = depth.firstChannel * dot_.depth;
  const Expr room = depth.channels * dot_.depth;
  const Expr channels =
      problem_.channels % dot_.channels() == 0 ? room : min(room, problem_.channels - first);
  const int perLine = problem_.leftIsBytes ? kLineBytes : kFloatsPerLine;
  code_.loop("tap", depth.taps, [&](Expr tap) {
    const Exprs position = unflatten(depth.firstTap + tap, toShape(problem_.taps));
    const auto sourceOf = [&](Expr r, Expr channel) {
      return problem_.left(batch_, r, position, first + channel);
    };
    code_.loop(
        "line", ceilDiv(channels, perLine),
        [&](Expr line) {
          prefetchMoving(code_, ports_.loadsBehind(0, sourceOf(row + tile_.rows, line * perLine).index), row,
                         Cache::L2);
        },
        4);
    const auto copy = [&](bool inside) {
      vectorLoop(
          code_, "channel", dot_.takesTiles() ? room : channels, lanes,
          [&](Expr channel, Expr mask) {
            if (dot_.takesTiles() && channels != room) mask = mask && channel < channels;
            const Exprs index = sourceOf(row, channel).index;
            sink(tap * room + channel, loadInput(index, inside, mask), index, mask);
          },
          4);
    };
    code_.when(sourceOf(row, 0).inside, [&] { copy(true); }, [&] { copy(false); });
  });
}

// Lanes that `mask` leaves out meet zero weights, or nothing.
Expr LeftRows::loadInput(const Exprs& index, bool inside, Expr mask) {
  if (!problem_.leftIsBytes) return ports_.load(code_, 0, index, inside && mask);
  const Expr zero = ports_.load(code_, 2, {});
  return asOperand(inside ? ports_.load(code_, 0, index, mask) : zero, zero, dot_.left);
}

}  // namespace kiln::cpu
