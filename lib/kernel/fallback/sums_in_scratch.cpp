// A piece is some rows of the conv as a matrix product, with all their columns. For each tap, the rows'
// inputs are copied once, which runs the prologue, and each vector of weights is recovered once for all the
// rows.
#include "lib/kernel/conv_shape.h"
#include "lib/kernel/fallback/plain_sums.h"

namespace kiln {
namespace {

constexpr int64_t kRegisterRows = 8, kMostRows = 12 * kRegisterRows;

class ScratchSums {
 public:
  ScratchSums(Kernel& kernel, LoopBuilder& code)
      : ports_(kernel.ports),
        code_(code),
        conv_(kernel.node),
        weights_(kernel),
        lanes_(weights_.lanes),
        dtype_(computeType(kernel.node.output()->dtype())),
        depth_(roundUp(conv_.inPerGroup, lanes_)),
        width_(roundUp(conv_.outPerGroup, lanes_)),
        inputs_(code.allocate("plain_inputs", dtype_, Scope::Shared, kMostRows * depth_)),
        filter_(code.allocate("plain_filter", dtype_, Scope::Shared, depth_ * lanes_)),
        sums_(code.allocate("plain_sums", dtype_, Scope::Shared, kMostRows * width_)) {}

  Expr pieces() const { return ceilDiv(conv_.rows(), kMostRows) * conv_.groups; }

  void emit(Expr piece) {
    group_ = code_.let("group", piece % conv_.groups);
    firstRow_ = code_.let("first_row", piece / conv_.groups * kMostRows);
    rows_ = code_.let("rows", clamp(conv_.rows() - firstRow_, 1, kMostRows));
    code_.loop("vector", kMostRows * width_ / lanes_,
               [&](Expr vector) { code_.store(sums_, lanesOf(vector), constant(dtype_, 0)); });
    code_.loop("tap", conv_.window.taps(), [&](Expr tap) {
      copyInputs(tap);
      code_.loop("vector", width_ / lanes_, [&](Expr vector) { multiply(tap, lanesOf(vector)); });
    });
    code_.loop("row", rows_, [&](Expr row) {
      const Exprs position = positionOf(row);
      code_.loop("vector", width_ / lanes_, [&](Expr vector) {
        const Expr column = lanesOf(vector);
        ports_.store(code_, conv_.outputAt(group_, position, column),
                     code_.load(sums_, row * width_ + column), column < conv_.outPerGroup);
      });
    });
  }

 private:
  Expr lanesOf(Expr vector) const { return vector * lanes_ + laneIndex(lanes_); }

  Exprs positionOf(Expr row) const {
    Exprs position = unflatten(firstRow_ + row, conv_.positions);
    for (Expr& index : position) index = code_.let("position", index);
    return position;
  }

  // Rows beyond the last, up to a whole register tile, are zeros.
  void copyInputs(Expr tap) {
    const Exprs along = unflatten(tap, toShape(conv_.window.filter));
    code_.loop("row", roundUp(rows_, kRegisterRows), [&](Expr row) {
      const Exprs position = positionOf(row);
      const auto fill = [&](bool exists) {
        code_.loop("vector", depth_ / lanes_, [&](Expr vector) {
          const Expr channel = lanesOf(vector);
          const Exprs index = conv_.inputAt(group_, position, along, channel);
          code_.store(
              inputs_, row * depth_ + channel,
              exists ? ports_.load(code_, 0, index, channel < conv_.inPerGroup) : constant(dtype_, 0));
        });
      };
      code_.when(
          row < rows_ && conv_.isInside(conv_.inputAt(group_, position, along, 0)), [&] { fill(true); },
          [&] { fill(false); });
    });
  }

  void multiply(Expr tap, Expr column) {
    const Expr output = group_ * conv_.outPerGroup + column, hasOutput = column < conv_.outPerGroup;
    code_.loop("channel", conv_.inPerGroup, [&](Expr channel) {
      code_.store(filter_, lanesOf(channel), weights_.at(code_, {tap, channel, output}, hasOutput));
    });
    const Expr isReal = weights_.isReal(code_, {tap, 0, output}, hasOutput);
    code_.loop("tile", ceilDiv(rows_, kRegisterRows), [&](Expr tile) {
      std::vector<Register> partial;
      for (int64_t i = 0; i < kRegisterRows; ++i)
        partial.push_back(code_.declare("partial", constant(dtype_, 0), lanes_));
      code_.loop("channel", conv_.inPerGroup, [&](Expr channel) {
        const Expr weight = code_.load(filter_, lanesOf(channel));
        for (int64_t i = 0; i < kRegisterRows; ++i) {
          const Expr x = code_.load(inputs_, (tile * kRegisterRows + i) * depth_ + channel);
          code_.assign(partial[i], fma(x, weight, code_.read(partial[i])));
        }
      });
      for (int64_t i = 0; i < kRegisterRows; ++i) {
        const Expr place = (tile * kRegisterRows + i) * width_ + column;
        code_.store(sums_, place, code_.load(sums_, place) + select(isReal, code_.read(partial[i]), 0));
      }
    });
  }

  Ports& ports_;
  LoopBuilder& code_;
  const ConvShape conv_;
  const PlainWeights weights_;
  const int lanes_;
  const DType dtype_;
  const Expr depth_, width_;  ///< The channels and the outputs of a group, in whole vectors.
  const Buffer inputs_, filter_, sums_;
  Expr group_, firstRow_, rows_;  ///< Of the piece being emitted.
};

}  // namespace

void emitSumsInScratch(Kernel& kernel, LoopBuilder& code, const Kernel::Stage& stage) {
  ScratchSums sums(kernel, code);
  forEachPiece(kernel, code, stage, sums.pieces(), [&](Expr piece) { sums.emit(piece); });
}

}  // namespace kiln
