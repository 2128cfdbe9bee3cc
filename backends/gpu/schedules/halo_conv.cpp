// Direct conv on tensor cores that fetches each input once, where the implicit GEMM fetches it for every tap.
//
// A block's rows are a patch of neighbouring outputs. For `tile_k` channels at a time, it stages the patch's
// inputs with the halo that the filter needs around them. Each tap is then the same slice of shared memory,
// seen from another corner, and only the weights stream past. A step takes the taps along the first axis, and
// a warp's fragments lie along that axis too, so each fragment of inputs is loaded once for all of those
// taps. Where there is room, the next channels' halo arrives meanwhile.
#include <algorithm>
#include <set>
#include <utility>

#include "backends/gpu/schedules/fragments.h"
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
  Halo size() const { return {typicalValue(product(grid_)), product(cells_).value(), outputs_[0].value()}; }

  /// Among the conv's `positions`, that of one of a patch's outputs.
  Exprs positionOf(const Exprs& patch, Expr row) const {
    Exprs position = joined({patch[0]}, outputAt(row));
    for (int axis = 0; axis < window_.rank(); ++axis)
      position[axis + 1] = patch[axis + 1] * outputs_[axis] + position[axis + 1];
    return position;
  }

  /// The cells lie in layers, each of which has so many spots.
  int64_t layers() const { return cells_[0].value(); }
  int64_t spots() const { return size().cells / layers(); }

  /// The spatial index of the input that a cell holds, and whether any output reads it.
  std::pair<Exprs, Expr> sourceOf(const Exprs& patch, Expr layer, Expr spot) const {
    const Exprs parts = joined({layer}, unflatten(spot, {cells_.begin() + 1, cells_.end()}));
    Exprs index = joined(leadingDims(parts, 2), {parts.back() * phases() + parts.end()[-2]});
    const Expr isRead = phases() == 1 || index.back() < spans_.back();
    for (int axis = 0; axis < window_.rank(); ++axis)
      index[axis] = window_.source(axis, patch[axis + 1] * outputs_[axis], 0) + index[axis];
    return {index, isRead};
  }

  /// An output's cell for a tap is the sum of these two.
  Expr cellOfRow(Expr row) const { return cellAt(outputAt(row), window_.strides); }
  Expr cellOfTap(const Exprs& tap) const { return cellAt(tap, window_.dilations); }

 private:
  /// Rows fill a fragment across the first axis, and then go along it.
  Exprs outputAt(Expr row) const {
    const Shape across(outputs_.begin() + 1, outputs_.end());
    const int64_t spots = product(across).value(), together = std::min(spots, kFragmentRows);
    const Exprs parts = unflatten(row, {spots / together, outputs_[0], together});
    return joined({parts[1]}, unflatten(parts[0] * together + parts[2], across));
  }

  int64_t phases() const { return window_.strides.back(); }

  Expr cellAt(Exprs index, const Ints& steps) const {
    for (size_t axis = 0; axis < index.size(); ++axis) index[axis] = index[axis] * steps[axis];
    return flatten(joined(leadingDims(index, 1), {index.back() % phases(), index.back() / phases()}), cells_);
  }

  Window window_;
  Shape outputs_, grid_, spans_, cells_;
};

/// The axis whose taps make a step: the first that has several.
int axisOfStep(const Window& window) {
  return static_cast<int>(std::ranges::find_if(window.filter, [](int64_t taps) { return taps > 1; }) -
                          window.filter.begin());
}

/// The work of one block. Its steps run through the filter, for one chunk of channels after another.
class PatchProgram {
 public:
  PatchProgram(Kernel& kernel, const Patch& patch, const GemmTiling& tiling, int64_t halos, LoopBuilder& code,
               Expr thread, const TilePlace& place)
      : kernel_(kernel),
        conv_(kernel.node),
        patch_(patch),
        tiling_(tiling),
        code_(code),
        thread_(thread),
        place_(place),
        at_(splitCounter(code, place.m / tiling.tileM, patch.grid(),
                         std::vector<std::string>(patch.grid().size(), "patch"))),
        axis_(axisOfStep(conv_.window)),
        tapsPerStep_(conv_.window.filter[axis_]),
        stepsPerChunk_(conv_.window.taps() / tapsPerStep_),
        chunks_(divideUp(divideUp(conv_.inPerGroup, tiling.tileK), tiling.splitK)),
        halos_(halos),
        haloSize_(patch.size().cells * tiling.pitchA()),
        halo_(code, tiling.arithmetic,
              code.allocate("halo", tiling.arithmetic.staged, Scope::Shared, halos * haloSize_), true),
        isCopied_(isCopied()),
        teams_(bestTeams()) {}

  void accumulate(Multiplier& sums) {
    const int64_t ahead = tiling_.stages - 1, steps = chunks_ * stepsPerChunk_;
    GemmTiling stepTiling = tiling_;
    stepTiling.tileK *= tapsPerStep_;
    stepTiling.chunksOfWarp *= tapsPerStep_;
    GemmOperand operand = weightsOf(0);
    Stager weights(code_, thread_, stepTiling, kernel_.target,
                   {"weights", operand, place_.batch, place_.n, conv_.outPerGroup, stepTiling.tileK, false});
    const auto fetch = [&](Expr step) {
      operand = weightsOf(step);
      weights.fetch(step, 0, step < steps);
      commitCopies(code_);
    };
    code_.comment("Fill the pipeline of weights.");
    for (int64_t step = 0; step < ahead; ++step) {
      fetch(step);
      weights.storeFetched();
    }
    const auto multiplyChunk = [&](Expr chunk, bool stagesNext) {
      const int64_t tripsPerStep = stagesNext ? divideUp(trips(teams_), stagingSteps()) : 0;
      code_.loop("step", stepsPerChunk_, [&](Expr within) {
        const Expr step = chunk * stepsPerChunk_ + within;
        awaitCopies(code_, ahead - 1);
        code_.barrier();
        for (int64_t trip = 0; trip < tripsPerStep; ++trip)
          fetchHalo(chunk + 1, within * tripsPerStep + trip);
        fetch(step + ahead);
        sums.multiply(termsOf(chunk, within, weights.slice(step)));
        weights.storeFetched();
        halo_.storeFetched();
      });
    };
    if (halos_ > 1) {
      stageHalo(0);
      code_.loop("chunk", chunks_ - 1, [&](Expr chunk) { multiplyChunk(chunk, true); });
      multiplyChunk(chunks_ - 1, false);
    } else {
      code_.loop("chunk", chunks_, [&](Expr chunk) {
        if (chunks_ > 1) code_.barrier();
        stageHalo(chunk);
        multiplyChunk(chunk, false);
      });
    }
    awaitCopies(code_, 0);
  }

 private:
  Expr firstChannelOf(Expr chunk) const { return (place_.split * chunks_ + chunk) * tiling_.tileK; }

  Exprs tapOf(Expr step, Expr along) const {
    return withDim(unflatten(step, withDim(toShape(conv_.window.filter), axis_, 1)), axis_, along);
  }

  /// Its k runs over the step's taps, and within each over the chunk's channels.
  GemmOperand weightsOf(Expr step) const {
    GemmOperand operand = panelsOfWeights(
        kernel_, tiling_.arithmetic,
        [](Expr group, Expr panel, Expr k, Expr column) { return Exprs{group, panel, k, column}; });
    operand.load = [this, step, packed = operand.load](LoopBuilder& code, Expr group, Expr n, Expr k,
                                                       Expr lane, Expr mask) {
      const Expr tap = flatten(tapOf(step % stepsPerChunk_, k / tiling_.tileK), toShape(conv_.window.filter));
      const Expr channel = firstChannelOf(step / stepsPerChunk_) + k % tiling_.tileK;
      if (chunks_ * tiling_.splitK * tiling_.tileK != conv_.inPerGroup)
        mask = mask && channel < conv_.inPerGroup;
      return packed(code, group, n, tap * conv_.inPerGroup + channel, lane, mask);
    };
    return operand;
  }

  int lanes() const { return static_cast<int>(tiling_.arithmetic.chunk()); }
  int64_t piecesPerCell() const { return tiling_.tileK / lanes(); }
  // A copy that starts in a later step may still be on its way when the next chunk begins.
  int64_t stagingSteps() const { return stepsPerChunk_ - tiling_.stages + 2; }

  /// In a trip, a thread finds one piece of one spot, and takes it from several layers, which shares the
  /// index arithmetic. Each of `teams` takes other layers.
  int64_t piecesPerLayer() const { return divideUp(patch_.spots(), 8) * 8 * piecesPerCell(); }
  int64_t trips(int64_t teams) const { return divideUp(teams * piecesPerLayer(), tiling_.threads()); }

  bool isCopied() {
    const auto load = [&] { return loadCell(0, makeCounter("spot", patch_.spots()), firstChannelOf(0)); };
    return halo_.asPlainCopy(load).has_value();
  }

  int64_t bestTeams() const {
    // Instructions, from the machine code for sm_90: to find a spot, and to move a piece.
    const int64_t finding = 40, moving = isCopied_ ? 8 : 50;
    // Unless it is copied, a piece on its way holds four registers, beside the sums and a step's fragments.
    const int64_t mostInFlight = isCopied_    ? INT64_MAX
                                 : halos_ > 1 ? divideUp(trips(patch_.layers()), stagingSteps()) + 1
                                              : 6;
    std::pair<int64_t, int64_t> best = {INT64_MAX, patch_.layers()};
    for (int64_t teams = 1; teams <= patch_.layers(); ++teams) {
      const int64_t each = patch_.layers() / teams;
      const int64_t together = halos_ > 1 ? divideUp(trips(teams), stagingSteps()) : 1;
      const int64_t made = halos_ > 1 ? together * stepsPerChunk_ : trips(teams);
      if (patch_.layers() % teams == 0 && each * together <= mostInFlight)
        best = std::min(best, {made * (finding + each * moving), teams});
    }
    return best.second;
  }

  void fetchHalo(Expr chunk, Expr trip) {
    const Expr item = trip * tiling_.threads() + thread_, piece = item % piecesPerLayer();
    const Expr spot = code_.let(
        "spot", spreadOverBanks(piece / piecesPerCell(), piecesPerCell(), tiling_.pitchA() / lanes()));
    const Expr team = teams_ == 1 ? 0 : code_.let("team", item / piecesPerLayer());
    const Expr within = item % piecesPerCell() * lanes();
    const auto fetchLayers = [&](Expr exists) {
      const int64_t each = patch_.layers() / teams_;
      for (int64_t i = 0; i < each; ++i) {
        const Expr layer = team * each + i, cell = layer * patch_.spots() + spot;
        halo_.fetch(chunk % halos_ * haloSize_ + cell * tiling_.pitchA() + within + laneIndex(lanes()),
                    exists, true,
                    [&] { return loadCell(layer, spot, firstChannelOf(chunk) + within, exists); });
      }
    };
    const Expr exists = item < teams_ * piecesPerLayer() && spot < patch_.spots();
    isCopied_ ? code_.when(exists, [&] { fetchLayers(true); }) : fetchLayers(exists);
  }

  void stageHalo(Expr chunk) {
    // The sums are not live yet in the first chunk, so their registers can hold loads.
    const int64_t inFlight = chunk == 0 ? 12 : 6, each = patch_.layers() / teams_;
    const int64_t batches = divideUp(trips(teams_), std::max<int64_t>(inFlight / each, 1));
    const int64_t tripsPerBatch = divideUp(trips(teams_), batches);
    code_.comment("Stage the patch with its halo.");
    code_.loop("batch", batches, [&](Expr batch) {
      for (int64_t trip = 0; trip < tripsPerBatch; ++trip) fetchHalo(chunk, batch * tripsPerBatch + trip);
      halo_.storeFetched();
    });
    commitCopies(code_);
    awaitCopies(code_, 0);
  }

  Expr loadCell(Expr layer, Expr spot, Expr channel, Expr exists = true) {
    auto [source, mask] = patch_.sourceOf(at_, layer, spot);
    for (size_t axis = 0; axis < source.size(); ++axis)
      mask = mask && source[axis] >= 0 && source[axis] < conv_.input[axis + 2];
    const Exprs index =
        joined({at_[0], place_.batch * conv_.inPerGroup + channel + laneIndex(lanes())}, source);
    return kernel_.ports.load(code_, 0, index, exists && mask && channel < conv_.inPerGroup);
  }

  std::vector<Multiplier::Term> termsOf(Expr chunk, Expr step, const Slice& weights) const {
    std::vector<Multiplier::Term> terms;
    for (int64_t tap = 0; tap < tapsPerStep_; ++tap) {
      const Expr start = chunk % halos_ * haloSize_ + patch_.cellOfTap(tapOf(step, tap)) * tiling_.pitchA();
      terms.push_back(
          {{halo_.buffer(), start, tiling_.pitchA(), [this](Expr row) { return patch_.cellOfRow(row); }},
           {weights.buffer, weights.at(tap * tiling_.tileK, 0), weights.pitch}});
    }
    return terms;
  }

  Kernel& kernel_;
  const ConvShape conv_;
  const Patch& patch_;
  const GemmTiling& tiling_;
  LoopBuilder& code_;
  Expr thread_;
  TilePlace place_;
  Exprs at_;
  int axis_;
  int64_t tapsPerStep_, stepsPerChunk_, chunks_, halos_, haloSize_;
  PieceMover halo_;
  bool isCopied_;  ///< Whether the halo goes straight to shared memory, and through no register.
  int64_t teams_;
};

class HaloConv : public GemmConv {
 public:
  HaloConv(std::string name, const Target& target)
      : GemmConv(std::move(name), "conv", Engine::TensorCores, target) {}

  std::string refusal(const Node& node, const Target& target) const override {
    if (std::string reason = GemmConv::refusal(node, target); !reason.empty()) return reason;
    const ConvShape conv(node);
    if (conv.window.taps() == 1) return "a filter of one tap has no halo";
    if (conv.inPerGroup % arithmeticOf(node, target).chunk() != 0)
      return "the input channels are no multiple of 16 bytes";
    return configs(node, target).empty() ? "the halo does not fit in shared memory" : "";
  }

  Val alter(GraphBuilder& g, const Node& node, const Target& target) const override {
    const Val panels =
        ops::packConvWeight(g.wrap(node.inputs[1]), node.integer("groups"), node.choice.config.at("tile_n"));
    return withPanels("packed_conv", node, panels, target);
  }

  std::optional<Ints> inputOrder(const Node& node, int input) const override {
    return input == 0 ? std::optional(channelsLast(node).order) : std::nullopt;
  }
  Prologue prologue(const Node& node, int input) const override {
    return input == 0 && gainsByPrologue(node) ? Prologue::Movement : Prologue::Views;
  }
  bool gathersMoments(const Node& node) const override { return canGatherMoments(node); }

  void schedule(Kernel& kernel) const override {
    const ConvShape conv(kernel.node);
    GemmTiling tiling(kernel.node.choice.config, arithmeticOf(kernel.node, kernel.target));
    tiling.isANarrowed = tiling.isBPrepared = true;
    const int64_t halos = halosOf(problemOf(kernel.node, kernel.target), tiling, kernel.target);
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
                    PatchProgram(kernel, patch, tiling, halos, code, thread, tile).accumulate(sums);
                  });
  }

 private:
  GemmProblem problemOf(const Node& node, const Target& target) const override {
    const ConvShape conv(node);
    const Arithmetic arithmetic = arithmeticOf(node, target);
    GemmProblem problem{conv.groups, typicalValue(conv.rows()), conv.outPerGroup,   conv.inPerGroup,
                        arithmetic,  trafficOf(node, target),   arithmetic.chunk(), arithmetic.chunk()};
    const int axis = axisOfStep(conv.window);
    problem.tapsPerStep = conv.window.filter[axis];
    problem.sharesRows = axis == 0 && conv.window.strides[0] == 1 && conv.window.dilations[0] == 1;
    problem.prologueInstructions = prologueInstructions(node);
    problem.stepsPerSlice = conv.window.taps() / problem.tapsPerStep;
    for (const int64_t rows : kTileSizes) problem.halos[rows] = Patch::bestFor(conv, rows).size();
    return problem;
  }
};

}  // namespace

std::unique_ptr<Implementation> haloConv(std::string name, const Target& target) {
  return std::make_unique<HaloConv>(std::move(name), target);
}

}  // namespace kiln::gpu
