// Direct conv on tensor cores that fetches each input once, where the implicit GEMM fetches it for every tap.
//
// A block's rows are a patch of neighbouring outputs. For `tile_k` channels at a time, it stages the patch's
// inputs with the halo that the filter needs around them. Each tap is then the same slice of shared memory,
// seen from another corner, and only the weights stream past: a row of the filter in each step.
#include <algorithm>
#include <set>
#include <utility>

#include "backends/gpu/intrinsics.h"
#include "backends/gpu/schedules/gemm_implementation.h"
#include "backends/gpu/schedules/matrix_operand.h"
#include "backends/gpu/schedules/moments.h"
#include "backends/gpu/schedules/multiplier.h"
#include "lib/kernel/conv_shape.h"
#include "lib/kernel/knobs.h"

namespace kiln::gpu {
namespace {

/// The outputs of a block, and the cells of shared memory that hold their inputs.
///
/// `ldmatrix` meets no bank conflict if its eight rows are neighbouring cells. So a patch is at least eight
/// outputs wide, and along that axis the cells are sorted by their phase of the stride.
class Patch {
 public:
  /// Of the patches of `outputs`, the one that covers the conv in the fewest, and then with the fewest cells.
  static Patch bestFor(const ConvShape& conv, int64_t outputs) {
    constexpr int64_t kLeastWidth = 8;
    Ints narrowest(conv.window.rank(), 1);
    narrowest.back() = kLeastWidth;
    std::set<Ints> shapes = {narrowest};
    for (int64_t size = kLeastWidth; size < outputs; size *= 2) {
      for (const Ints& smaller : std::exchange(shapes, {})) {
        for (size_t axis = 0; axis < smaller.size(); ++axis) {
          Ints doubled = smaller;
          doubled[axis] *= 2;
          shapes.insert(doubled);
        }
      }
    }
    return {conv, std::ranges::min(shapes, {}, [&](const Ints& shape) { return Patch(conv, shape).size(); })};
  }

  Patch(const ConvShape& conv, const Ints& outputs)
      : window_(conv.window), outputs_(toShape(outputs)), grid_(conv.positions) {
    for (int axis = 0; axis < window_.rank(); ++axis) {
      grid_[axis + 1] = ceilDiv(grid_[axis + 1], outputs[axis]);
      spans_.push_back((outputs[axis] - 1) * window_.strides[axis] +
                       (window_.filter[axis] - 1) * window_.dilations[axis] + 1);
    }
    cells_ = joined(leadingDims(spans_, 1), {phases(), ceilDiv(spans_.back(), phases())});
  }

  /// The patches along the batch and each spatial axis.
  const Shape& grid() const { return grid_; }
  Halo size() const { return {typicalValue(product(grid_)), product(cells_).value()}; }

  /// Among the conv's `positions`, that of one of a patch's outputs.
  Exprs positionOf(const Exprs& patch, Expr row) const {
    Exprs position = joined({patch[0]}, unflatten(row, outputs_));
    for (int axis = 0; axis < window_.rank(); ++axis)
      position[axis + 1] = patch[axis + 1] * outputs_[axis] + position[axis + 1];
    return position;
  }

  /// The spatial index of the input that a cell holds, and whether any output reads it.
  std::pair<Exprs, Expr> sourceOf(const Exprs& patch, Expr cell) const {
    const Exprs parts = unflatten(cell, cells_);
    Exprs index = joined(leadingDims(parts, 2), {parts.back() * phases() + parts.end()[-2]});
    const Expr isRead = cell < product(cells_) && index.back() < spans_.back();
    for (int axis = 0; axis < window_.rank(); ++axis)
      index[axis] = window_.source(axis, patch[axis + 1] * outputs_[axis], 0) + index[axis];
    return {index, isRead};
  }

  /// An output's cell for a tap is the sum of these two.
  Expr cellOfRow(Expr row) const { return cellAt(unflatten(row, outputs_), window_.strides); }
  Expr cellOfTap(const Exprs& tap) const { return cellAt(tap, window_.dilations); }

 private:
  int64_t phases() const { return window_.strides.back(); }

  Expr cellAt(Exprs index, const Ints& steps) const {
    for (size_t axis = 0; axis < index.size(); ++axis) index[axis] = index[axis] * steps[axis];
    return flatten(joined(leadingDims(index, 1), {index.back() % phases(), index.back() / phases()}), cells_);
  }

  Window window_;
  Shape outputs_, grid_, spans_, cells_;
};

/// The work of one block. Its steps run through the rows of the filter, for one chunk of channels after
/// another.
class PatchProgram {
 public:
  PatchProgram(Kernel& kernel, const Patch& patch, const GemmTiling& tiling, LoopBuilder& code, Expr thread,
               const TilePlace& place)
      : kernel_(kernel),
        conv_(kernel.node),
        patch_(patch),
        tiling_(tiling),
        code_(code),
        thread_(thread),
        place_(place),
        at_(splitCounter(code, place.m / tiling.tileM, patch.grid(),
                         std::vector<std::string>(patch.grid().size(), "patch"))),
        width_(conv_.window.filter.back()),
        filterRows_(conv_.window.taps() / width_),
        chunks_(divideUp(divideUp(conv_.inPerGroup, tiling.tileK), tiling.splitK)),
        halo_(code.allocate("halo", tiling.arithmetic.staged, Scope::Shared,
                            patch.size().cells * tiling.pitchA())) {}

  void accumulate(Multiplier& sums) {
    const int64_t ahead = tiling_.stages - 1;
    GemmTiling rowTiling = tiling_;
    rowTiling.tileK *= width_;
    const GemmOperand operand = weightsInOrderOfUse();
    const int64_t steps = chunks_ * filterRows_;
    Stager weights(
        code_, thread_, rowTiling, kernel_.target,
        {"weights", operand, place_.batch, place_.n, conv_.outPerGroup, steps * rowTiling.tileK, false});
    const auto fetch = [&](Expr step) {
      weights.fetch(step, step * rowTiling.tileK, step < steps);
      commitCopies(code_);
    };
    code_.comment("Fill the pipeline of weights.");
    for (int64_t step = 0; step < ahead; ++step) {
      fetch(step);
      weights.storeFetched();
    }
    code_.loop("chunk", chunks_, [&](Expr chunk) {
      if (chunks_ > 1) code_.barrier();
      stageHalo(firstChannelOf(chunk));
      commitCopies(code_);
      awaitCopies(code_, 0);
      code_.loop("filter_row", filterRows_, [&](Expr row) {
        const Expr step = chunk * filterRows_ + row;
        awaitCopies(code_, ahead - 1);
        code_.barrier();
        fetch(step + ahead);
        multiplyRow(sums, row, weights.slice(step));
        weights.storeFetched();
      });
    });
    awaitCopies(code_, 0);
  }

 private:
  Expr firstChannelOf(Expr chunk) const { return (place_.split * chunks_ + chunk) * tiling_.tileK; }

  /// Its k runs over this block's chunks, within each over the taps, and within each over the channels.
  GemmOperand weightsInOrderOfUse() const {
    GemmOperand operand = panelsOfWeights(
        kernel_, tiling_.arithmetic,
        [](Expr group, Expr panel, Expr k, Expr column) { return Exprs{group, panel, k, column}; });
    operand.load = [this, packed = operand.load](LoopBuilder& code, Expr group, Expr n, Expr k, Expr lane,
                                                 Expr mask) {
      const Expr tap = k / tiling_.tileK % conv_.window.taps();
      const Expr channel = firstChannelOf(k / tiling_.tileK / conv_.window.taps()) + k % tiling_.tileK;
      if (chunks_ * tiling_.splitK * tiling_.tileK != conv_.inPerGroup)
        mask = mask && channel < conv_.inPerGroup;
      return packed(code, group, n, tap * conv_.inPerGroup + channel, lane, mask);
    };
    return operand;
  }

  void stageHalo(Expr firstChannel) {
    constexpr int64_t kLoadsInFlight = 4;
    const int lanes = static_cast<int>(tiling_.arithmetic.chunk());
    const int64_t piecesPerCell = tiling_.tileK / lanes, cells = patch_.size().cells;
    const int64_t trips = divideUp(roundUp(cells, 8).value() * piecesPerCell, tiling_.threads());
    const int64_t batches = divideUp(trips, kLoadsInFlight), tripsPerBatch = divideUp(trips, batches);
    code_.comment("Stage the patch with its halo.");
    code_.loop("batch", batches, [&](Expr batch) {
      PieceMover mover(code_, tiling_.arithmetic, halo_);
      for (int64_t trip = 0; trip < tripsPerBatch; ++trip) {
        const Expr piece = (batch * tripsPerBatch + trip) * tiling_.threads() + thread_;
        const Expr cell = code_.let(
            "cell", spreadOverBanks(piece / piecesPerCell, piecesPerCell, tiling_.pitchA() / lanes));
        const Expr within = piece % piecesPerCell * lanes;
        mover.fetch(cell * tiling_.pitchA() + within + laneIndex(lanes), cell < cells, true,
                    [&] { return loadCell(cell, firstChannel + within, lanes); });
      }
      mover.storeFetched();
    });
  }

  Expr loadCell(Expr cell, Expr channel, int lanes) {
    auto [source, mask] = patch_.sourceOf(at_, cell);
    for (size_t axis = 0; axis < source.size(); ++axis)
      mask = mask && source[axis] >= 0 && source[axis] < conv_.input[axis + 2];
    const Exprs index =
        joined({at_[0], place_.batch * conv_.inPerGroup + channel + laneIndex(lanes)}, source);
    return kernel_.ports.load(code_, 0, index, mask && channel < conv_.inPerGroup);
  }

  void multiplyRow(Multiplier& sums, Expr row, const Slice& weights) {
    const Exprs outerTap = unflatten(row, leadingDims(toShape(conv_.window.filter), 1));
    for (int64_t tap = 0; tap < width_; ++tap) {
      const Slice inputs{halo_, patch_.cellOfTap(joined(outerTap, {tap})) * tiling_.pitchA(),
                         tiling_.pitchA(), [this](Expr output) { return patch_.cellOfRow(output); }};
      sums.multiply(inputs, {weights.buffer, weights.at(tap * tiling_.tileK, 0), weights.pitch});
    }
  }

  Kernel& kernel_;
  const ConvShape conv_;
  const Patch& patch_;
  const GemmTiling& tiling_;
  LoopBuilder& code_;
  Expr thread_;
  TilePlace place_;
  Exprs at_;
  int64_t width_, filterRows_, chunks_;
  Buffer halo_;
};

class HaloConv : public GemmImplementation {
 public:
  explicit HaloConv(std::string name) : GemmImplementation(std::move(name), "conv", Engine::TensorCores) {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (!ConvShape::isKnown(node)) return "the number of channels is not fixed";
    if (std::string reason = Arithmetic::refusal(engine_, node, target); !reason.empty()) return reason;
    const ConvShape conv(node);
    if (conv.window.taps() == 1) return "a filter of one tap has no halo";
    if (conv.inPerGroup % arithmeticOf(node, target).chunk() != 0)
      return "the input channels are no multiple of 16 bytes";
    return configs(node, target).empty() ? "the halo does not fit in shared memory" : "";
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Val weight = arithmeticOf(node, target).narrow(g.wrap(node.inputs[1]));
    return withWeight("packed_conv", node,
                      ops::packConvWeight(weight, node.integer("groups"), node.choice.config.at("tile_n")));
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    return input == 0 ? std::optional(channelsLast(node).order) : std::nullopt;
  }
  Layout outputLayout(const Node& node) const override { return channelsLast(node); }
  Prologue prologue(const Node&, int input) const override {
    return input == 0 ? Prologue::Movement : Prologue::Views;
  }
  bool gathersMoments(const Node& node) const override { return canGatherMoments(node); }

  void schedule(Kernel& kernel) const override {
    const ConvShape conv(kernel.node);
    const GemmTiling tiling(kernel.node.choice.config, arithmeticOf(kernel.node, kernel.target));
    const Patch patch = Patch::bestFor(conv, tiling.tileM);
    const auto store = [&](LoopBuilder& code, Expr group, Expr row, Expr channel, Expr value, Expr mask) {
      const Exprs position =
          patch.positionOf(unflatten(row / tiling.tileM, patch.grid()), row % tiling.tileM);
      for (size_t axis = 1; axis < position.size(); ++axis)
        mask = mask && position[axis] < conv.positions[axis];
      return Stored{kernel.ports.store(code, conv.outputAt(group, position, channel), value, mask), mask};
    };
    scheduleTiles(kernel, {conv.groups, product(patch.grid()) * tiling.tileM, conv.outPerGroup, store},
                  tiling, [&](LoopBuilder& code, Expr thread, const TilePlace& tile, Multiplier& sums) {
                    PatchProgram(kernel, patch, tiling, code, thread, tile).accumulate(sums);
                  });
  }

 private:
  GemmProblem problemOf(const Node& node, const Target& target) const override {
    const ConvShape conv(node);
    const Arithmetic arithmetic = arithmeticOf(node, target);
    GemmProblem problem{conv.groups, typicalValue(conv.rows()), conv.outPerGroup,   conv.inPerGroup,
                        arithmetic,  trafficOf(node, target),   arithmetic.chunk(), arithmetic.chunk()};
    problem.tapsPerStep = conv.window.filter.back();
    problem.stepsPerSlice = conv.window.taps() / problem.tapsPerStep;
    for (const int64_t rows : kTileSizes) problem.halos[rows] = Patch::bestFor(conv, rows).size();
    return problem;
  }
};

}  // namespace

std::unique_ptr<Implementation> haloConv(std::string name) {
  return std::make_unique<HaloConv>(std::move(name));
}

}  // namespace kiln::gpu
