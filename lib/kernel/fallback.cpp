// A piece of the plain product is a few neighbouring positions by one vector of output channels, so that each
// weight that is fetched or recovered serves several sums.
#include "lib/kernel/fallback.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "lib/graph/fallback_operands.h"
#include "lib/kernel/conv_shape.h"
#include "lib/kernel/sparse.h"

namespace kiln {
namespace {

class PlainProduct {
 public:
  explicit PlainProduct(Kernel& kernel)
      : kernel_(kernel),
        ports_(kernel.ports),
        node_(kernel.node),
        first_(ownOperandCount(node_)),
        isSparse_(node_.is("sparse_product")),
        dtype_(computeType(node_.output()->dtype())),
        channelAxis_(isSparse_ ? node_.integer("channel_axis") : 1),
        runAxis_(node_.output()->rank() - (channelAxis_ + 1 == node_.output()->rank() ? 2 : 1)),
        groups_(isSparse_ ? 1 : node_.integer("groups")),
        columns_(node_.output()->shape()[channelAxis_] / groups_),
        pieces_(node_.output()->shape()) {
    const Target& target = kernel.target;
    // As many sums as a CPU has registers for, and too few to decide how many a GPU's thread needs.
    const int64_t longestRun = target.device == Device::Cpu && !target.cpu.isBareMetal() ? 8 : 2;
    run_ = std::clamp<int64_t>(pieces_[runAxis_]->range.max, 1, longestRun);
    if (target.device == Device::Cpu) lanes_ = std::max(target.cpu.vectorBytes / bytesOf(dtype_), 1);
    if (isSparse_ || isRecovered()) lanes_ = std::gcd(lanes_, static_cast<int>(panel()));
    pieces_[runAxis_] = ceilDiv(pieces_[runAxis_], run_);
    pieces_[channelAxis_] = groups_ * ceilDiv(columns_, lanes_);
  }

  /// Shares the pieces among a stage's threads. On a GPU, neighbouring threads take neighbouring channels.
  void emit(LoopBuilder& code, const Kernel::Stage& stage) {
    const Function& function = stage.function;
    const Expr count = product(pieces_);
    const Expr each =
        kernel_.parameter("pieces", ceilDiv(count, max(stage.blocks, 1) * function.threadsPerBlock));
    Ints order = firstAxes(std::ssize(pieces_));
    std::rotate(order.begin() + channelAxis_, order.begin() + channelAxis_ + 1, order.end());
    code.comment("the alarm is raised: compute plain sums");
    code.loop("turn", each, [&](Expr turn) {
      const Expr number = (function.block * each + turn) * function.threadsPerBlock + function.thread;
      code.when(number < count, [&] {
        Exprs piece = permuted(unflatten(number, permuted(pieces_, order)), inversePermutation(order));
        for (size_t axis = 0; axis < piece.size(); ++axis) {
          if (pieces_[axis] == 1) continue;
          const Expr counter = makeCounter("piece", pieces_[axis]);
          code.emit(stmt::Let{counter, std::exchange(piece[axis], counter)});
        }
        emitPiece(code, piece);
      });
    });
  }

 private:
  struct Piece {
    Exprs corner;  ///< An index of the output, with lanes along its channels.
    Expr group, hasColumn;
    std::vector<Register> sums;
  };

  bool isRecovered() const { return std::ssize(node_.inputs) > first_ + kTermFactors; }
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
        const Expr weight = code.let("weight", weightAt(code, place, piece.hasColumn));
        const Expr isReal = load(code, kTapMask, place, piece.hasColumn);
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

  Expr load(LoopBuilder& code, FallbackOperand operand, const Exprs& index, Expr mask = true) {
    const int input = first_ + operand;
    return ports_.operands(code)->load(input, broadcastIndex(index, node_.inputs[input]->shape()), mask);
  }

  /// `place` is the tap, the channel and the output.
  Expr weightAt(LoopBuilder& code, const Exprs& place, Expr hasColumn) {
    if (!isRecovered()) return load(code, kPlainWeight, place, hasColumn);
    const auto number = [&](FallbackOperand table, const Exprs& index) {
      return cast(DType::Index, load(code, table, index));
    };
    const Expr column = place[2] - laneIndex(lanes_), first = number(kFirstTerms, {place[0]});
    const Register sum = code.declare("recovered", constant(dtype_, 0), lanes_);
    const Register size = code.declare("size", constant(dtype_, 0), lanes_);
    code.loop("term", max(number(kFirstTerms, {place[0] + 1}) - first, 0), [&](Expr i) {
      const Exprs point = {column / panel(), number(kTermPlaces, {first + i, 0}),
                           number(kTermPlaces, {first + i, 1}) + place[1],
                           column % panel() + laneIndex(lanes_)};
      const Expr term = load(code, kTermFactors, {first + i}) * ports_.load(code, 1, point);
      code.assign(sum, code.read(sum) + term);
      code.assign(size, code.read(size) + apply(Op::Abs, {term}));
    });
    // What is left within the rounding of the terms was a zero, which no outlier may get past.
    constexpr double kRounding = 0x1p-22;
    const Expr weight = code.read(sum);
    return select(apply(Op::Abs, {weight}) < code.read(size) * kRounding, 0, weight);
  }

  Kernel& kernel_;
  Ports& ports_;
  const Node& node_;
  const int first_;  ///< Of the fallback operands.
  const bool isSparse_;
  const DType dtype_;
  const int64_t channelAxis_, runAxis_, groups_;
  const Expr columns_;  ///< Of one group.
  Shape pieces_;
  int64_t run_ = 1;
  int lanes_ = 1;
};

bool hasBarrier(const Block& block) {
  bool found = false;
  walk(block, [&](const Stmt& statement) { found |= std::holds_alternative<stmt::Barrier>(statement); });
  return found;
}

void maskGlobalStores(Block& block, Expr mask) {
  for (Stmt& statement : block) {
    for (Block* nested : nestedBlocksOf(statement)) maskGlobalStores(*nested, mask);
    auto* store = std::get_if<stmt::Store>(&statement);
    if (store != nullptr && store->to.buffer->scope == Scope::Global) store->to.mask = store->to.mask && mask;
  }
}

}  // namespace

void addFallback(Kernel& kernel) {
  if (!isGuarded(kernel.node)) return;
  const auto widest = std::ranges::max_element(kernel.stages, {}, [](const Kernel::Stage& stage) {
    return typicalValue(stage.blocks) * stage.function.threadsPerBlock;
  });
  for (Kernel::Stage& stage : kernel.stages) {
    LoopBuilder code;
    const Expr isRaised = kernel.ports.load(code, ownOperandCount(kernel.node) + kAlarm, {});
    Block plain = code.collect([&] {
      if (&stage == &*widest) code.when(eq(kernel.round, 0), [&] { PlainProduct(kernel).emit(code, stage); });
    });
    Block fast = std::move(stage.function.body);
    // PoCL miscompiles barriers within a branch. So such a stage always runs, and only its stores depend on
    // the alarm.
    if (kernel.target.device == Device::OpenCl && hasBarrier(fast)) {
      maskGlobalStores(fast, !isRaised);
      for (Stmt& statement : std::exchange(fast, {})) code.emit(std::move(statement));
    }
    code.emit(stmt::If{!isRaised, std::move(fast), std::move(plain)});
    stage.function.body = code.finish();
  }
}

}  // namespace kiln
