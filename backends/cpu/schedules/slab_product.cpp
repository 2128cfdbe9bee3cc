// A slab of a dense Winograd conv. Its operands and its sums lie tile by tile, so that the transforms move
// through memory in order. The products take the strides, whose waits their arithmetic hides.
#include <map>

#include "backends/cpu/schedules/winograd_slab.h"
#include "lib/kernel/winograd_transform.h"

namespace kiln::cpu {
namespace {

// Weights are fetched at least this far ahead, which covers the latency of L3.
constexpr int64_t kWeightLeadBytes = 2048;
// Between a slab's places. Measured on Zen 4: prefetching gains nothing at 256, and a fifth at 512.
constexpr int64_t kFarBytes = 384;

class SlabProduct : public SlabConv {
 public:
  SlabProduct(Kernel& kernel, const WinogradBox& box, TileShape tile);

  int columns() const override { return tile_.columns(); }
  Expr slabStride() const override;
  bool mayOverwriteInput() const override;
  void placeSlabs(SlabTask& task, Buffer inputs, Buffer outputs, Expr start) const override;
  void emit(LoopBuilder& code, const SlabTask& task, Expr slab) override;

 private:
  /// A matrix for each inner point, with a row for each tile.
  struct Matrices {
    Buffer buffer;
    Expr start, rowStride, pointStride;

    Expr offsetOf(Expr point, Expr row) const { return start + point * pointStride + row * rowStride; }
  };

  Shape innerPoints() const;
  bool sumsReplaceOperands() const { return panels_ == 1 && dot_.left == DType::F32; }
  /// Those of a box, and those that a padded register tile adds.
  int64_t mostRows() const { return elementCount(box_.size) + std::max(tile_.rows, dot_.rows); }
  bool leavesL2(const Matrices& matrices) const;

  void transformTile(Matrix WinogradMatrices::* which, const std::function<Expr(const Exprs&)>& read,
                     const std::function<void(const Exprs&, Expr)>& write);
  Expr inputOffset(const Exprs& tile, const Exprs& tap, const Exprs& point) const;
  Expr loadInput(const Exprs& tile, const Exprs& tap, const Exprs& point, Expr channel);
  void prefetchNextTile(const Exprs& tile, const Exprs& tap, const Exprs& point, Expr channel);
  Expr findStep(const Exprs& tile, const Shape& taps);
  void transformInputTile(const Exprs& tile);
  std::vector<Lookahead> lookaheads(Expr panel, Expr point, Expr rowTile, Expr row);
  void multiply(Expr panel, Expr point, Expr firstColumn);
  void transformOutputTile(Expr panel, const Exprs& tile);

  Kernel& kernel_;
  const WinogradBox& box_;
  const WinogradShape& conv_;
  const TileShape tile_;
  const DotProduct& dot_;
  const DType outputType_;
  const int64_t points_, panels_;
  const int inputLanes_, operandsPerLine_;
  Expr operandStride_, sumStride_;
  Shape inputLayout_, outputLayout_;

  // The slab being emitted.
  LoopBuilder* code_ = nullptr;
  const SlabTask* task_ = nullptr;
  Expr slab_;
  Matrices operands_, sums_;
  Buffer steps_;  ///< By tile, if floats are rounded.
};

SlabProduct::SlabProduct(Kernel& kernel, const WinogradBox& box, TileShape tile)
    : kernel_(kernel),
      box_(box),
      conv_(box.conv),
      tile_(tile),
      dot_(*tile.dot),
      outputType_(box.outputType(dot_)),
      points_(conv_.points / box.slabs()),
      panels_(divideUp(conv_.outPerGroup, tile.columns())),
      inputLanes_(kernel.target.cpu.vectorBytes / bytesOf(box.inputType(dot_))),
      operandsPerLine_(kLineBytes / bytesOf(dot_.left)),
      // Rows or points that lie a multiple of 1 KB apart would share a few sets of L1.
      operandStride_(roundUp(conv_.depth, inputLanes_) + (conv_.depth % 256 == 0 ? operandsPerLine_ : 0)),
      sumStride_((box.isFlat() ? panels_ : 1) * tile.columns()),
      inputLayout_(box.inputExtents(toShape(box.size))),
      outputLayout_(box.outputExtents(toShape(box.size))) {
  if (sumsReplaceOperands()) operandStride_ = sumStride_ = max(operandStride_, sumStride_);
  inputLayout_.push_back(box.isFlat() ? operandStride_ : roundUp(conv_.inPerGroup, inputLanes_));
  outputLayout_.push_back(box.isFlat() ? sumStride_ : panels_ * tile.columns());
}

Expr SlabProduct::slabStride() const {
  return oddLines(box_.isFlat() ? mostRows() * max(operandStride_, sumStride_)
                                : max(product(inputLayout_), product(outputLayout_)),
                  operandsPerLine_);
}

bool SlabProduct::mayOverwriteInput() const {
  return box_.isFlat() ? sumsReplaceOperands() : isFloat(outputType_);
}

void SlabProduct::placeSlabs(SlabTask& task, Buffer inputs, Buffer outputs, Expr start) const {
  // The places of a flat slab are the rows of the product, which must have no gaps.
  const auto fitted = [&](const Shape& layout) {
    return box_.isFlat() ? joined(task.tiles, {layout.back()}) : layout;
  };
  task.inputs = {std::move(inputs), start, slabStride(), fitted(inputLayout_)};
  task.outputs = {std::move(outputs), start, slabStride(), fitted(outputLayout_)};
}

// By the time that they are wanted again, with the weights streaming through.
bool SlabProduct::leavesL2(const Matrices& matrices) const {
  return !box_.isFlat() && (mostRows() * matrices.rowStride).value() * bytesOf(matrices.buffer->dtype) >
                               kernel_.target.cpu.l2BytesPerThread() / 3;
}

void SlabProduct::emit(LoopBuilder& code, const SlabTask& task, Expr slab) {
  std::tie(code_, task_, slab_) = std::tuple(&code, &task, slab);
  if (box_.isFlat()) {
    operands_ = {task.inputs.buffer, task.inputs.start + slab * slabStride(), operandStride_, 0};
    sums_ = {task.outputs.buffer, task.outputs.start + slab * slabStride(), sumStride_, 0};
    return code.loop("panel", task.firstPanel, task.endPanel,
                     [&](Expr panel) { multiply(panel, 0, panel * tile_.columns()); });
  }
  const auto allocate = [&](const char* name, DType dtype, Expr pointStride) {
    const Expr rowStride = oddLines(points_ * pointStride, kLineBytes / bytesOf(dtype));
    return Matrices{code.allocate(name, dtype, Scope::Shared, mostRows() * rowStride), 0, rowStride,
                    pointStride};
  };
  operands_ = allocate("operands", dot_.left, operandStride_);
  sums_ = sumsReplaceOperands() ? operands_ : allocate("sums", outputType_, sumStride_);
  if (box_.rounds) steps_ = code.allocate("steps", DType::F32, Scope::Shared, elementCount(box_.size));
  code.comment("transform the input along the inner axes");
  code.loops("tile", task.tiles, [&](const Exprs& tile) { transformInputTile(tile); });
  code.loop("panel", task.firstPanel, task.endPanel, [&](Expr panel) {
    code.comment("multiply at each point");
    code.loop("point", points_, [&](Expr point) { multiply(panel, point, 0); });
    code.comment("transform the output along the inner axes");
    code.loops("tile", task.tiles, [&](const Exprs& tile) { transformOutputTile(panel, tile); });
  });
}

// By axis, and 1 along all but the inner ones.
Shape SlabProduct::innerPoints() const {
  Shape points(box_.size.size(), 1);
  for (const int64_t axis : box_.inner) points[axis] = box_.along(axis).points();
  return points;
}

// Applies a matrix along each inner axis in turn, with no loop and so in registers as far as they reach.
void SlabProduct::transformTile(Matrix WinogradMatrices::* which,
                                const std::function<Expr(const Exprs&)>& read,
                                const std::function<void(const Exprs&, Expr)>& write) {
  Shape extents = innerPoints();
  if (box_.inner.empty()) return write(Exprs(extents.size(), 0), read(Exprs(extents.size(), 0)));
  std::map<Ints, Expr> held;
  for (auto axis = box_.inner.rbegin(); axis != box_.inner.rend(); ++axis) {
    const bool isFirst = *axis == box_.inner.back(), isLast = *axis == box_.inner.front();
    const Matrix& matrix = box_.along(*axis).matrices(outputType_).*which;
    const Shape lines = withDim(extents, *axis, 1);
    for (int64_t line = 0; line < product(lines).value(); ++line) {
      const auto at = [&](size_t i) { return withDim(unflatten(line, lines), *axis, i); };
      Exprs values;
      for (size_t i = 0; i < matrix[0].size(); ++i)
        values.push_back(isFirst ? read(at(i)) : held.at(toInts(at(i))));
      const Exprs results = applyMatrix(matrix, values);
      for (size_t i = 0; i < results.size(); ++i) {
        if (isLast) write(at(i), results[i]);
        if (!isLast) held[toInts(at(i))] = code_->let("partial", results[i]);
      }
    }
    extents[*axis] = matrix.size();
  }
}

Expr SlabProduct::inputOffset(const Exprs& tile, const Exprs& tap, const Exprs& point) const {
  Exprs place = tile;
  for (int axis = 1; axis < std::ssize(place); ++axis) {
    if (axis != box_.outer)
      place[axis] = tile[axis] * box_.step(axis) + tap[axis] * conv_.window.dilations[axis - 1] + point[axis];
  }
  return task_->inputs.offsetOf(slab_, place, 0);
}

Expr SlabProduct::loadInput(const Exprs& tile, const Exprs& tap, const Exprs& point, Expr channel) {
  return code_->load(task_->inputs.buffer, inputOffset(tile, tap, point) + channel);
}

// With many channels, a tile's loads lie too far apart for the processor's prefetcher. As the channels pass,
// this fetches the next tile's own places, in the order in which they lie.
void SlabProduct::prefetchNextTile(const Exprs& tile, const Exprs& tap, const Exprs& point, Expr channel) {
  const int last = static_cast<int>(tile.size()) - 1;
  const int64_t along = point[last].value(), own = box_.step(last);
  const int bytes = bytesOf(task_->inputs.buffer->dtype);
  if (!box_.along(last).isTransformed() || last == box_.outer || along >= own ||
      along * inputLanes_ * bytes % kLineBytes != 0 || conv_.inPerGroup * bytes < kFarBytes)
    return;
  const Expr first = inputOffset(tile, tap, withDim(point, last, box_.along(last).points()));
  prefetch(*code_, task_->inputs.buffer, first + channel * own + along * inputLanes_, Cache::L2);
}

// An operand comes from one channel and one tap, so its square is bounded by theirs alone.
Expr SlabProduct::findStep(const Exprs& tile, const Shape& taps) {
  constexpr int kChains = 4;  // Of additions, to hide their latency.
  LoopBuilder& code = *code_;
  const Expr zero = constant(DType::F32, 0);
  const Register total = code.declare("total", zero, inputLanes_),
                 largest = code.declare("largest", zero, inputLanes_);
  code.loops("tap", taps, [&](const Exprs& tap) {
    vectorLoop(code, "channel", inputLayout_.back(), inputLanes_, [&](Expr channel, Expr) {
      Exprs chains(kChains, zero);
      for (int64_t point = 0; point < points_; ++point) {
        const Expr x = loadInput(tile, tap, unflatten(point, innerPoints()), channel);
        Expr& chain = chains[point % kChains];
        chain = code.let("squares", point < kChains ? x * x : fma(x, x, chain));
      }
      const Expr squares = code.let("squares", (chains[0] + chains[1]) + (chains[2] + chains[3]));
      code.assign(total, code.read(total) + squares);
      code.assign(largest, max(code.read(largest), squares));
    });
  });
  const auto larger = [](Expr a, Expr b) { return max(a, b); };
  return box_.rounding(dot_.left).rowStep(acrossLanes(code.read(total), std::plus()),
                                          acrossLanes(code.read(largest), larger));
}

void SlabProduct::transformInputTile(const Exprs& tile) {
  LoopBuilder& code = *code_;
  const Shape taps = joined({1}, toShape(conv_.tiling.taps()));
  const Expr row = code.let("row", flatten(tile, task_->tiles));
  Expr factor;
  if (box_.rounds) {
    const Expr step = code.let("step", findStep(tile, taps));
    code.store(steps_, row, step);
    factor = code.let("factor", 1 / step);
  }
  code.loops("tap", taps, [&](const Exprs& tap) {
    // Only a tap that another follows must leave alone what comes after its channels.
    const Expr channels = product(taps) == 1 ? inputLayout_.back() : conv_.inPerGroup;
    vectorLoop(code, "channel", channels, inputLanes_, [&](Expr channel, Expr mask) {
      const Expr firstChannel = channel - laneIndex(inputLanes_);
      const auto read = [&](const Exprs& point) {
        prefetchNextTile(tile, tap, point, firstChannel);
        return loadInput(tile, tap, point, channel);
      };
      transformTile(&WinogradMatrices::input, read, [&](const Exprs& point, Expr value) {
        const Expr at = operands_.offsetOf(flatten(point, innerPoints()), row) +
                        flatten(tap, taps) * conv_.inPerGroup + channel;
        // The next tile's row, in the order in which it lies.
        const Expr done = (flatten(tap, taps) * conv_.inPerGroup + firstChannel) * points_ +
                          flatten(point, innerPoints()) * inputLanes_;
        if (leavesL2(operands_))
          prefetch(code, operands_.buffer, operands_.offsetOf(0, row + 1) + done, Cache::L2);
        if (box_.rounds)
          value = box_.rounding(dot_.left).rounded(value, factor * (1 / box_.inputGain(point)));
        code.store(operands_.buffer, at, value, mask);
      });
    });
  });
}

// The register tiles at one point share the work of fetching what the next needs.
std::vector<Lookahead> SlabProduct::lookaheads(Expr panel, Expr point, Expr rowTile, Expr row) {
  std::vector<Lookahead> all;
  if (const auto current = kernel_.ports.locate(1, {panel, slab_ * points_ + point, 0, 0})) {
    const int64_t sharers = divideUp(elementCount(box_.size), tile_.rows);
    const int64_t weights = conv_.depth * tile_.columns(), bytes = weights * bytesOf(dot_.right);
    all.push_back(
        {current->buffer,
         current->offset + weights * divideUp(kWeightLeadBytes, bytes) + rowTile * (weights / sharers),
         static_cast<double>(tile_.columns() * dot_.depth) / static_cast<double>(sharers),
         bytes <= kernel_.target.cpu.l1Bytes / 4 ? Cache::L1 : Cache::L2});
  }
  for (int r = 0; r < tile_.rows && leavesL2(operands_); ++r)
    all.push_back(
        {operands_.buffer, operands_.offsetOf(point + 1, row + r), static_cast<double>(dot_.depth)});
  return all;
}

void SlabProduct::multiply(Expr panel, Expr point, Expr firstColumn) {
  LoopBuilder& code = *code_;
  const int64_t most = elementCount(box_.size);
  const RowTiles rowTiles(product(task_->tiles),
                          static_cast<int>(divideUp(most, divideUp(most, tile_.rows))));
  code.loop("row_tile", rowTiles.count(), [&](Expr rowTile) {
    const Expr row = code.let("row", rowTiles.begin(rowTile));
    const std::vector<Lookahead> ahead = lookaheads(panel, point, rowTile, row);
    const auto left = [&](int r, Expr k) {
      return code.load(operands_.buffer,
                       operands_.offsetOf(point, row + r) + k * dot_.depth + laneIndex(dot_.depth));
    };
    const auto right = [&](int v, Expr k) {
      const int lanes = tile_.lanes * dot_.depth;
      return kernel_.ports.load(code, 1, {panel, slab_ * points_ + point, k, v * lanes + laneIndex(lanes)});
    };
    rowTiles.forPaddedHeight(code, rowTile, [&](int height) {
      RegisterTile sums(code, tile_.withRows(height));
      sums.accumulate(conv_.depth / dot_.depth, left, right, ahead);
      if (box_.rounds) {
        Exprs columnSteps;
        for (int v = 0; v < tile_.vectors; ++v) {
          const Exprs at = {panel, slab_ * points_ + point, 0, v * tile_.lanes + laneIndex(tile_.lanes)};
          columnSteps.push_back(kernel_.ports.load(code, kColumnStepsInput, at));
        }
        // A row's step waits until after the transform, when there are fewer values.
        sums.scaleBy(Exprs(height, 1), columnSteps);
      }
      sums.spill(sums_.buffer, sums_.offsetOf(point, row) + firstColumn, sums_.rowStride);
    });
  });
}

void SlabProduct::transformOutputTile(Expr panel, const Exprs& tile) {
  LoopBuilder& code = *code_;
  const Expr row = code.let("row", flatten(tile, task_->tiles));
  const Expr step = box_.rounds ? code.load(steps_, row) : 1;
  vectorLoop(code, "column", tile_.columns(), tile_.lanes, [&](Expr column, Expr) {
    const auto read = [&](const Exprs& point) {
      return code.load(sums_.buffer, sums_.offsetOf(flatten(point, innerPoints()), row) + column);
    };
    transformTile(&WinogradMatrices::output, read, [&](const Exprs& within, Expr value) {
      Exprs place = box_.outputExtents(tile);
      std::ranges::transform(place, within, place.begin(), std::plus());
      code.store(task_->outputs.buffer,
                 task_->outputs.offsetOf(slab_, place, panel * tile_.columns() + column), value * step);
    });
  });
}

}  // namespace

std::unique_ptr<SlabConv> slabProduct(Kernel& kernel, const WinogradBox& box, TileShape tile) {
  return std::make_unique<SlabProduct>(kernel, box, tile);
}

}  // namespace kiln::cpu
