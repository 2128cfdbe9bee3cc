// A piece of the plain product is a few neighbouring positions by one vector of output channels, so that each
// weight that is fetched or recovered serves several sums.
#include <algorithm>

#include "lib/graph/window.h"
#include "lib/kernel/fallback/plain_sums.h"
#include "lib/kernel/sparse.h"

namespace kiln {
namespace {

class PlainProduct {
 public:
  explicit PlainProduct(Kernel& kernel)
      : kernel_(kernel),
        ports_(kernel.ports),
        node_(kernel.node),
        weights_(kernel),
        lanes_(weights_.lanes),
        isSparse_(node_.is("sparse_product")),
        dtype_(computeType(node_.output()->dtype())),
        channelAxis_(isSparse_ ? node_.integer("channel_axis") : 1),
        runAxis_(node_.output()->rank() - (channelAxis_ + 1 == node_.output()->rank() ? 2 : 1)),
        groups_(isSparse_ ? 1 : node_.integer("groups")),
        columns_(node_.output()->shape()[channelAxis_] / groups_),
        pieces_(node_.output()->shape()) {
    // As many sums as a CPU has registers for, and too few to decide how many a GPU's thread needs.
    const int64_t longestRun = kernel.traits.hasCaches ? 8 : 2;
    run_ = std::clamp<int64_t>(pieces_[runAxis_]->range.max, 1, longestRun);
    pieces_[runAxis_] = ceilDiv(pieces_[runAxis_], run_);
    pieces_[channelAxis_] = groups_ * ceilDiv(columns_, lanes_);
  }

  /// On a GPU, neighbouring threads take neighbouring channels.
  void emit(LoopBuilder& code, const Kernel::Stage& stage) {
    Ints order = firstAxes(std::ssize(pieces_));
    std::rotate(order.begin() + channelAxis_, order.begin() + channelAxis_ + 1, order.end());
    forEachPiece(kernel_, code, stage, product(pieces_), [&](Expr number) {
      Exprs piece = permuted(unflatten(number, permuted(pieces_, order)), inversePermutation(order));
      for (Expr& index : piece) index = code.let("index", index);
      emitPiece(code, piece);
    });
  }

 private:
  struct Piece {
    Exprs corner;  ///< An index of the output, with lanes along its channels.
    Expr group, hasColumn;
    std::vector<Register> sums;
  };

  int64_t panel() const { return node_.inputs[1]->shape().back().value(); }

  /// The last position stands in for those beyond it.
  Exprs outputAt(const Piece& piece, int64_t step) const {
    const Expr last = node_.output()->shape()[runAxis_] - 1;
    return withDim(piece.corner, runAxis_, min(piece.corner[runAxis_] + step, last));
  }

  void emitPiece(LoopBuilder& code, const Exprs& at) {
    const Expr vectors = max(ceilDiv(columns_, lanes_), 1);
    const Expr group = groups_ == 1 ? 0 : at[channelAxis_] / vectors;
    const Expr column =
        (groups_ == 1 ? at[channelAxis_] : at[channelAxis_] % vectors) * lanes_ + laneIndex(lanes_);
    Piece piece{withDim(withDim(at, runAxis_, at[runAxis_] * run_), channelAxis_, group * columns_ + column),
                group, column < columns_};
    for (int64_t step = 0; step < run_; ++step)
      piece.sums.push_back(code.declare("sum", constant(dtype_, 0), lanes_));
    isSparse_ ? sumDensely(code, piece) : sumOverWindow(code, piece);

    // In a loop, since an epilogue may be long.
    const Expr length = min(node_.output()->shape()[runAxis_] - piece.corner[runAxis_], run_);
    code.loop("step", length, [&](Expr step) {
      Expr sum = code.read(piece.sums[0]);
      for (int64_t other = 1; other < run_; ++other)
        sum = select(eq(step, other), code.read(piece.sums[other]), sum);
      ports_.store(code, withDim(piece.corner, runAxis_, piece.corner[runAxis_] + step), sum,
                   piece.hasColumn);
    });
  }

  // A block that the sparse weight leaves out is zeros, which make a NaN of what is not finite.
  void sumDensely(LoopBuilder& code, const Piece& piece) {
    const SparseProduct sparse(kernel_);
    const Expr column = piece.corner[channelAxis_] - laneIndex(lanes_);
    const Expr end = sparse.firstBlock(code, column / panel() + 1);
    const Register next = code.declare("next_block", sparse.firstBlock(code, column / panel()));
    code.loop("channel", sparse.channels, [&](Expr channel) {
      const Register weight = code.declare("weight", constant(dtype_, 0), lanes_);
      const Expr block = code.read(next);
      code.when(block < end, [&] {
        code.when(eq(sparse.channelOf(code, block), channel), [&] {
          code.assign(weight, sparse.weightsOf(code, block, column % panel() + laneIndex(lanes_)));
          code.assign(next, block + 1);
        });
      });
      for (int64_t step = 0; step < run_; ++step) {
        const Expr x = ports_.load(code, 0, withDim(outputAt(piece, step), channelAxis_, channel));
        code.assign(piece.sums[step], fma(x, code.read(weight), code.read(piece.sums[step])));
      }
    });
  }

  void sumOverWindow(LoopBuilder& code, const Piece& piece) {
    const Window window = Window::of(node_);
    const Shape& input = node_.inputs[0]->shape();
    const Expr channels = input[1] / groups_;
    code.loop("tap", window.taps(), [&](Expr tap) {
      const Exprs along = unflatten(tap, toShape(window.filter));
      std::vector<Exprs> sources;
      Exprs insides;
      for (int64_t step = 0; step < run_; ++step) {
        Exprs& source = sources.emplace_back(outputAt(piece, step));
        Expr inside = product(input) > 0;
        for (int axis = 2; axis < std::ssize(input); ++axis) {
          const Expr position = window.source(axis - 2, source[axis], along[axis - 2]);
          inside = inside && position >= 0 && position < input[axis];
          source[axis] = code.let("source", clamp(position, 0, max(input[axis] - 1, 0)));
        }
        insides.push_back(code.let("inside", inside));
      }
      // A sum for each tap keeps the rounding of a long one small.
      std::vector<Register> partial;
      for (int64_t step = 0; step < run_; ++step)
        partial.push_back(code.declare("partial", constant(dtype_, 0), lanes_));
      code.loop("channel", channels, [&](Expr channel) {
        const Exprs place = {tap, channel, piece.corner[1]};
        const Expr weight = code.let("weight", weights_.at(code, place, piece.hasColumn));
        const Expr isReal = weights_.isReal(code, place, piece.hasColumn);
        for (int64_t step = 0; step < run_; ++step) {
          const Expr x = ports_.load(code, 0, withDim(sources[step], 1, piece.group * channels + channel),
                                     product(input) > 0);
          code.assign(partial[step], fma(select(isReal, x, 0), weight, code.read(partial[step])));
        }
      });
      for (int64_t step = 0; step < run_; ++step)
        code.assign(piece.sums[step],
                    code.read(piece.sums[step]) + select(insides[step], code.read(partial[step]), 0));
    });
  }

  Kernel& kernel_;
  Ports& ports_;
  const Node& node_;
  const PlainWeights weights_;
  const int lanes_;
  const bool isSparse_;
  const DType dtype_;
  const int64_t channelAxis_, runAxis_, groups_;
  const Expr columns_;  ///< Of one group.
  Shape pieces_;
  int64_t run_ = 1;
};

}  // namespace

void emitSumsInRegisters(Kernel& kernel, LoopBuilder& code, const Kernel::Stage& stage) {
  PlainProduct(kernel).emit(code, stage);
}

}  // namespace kiln
