#include "backends/cpu/schedules/winograd.h"

#include <bit>

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/register_tile.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/kernel/plan.h"
#include "lib/kernel/winograd_transform.h"

namespace kiln::cpu {
namespace {

// multiple / divisor, where the multiple may have wrapped but the quotient has not.
Expr divideExactly(Expr multiple, uint32_t divisor) {
  const int twos = std::countr_zero(divisor);
  const uint32_t odd = divisor >> twos;
  uint32_t inverse = odd;
  while (odd * inverse != 1) inverse *= 2 - odd * inverse;  // Newton's step doubles the bits that are right.
  return (multiple * inverse) >> twos;
}

class WinogradSchedule {
 public:
  explicit WinogradSchedule(Kernel& kernel)
      : kernel_(kernel),
        ports_(kernel.ports),
        window_(Window::of(kernel.node)),
        tiling_(kernel.node.get<Ints>("tile"), window_.kernel),
        input_(kernel.node.inputs[0]->shape()),
        output_(kernel.node.output()->shape()),
        points_(toShape(tiling_.points())),
        grid_(gridOfTiles()),
        tile_(TileShape::of(kernel.node.choice.config, kernel.target)),
        dot_(tile_.dot()),
        inputLanes_(kernel.target.cpu.vectorBytes / bytesOf(dot_.left)),
        inputsPerLine_(kLineBytes / bytesOf(dot_.left)),
        rowTiles_(product(grid_), tile_.rows),
        panels_(ceilDiv(output_[1], tile_.columns())),
        depth_(input_[1] * elementCount(tiling_.taps())),
        blockRows_(min(product(grid_), kernel.knob("block_tiles") * tile_.rows)),
        tileStride_(depth_ % 256 == 0 ? depth_ + inputsPerLine_ : roundUp(depth_, inputLanes_)),
        pointStride_(oddLines(blockRows_ * tileStride_, inputsPerLine_)),
        sumStride_(oddLines(blockRows_ * tile_.columns())) {
    for (int axis = 0; axis < window_.rank(); ++axis) {
      if (tiling_.axes[axis].isTransformed()) transformed_.push_back(axis);
    }
  }

  void emit() {
    const Expr blocks = ceilDiv(rowTiles_.count(), kernel_.knob("block_tiles"));
    if (kernel_.knob("staged") != 0) return emitStaged({rowTiles_.count(), blocks});
    const Expr evenBlocks = min(rowTiles_.count(), roundUp(blocks, threadCount()));
    emitFused({rowTiles_.count(), kernel_.parameter("blocks", evenBlocks)});
  }

 private:
  /// Some register tiles' worth of Winograd tiles, and where their transformed input is.
  struct TileBlock {
    Expr firstRowTile, rowTiles, firstTile, tiles;
    Buffer inputs;
    Expr offset;
  };
  using Read = std::function<Exprs(const Exprs& line, int axis, int vector)>;
  using Write = std::function<void(const Exprs& point, int vector, Expr value)>;
  using Fetch = std::function<void(const Exprs& line, int axis)>;

  Shape gridOfTiles() const {
    Shape grid = {output_[0]};
    for (int axis = 0; axis < window_.rank(); ++axis)
      grid.push_back(ceilDiv(window_.size[axis], tiling_.axes[axis].tile));
    return grid;
  }

  Expr blockSize() const { return product(points_) * pointStride_; }
  static Expr laneOf(int vector, int lanes) { return vector * lanes + laneIndex(lanes); }

  TileBlock beginBlock(LoopBuilder& code, const Shares& blocks, Expr number, Buffer inputs, Expr offset) {
    code_ = &code;
    sumLines_ = code.allocate("lines", dot_.sum, Scope::Shared,
                              product(points_) * std::max(tile_.columns(), kFloatsPerLine));
    inputLines_ = isFloat(dot_.sum) ? sumLines_
                                    : code.allocate("input_lines", dot_.left, Scope::Shared,
                                                    product(points_) * inputsPerLine_);
    const Expr first = code.let("first_row_tile", blocks.begin(number));
    const Expr end = code.let("end_row_tile", blocks.end(number));
    return {first,
            end - first,
            code.let("first_tile", rowTiles_.begin(first)),
            code.let("tiles", rowTiles_.begin(end) - rowTiles_.begin(first)),
            std::move(inputs),
            offset};
  }

  void emitFused(const Shares& blocks) {
    kernel_.stage("winograd", blocks.count, 1, [&](LoopBuilder& code, Expr number, Expr) {
      const TileBlock block =
          beginBlock(code, blocks, number, code.allocate("inputs", dot_.left, Scope::Shared, blockSize()), 0);
      code.loop("tile", block.tiles, [&](Expr tile) { transformInput(block, tile); });
      const Buffer sums = allocateSums();
      code.loop("panel", panels_, [&](Expr panel) { computePanel(block, sums, panel); });
    });
  }

  void emitStaged(const Shares& blocks) {
    const Buffer inputs = kernel_.workspace("inputs", dot_.left, blocks.count * blockSize());
    kernel_.stage("transform_input", blocks.count * blockRows_, 1, [&](LoopBuilder& code, Expr task, Expr) {
      const Expr number = task / blockRows_;
      const TileBlock block = beginBlock(code, blocks, number, inputs, number * blockSize());
      code.when(task % blockRows_ < block.tiles, [&] { transformInput(block, task % blockRows_); });
    });
    kernel_.stage("multiply", blocks.count * panels_, 1, [&](LoopBuilder& code, Expr task, Expr) {
      const Expr number = task % blocks.count;
      const TileBlock block = beginBlock(code, blocks, number, inputs, number * blockSize());
      computePanel(block, allocateSums(), task / blocks.count);
    });
  }

  Buffer allocateSums() {
    return code_->allocate("sums", dot_.sum, Scope::Shared, product(points_) * sumStride_);
  }

  void computePanel(const TileBlock& block, const Buffer& sums, Expr panel) {
    multiply(block, sums, panel);
    code_->comment("transform the output");
    withStretch(*code_, panel, output_[1], tile_.vectors, tile_.lanes, [&](const Stretch& channels) {
      code_->loop("tile", block.tiles, [&](Expr tile) { transformOutput(block, sums, tile, channels); });
    });
  }

  // Applies a matrix along each transformed axis in turn, in the order given. The first pass reads with
  // `read` and the last writes with `write`; between them the lines wait in `scratch`. Each line first calls
  // `fetch`, so that prefetches are spread thinly among the arithmetic.
  void transform(const std::vector<int>& axes, Matrix WinogradMatrices::* which, const Buffer& scratch,
                 int vectors, const Read& read, const Write& write, const Fetch& fetch) {
    LoopBuilder& code = *code_;
    const int lanes = kernel_.target.cpu.vectorBytes / bytesOf(scratch->dtype);
    const auto inScratch = [&](const Exprs& point, int v) {
      return flatten(point, points_) * vectors * lanes + laneOf(v, lanes);
    };
    Shape extents = points_;
    for (const int axis : axes) {
      const Matrix& matrix = tiling_.axes[axis].matrices(dot_.sum).*which;
      code.loops("line", withDim(extents, axis, 1), [&](const Exprs& line) {
        fetch(line, axis);
        for (int v = 0; v < vectors; ++v) {
          Exprs values = axis == axes.front() ? read(line, axis, v) : Exprs{};
          while (values.size() < matrix[0].size())
            values.push_back(code.load(scratch, inScratch(withDim(line, axis, values.size()), v)));
          const Exprs results = applyMatrix(matrix, values);
          for (size_t i = 0; i < results.size(); ++i) {
            const Exprs point = withDim(line, axis, i);
            axis == axes.back() ? write(point, v, results[i])
                                : code.store(scratch, inScratch(point, v), results[i]);
          }
        }
      });
      extents[axis] = matrix.size();
    }
  }

  // The batch index of a tile, and the position of its first output.
  Exprs cornerOf(Expr tile) {
    Exprs corner = unflatten(tile, grid_);
    for (int axis = 0; axis < window_.rank(); ++axis)
      corner[axis + 1] = code_->let("corner", corner[axis + 1]) * tiling_.axes[axis].tile;
    return corner;
  }

  void transformInput(const TileBlock& block, Expr tile) {
    LoopBuilder& code = *code_;
    code.comment("transform the input");
    const Exprs corner = cornerOf(block.firstTile + tile);
    const Shape taps = toShape(tiling_.taps());
    const int vectors = inputsPerLine_ / inputLanes_;
    code.loops("tap", taps, [&](const Exprs& tap) {
      code.loop("channels", ceilDiv(input_[1], inputsPerLine_), [&](Expr number) {
        withStretch(code, number, input_[1], vectors, inputLanes_, [&](const Stretch& channels) {
          const Expr row = block.offset + tile * tileStride_ + flatten(tap, taps) * input_[1];
          const auto read = [&](const Exprs& line, int axis, int v) {
            return readLine(corner, tap, line, axis, channels.indices[v], channels.masks[v]);
          };
          const auto write = [&](const Exprs& point, int v, Expr value) {
            code.store(block.inputs, row + flatten(point, points_) * pointStride_ + channels.indices[v],
                       value, channels.masks[v]);
          };
          const auto fetch = [&](const Exprs& line, int axis) {
            for (int64_t i = 0; i < points_[axis].value(); ++i) {
              const Exprs point = withDim(line, axis, i);
              const Expr channel = number * inputsPerLine_;
              if (axis == transformed_.back() && transformed_.size() > 1)
                prefetch(code, block.inputs, row + flatten(point, points_) * pointStride_ + channel,
                         Cache::L2);
              if (axis != transformed_[transformed_.size() / 3]) continue;
              const Exprs next =
                  sampleAt(withDim(corner, window_.rank(), corner.back() + tiling_.axes.back().tile), tap,
                           point, channel)
                      .first;
              prefetchMoving(code, ports_.loadsBehind(0, next), corner.back(), Cache::L2);
            }
          };
          transform({transformed_.rbegin(), transformed_.rend()}, &WinogradMatrices::input, inputLines_,
                    std::ssize(channels.indices), read, write, fetch);
        });
      });
    });
  }

  // The index of a point of a tile in the input, and whether it lies inside.
  std::pair<Exprs, Expr> sampleAt(const Exprs& corner, const Exprs& tap, const Exprs& point,
                                  Expr channel) const {
    Exprs index = {corner[0], channel};
    Expr inside = true;
    for (int axis = 0; axis < window_.rank(); ++axis) {
      index.push_back(window_.source(axis, corner[axis + 1], tap[axis] + point[axis]));
      inside = inside && index.back() >= 0 && index.back() < input_[axis + 2];
    }
    return {index, inside};
  }

  Expr loadSample(const Exprs& index, Expr mask) {
    const Expr x = ports_.load(*code_, 0, index, mask);
    return isFloat(dot_.sum) ? x : asOperand(x, ports_.load(*code_, 2, {}), dot_.left);
  }

  // Most lines lie wholly inside the input, and are read with no tests.
  Exprs readLine(const Exprs& corner, const Exprs& tap, const Exprs& line, int along, Expr channel,
                 Expr mask) {
    LoopBuilder& code = *code_;
    const auto sample = [&](int64_t i) { return sampleAt(corner, tap, withDim(line, along, i), channel); };
    std::vector<Register> samples;
    for (int64_t i = 0; i < points_[along].value(); ++i)
      samples.push_back(code.declare("sample", constant(dot_.left, 0), inputLanes_));
    const auto readAll = [&](bool tested) {
      for (int64_t i = 0; i < std::ssize(samples); ++i) {
        const auto [index, inside] = sample(i);
        code.when(inside || !tested, [&] { code.assign(samples[i], loadSample(index, mask)); });
      }
    };
    code.when(
        sample(0).second && sample(std::ssize(samples) - 1).second, [&] { readAll(false); },
        [&] { readAll(true); });
    Exprs values;
    for (const Register reg : samples) values.push_back(code.read(reg));
    return values;
  }

  void multiply(const TileBlock& block, const Buffer& sums, Expr panel) {
    LoopBuilder& code = *code_;
    code.comment("multiply at each point");
    const int64_t sharers =
        typicalValue(ceilDiv(rowTiles_.count(), ceilDiv(rowTiles_.count(), kernel_.knob("block_tiles"))));
    code.loop("point", product(points_), [&](Expr point) {
      code.loop("row_tile", block.rowTiles, [&](Expr local) {
        const Expr rowTile = block.firstRowTile + local;
        const Expr row = code.let("row", rowTiles_.begin(rowTile) - block.firstTile);
        const Expr inputs = block.offset + point * pointStride_ + row * tileStride_;
        // The tiles at one point share the work of fetching the next point's weights.
        std::vector<Lookahead> lookaheads = {
            {block.inputs, inputs + pointStride_, static_cast<double>(tile_.rows * dot_.depth)}};
        if (const auto next = ports_.locate(1, {panel, point, 0, 0})) {
          const Expr size = depth_ * tile_.columns();
          lookaheads.push_back(
              {next->buffer, next->offset + max(size, 8192 / bytesOf(dot_.right)) + local * (size / sharers),
               tile_.columns() * dot_.depth / static_cast<double>(sharers)});
        }
        rowTiles_.forHeight(code, rowTile, [&](int height) {
          RegisterTile tile(code, {height, tile_.vectors, tile_.lanes, tile_.which});
          tile.accumulate(
              depth_ / dot_.depth,
              [&](int r, Expr k) {
                return code.load(block.inputs,
                                 inputs + r * tileStride_ + k * dot_.depth + laneIndex(dot_.depth));
              },
              [&](int v, Expr k) {
                return ports_.load(code, 1, {panel, point, k, laneOf(v, tile_.lanes * dot_.depth)});
              },
              lookaheads);
          tile.spill(sums, point * sumStride_ + row * tile_.columns());
        });
      });
    });
  }

  void transformOutput(const TileBlock& block, const Buffer& sums, Expr tile, const Stretch& channels) {
    LoopBuilder& code = *code_;
    const Exprs corner = cornerOf(block.firstTile + tile);
    const auto read = [&](const Exprs& line, int axis, int v) {
      Exprs values;
      for (int64_t i = 0; i < points_[axis].value(); ++i) {
        values.push_back(code.load(sums, flatten(withDim(line, axis, i), points_) * sumStride_ +
                                             tile * tile_.columns() + laneOf(v, tile_.lanes)));
      }
      return values;
    };
    const auto write = [&](const Exprs& within, int v, Expr value) {
      Exprs index = {corner[0], channels.indices[v]};
      Expr inside = true;
      for (int axis = 0; axis < window_.rank(); ++axis) {
        index.push_back(corner[axis + 1] + within[axis]);
        if (window_.size[axis] % tiling_.axes[axis].tile != 0)
          inside = inside && index.back() < window_.size[axis];
      }
      if (!isFloat(dot_.sum)) value = divideExactly(value, tiling_.integerDivisor());
      code.when(inside, [&] { ports_.store(code, index, value, channels.masks[v]); });
    };
    const auto fetch = [&](const Exprs& line, int axis) {
      if (axis != transformed_.front()) return;
      for (int64_t i = 0; i < points_[axis].value(); ++i) {
        for (int column = 0; column < tile_.columns(); column += kFloatsPerLine) {
          prefetch(
              code, sums,
              flatten(withDim(line, axis, i), points_) * sumStride_ + (tile + 1) * tile_.columns() + column,
              Cache::L2);
        }
      }
    };
    transform(transformed_, &WinogradMatrices::output, sumLines_, std::ssize(channels.indices), read, write,
              fetch);
  }

  Kernel& kernel_;
  Ports& ports_;
  const Window window_;
  const WinogradTiling tiling_;
  const Shape input_, output_, points_, grid_;
  const TileShape tile_;
  const DotProduct& dot_;
  const int inputLanes_, inputsPerLine_;
  const RowTiles rowTiles_;
  const Expr panels_, depth_, blockRows_;
  // The transformed input is [point][tile][tap, channel], and a panel's sums are [point][tile][column].
  const Expr tileStride_, pointStride_, sumStride_;
  std::vector<int> transformed_;

  // The stage being emitted.
  LoopBuilder* code_ = nullptr;
  Buffer inputLines_, sumLines_;
};

}  // namespace

void scheduleWinograd(Kernel& kernel) { WinogradSchedule(kernel).emit(); }

}  // namespace kiln::cpu
