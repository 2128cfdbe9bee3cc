#include "backends/cpu/schedules/contraction.h"

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/moments.h"
#include "backends/cpu/schedules/panel.h"
#include "lib/graph/integer_ops.h"

namespace kiln::cpu {
namespace {

// Below this many multiplications a second thread costs more than it gives.
constexpr int64_t kLeastWorkPerTask = 1 << 16;
// Cores vary in speed, so each thread gets several tasks. With twice as many, the odd one out no longer
// matters.
constexpr int64_t kTasksPerThread = 8;
// Cutting the columns makes each task copy its rows again, which costs about as much as reading four columns.
constexpr int64_t kCopyInColumns = 4;

// A sum of up to this many terms is emitted with no loop.
constexpr int64_t kUnrolledDepth = 32;
// One of up to this many feels the cost of leaving the registers.
constexpr int64_t kShallowDepth = 192;

bool isPlainArithmetic(Expr e, int& budget) {
  if (e->args.empty() || e->dtype == DType::Index) return true;
  return --budget >= 0 && e->op < Op::Sqrt &&
         std::ranges::all_of(e->args, [&](Expr arg) { return isPlainArithmetic(arg, budget); });
}

class ContractionSchedule {
 public:
  ContractionSchedule(Kernel& kernel, const Contraction& problem)
      : kernel_(kernel),
        ports_(kernel.ports),
        problem_(problem),
        tile_(TileShape::of(kernel.node.choice.config, kernel.target)),
        dot_(*tile_.dot),
        channels_(problem.steps(dot_)),
        rowTiles_(problem.rows, tile_.rows),
        panels_(ceilDiv(problem.columns, tile_.columns())),
        blockTiles_(min(rowTiles_.count(), kernel.knob("block_tiles"))),
        blockPanels_(min(panels_, kernel.knob("block_panels"))),
        sumType_(problem.operand ? DType::F32 : dot_.sum),
        copiesLeft_(problem.operand ||
                    (isFloat(dot_.sum) ? problem.leftIsPadded || !leftIsStrided() : problem.leftIsBytes)) {
    cutDepth();
    shareWork();
  }

  void emit() {
    // A task takes one block of rows, or several that make up a part of the moments.
    const bool gathers = ports_.moments() != nullptr;
    const Shares parts{
        rowShares_.count,
        gathers ? kernel_.parameter("parts", min(rowShares_.count, kMostMomentParts)) : rowShares_.count};
    const auto moments = gathers ? std::make_unique<MomentGatherer>(kernel_, parts.count) : nullptr;
    const Shape tasks = joined(problem_.batch, {parts.count, panelShares_.count});
    kernel_.stage("multiply", product(tasks), 1, [&](LoopBuilder& code, Expr block, Expr) {
      code_ = &code;
      const Exprs task = unflatten(block, tasks);
      const Expr part = task.end()[-2];
      batch_.assign(task.begin(), task.end() - 2);
      firstPanel_ = code.let("first_panel", panelShares_.begin(task.back()));
      panelCount_ = code.let("panels", panelShares_.end(task.back()) - panelShares_.begin(task.back()));
      allocateScratch();
      code.loop("rows", parts.end(part) - parts.begin(part), [&](Expr local) {
        multiplyRows(parts.begin(part) + local);
        if (!gathers) return;
        const auto indexAt = [&](const Exprs& at, Expr channel) {
          return problem_.output(batch_, firstRow() + at[0], channel);
        };
        moments->add(code, batch_[0], part, eq(local, 0),
                     {{rowTiles_.begin(firstTile_ + tileCount_) - firstRow()}, indexAt},
                     firstPanel_ * tile_.columns(), (firstPanel_ + panelCount_) * tile_.columns());
      });
    });
    if (gathers) moments->finish();
  }

 private:
  /// A block of k: a chunk of the taps and a chunk of the channels. Only one of the two is ever cut.
  struct Depth {
    Expr taps, channels;
  };

  // Whether the left operand can be read where it lies, at a fixed distance from channel to channel.
  bool leftIsStrided() {
    Exprs batch;
    for (const Expr extent : problem_.batch) batch.push_back(makeCounter("batch", extent));
    const Expr row = makeCounter("row", problem_.rows);
    const Expr channel = makeCounter("channel", problem_.channels);
    const Exprs tap(problem_.taps.size(), 0);
    const auto access = ports_.locate(0, problem_.left(batch, row, tap, channel).index);
    if (!access || access->buffer->dtype != DType::F32) return false;
    const Expr step = access->offset - substitute(access->offset, {{channel, 0}});
    return step == channel || typicalValue(problem_.channels) < tile_.lanes;
  }

  void cutDepth() {
    const int64_t taps = elementCount(problem_.taps);
    const int64_t depth = kernel_.knob("depth");
    const bool tapsInPlace = taps > 1 && !copiesLeft_;
    channelChunks_ = tapsInPlace ? Chunks{channels_, channels_}
                                 : Chunks::evenly(channels_, depth, std::max(tile_.lanes, dot_.tiles.steps));
    const bool wholeChannels = channelChunks_.count() == 1 && channels_.isConst();
    tapChunks_ = Chunks::evenly(taps, tapsInPlace     ? taps
                                      : wholeChannels ? std::max<int64_t>(1, depth / channels_.value())
                                                      : 1);
    leftStride_ = oddLines(tapChunks_.size * channelChunks_.size,
                           std::max(kFloatsPerLine, kLineBytes / (dot_.depth * bytesOf(dot_.left))));
  }

  // Cuts the larger operand into a multiple of the thread count, and the other only if threads would idle.
  void shareWork() {
    const Expr batches = product(problem_.batch);
    const Expr work = batches * problem_.rows * problem_.columns * channels_ * elementCount(problem_.taps);
    // Moments must be cut alike however many threads run.
    const Expr available = ports_.moments() != nullptr ? kernel_.target.cpu.threads : threadCount();
    const Expr threads = clamp(work / kLeastWorkPerTask, 1, available);
    rowShares_ = {rowTiles_.count(), ceilDiv(rowTiles_.count(), kernel_.knob("block_tiles"))};
    panelShares_ = {panels_, ceilDiv(panels_, kernel_.knob("block_panels"))};
    const bool rowsLead =
        typicalValue(problem_.rows) * (copiesLeft_ ? kCopyInColumns : 1) >= typicalValue(problem_.columns);
    Shares& lead = rowsLead ? rowShares_ : panelShares_;
    Shares& other = rowsLead ? panelShares_ : rowShares_;
    // Only where smaller tasks repeat no work.
    if (rowsLead ? rowsOuter() : !copiesLeft_) {
      const Expr wanted = select(threads > 1, min(kTasksPerThread * threads, work / kLeastWorkPerTask), 1);
      lead.count = min(lead.total, max(lead.count, wanted / max(batches * other.count, 1)));
    }
    const Expr tasks = batches * lead.count * other.count;
    lead.count = select(eq(tasks % threads, 0) || tasks >= 2 * kTasksPerThread * threads, lead.count,
                        min(lead.total, roundUp(lead.count, threads)));
    other.count = min(other.total, max(other.count, ceilDiv(threads, batches * lead.count)));
    rowShares_.count = kernel_.parameter("row_blocks", rowShares_.count);
    panelShares_.count = kernel_.parameter("column_blocks", panelShares_.count);
  }

  bool cutsDepth() const { return tapChunks_.count() * channelChunks_.count() != 1; }
  // Whether the epilogue is short enough, and matters enough, to be repeated for each register of a tile.
  bool finishesInRegisters() {
    if (cutsDepth() || (channels_ * elementCount(problem_.taps) <= kShallowDepth) != true) return false;
    LoopBuilder trial;
    ports_.store(trial,
                 problem_.output(batch_, makeVar("row", DType::Index), makeVar("column", DType::Index)),
                 makeVar("sum", sumType_));
    int budget = 12;  // A bias, a residual and a clamp, or a requantization.
    return isPlainArithmetic(std::get<stmt::Store>(trial.finish().back()).value, budget);
  }

  // The innermost taps are written out while the sum stays short, so that their offsets are constants.
  void forEachTap(const std::function<void(const Exprs&)>& body) {
    Shape looped = toShape(problem_.taps);
    Shape unrolled(looped.size(), 1);
    for (size_t axis = looped.size();
         axis-- > 0 && (product(unrolled) * looped[axis] * channels_ <= kUnrolledDepth) == true;) {
      std::swap(looped[axis], unrolled[axis]);
    }
    code_->loops("tap", looped, [&](const Exprs& outer) {
      for (int64_t i = 0; i < product(unrolled).value(); ++i) {
        Exprs tap = unflatten(i, unrolled);
        std::ranges::transform(tap, outer, tap.begin(), std::plus());
        body(tap);
      }
    });
  }

  bool rowsOuter() const { return kernel_.knob("rows_outer") != 0 && problem_.rightIsPacked; }

  void allocateScratch() {
    const auto scratch = [&](const char* name, DType dtype, Expr size) {
      return code_->allocate(name, dtype, Scope::Shared, size);
    };
    sums_ = scratch("sums", sumType_,
                    (cutsDepth() ? blockPanels_ * blockTiles_ : 1) * tile_.rows * tile_.columns());
    const Expr rows = (rowsOuter() ? 1 : blockTiles_) * tile_.rows + (dot_.takesTiles() ? dot_.rows : 0);
    if (copiesLeft_) left_ = scratch("left", dot_.left, rows * leftStride_ * dot_.depth);
    if (problem_.operand) {
      unrounded_ = scratch("unrounded", DType::F32, leftStride_ * dot_.depth);
      rowSteps_ = scratch("row_steps", DType::F32, rows);
    }
    if (!problem_.rightIsPacked)
      right_ = scratch("right", dot_.right,
                       panelDepth(tapChunks_.size * channelChunks_.size, tile_.lanes) * tile_.columns());
  }

  Expr firstStep(Depth depth) const {
    return tapChunks_.begin(depth.taps) * channels_ + channelChunks_.begin(depth.channels);
  }
  Expr steps(Depth depth) const {
    return tapChunks_.length(depth.taps) * channelChunks_.length(depth.channels);
  }
  Expr firstRow() const { return rowTiles_.begin(firstTile_); }

  void multiplyRows(Expr share) {
    LoopBuilder& code = *code_;
    firstTile_ = code.let("first_tile", rowShares_.begin(share));
    tileCount_ = code.let("tiles", rowShares_.end(share) - rowShares_.begin(share));
    code.loop("taps", tapChunks_.count(), [&](Expr taps) {
      code.loop("channels", channelChunks_.count(), [&](Expr channels) { multiplyBlock({taps, channels}); });
    });
  }

  void multiplyBlock(Depth depth) {
    if (rowsOuter()) {
      return code_->loop("tile", tileCount_, [&](Expr tile) {
        if (copiesLeft_)
          copyLeft(depth, rowTiles_.begin(firstTile_ + tile), rowTiles_.height(firstTile_ + tile));
        code_->loop("panel", panelCount_, [&](Expr panel) { multiplyTile(depth, tile, panel); });
      });
    }
    if (copiesLeft_) copyLeft(depth, firstRow(), rowTiles_.begin(firstTile_ + tileCount_) - firstRow());
    code_->loop("panel", panelCount_, [&](Expr panel) {
      if (!problem_.rightIsPacked) copyRight(depth, firstPanel_ + panel);
      code_->loop("tile", tileCount_, [&](Expr tile) { multiplyTile(depth, tile, panel); });
    });
  }

  void copyLeft(Depth depth, Expr firstRow, Expr rows) {
    LoopBuilder& code = *code_;
    code.comment("copy the left operand, with its prologue and padding");
    code.loop("row", rows, [&](Expr local) {
      const Expr row = code.let("row", firstRow + local);
      if (problem_.operand) return roundRow(depth, row, local);
      readRow(depth, row, tile_.lanes * dot_.depth, [&](Expr k, Expr value, const Exprs&, Expr) {
        code.store(left_, local * leftStride_ * dot_.depth + k, value);
      });
    });
  }

  void roundRow(Depth depth, Expr row, Expr local) {
    LoopBuilder& code = *code_;
    const Rounding rounding = problem_.rounding();
    // Two registers at a time, which halves the chain of additions and fills one register with operands.
    const int lanes = 2 * tile_.lanes;
    const Register squares = code.declare("squares", constant(DType::F32, 0), lanes);
    readRow(depth, row, lanes, [&](Expr k, Expr value, const Exprs& index, Expr mask) {
      const Exprs channel = broadcastIndex(index, kernel_.node.inputs[kGainsInput]->shape());
      const Expr x = code.let("x", value * ports_.load(code, kGainsInput, channel, mask));
      code.assign(squares, fma(x, x, code.read(squares)));
      code.store(unrounded_, k, x);
    });
    const Expr total = code.let("total", acrossLanes(code.read(squares), std::plus()));
    const Expr step = code.let("step", rounding.rowStep(total, total));
    const Expr factor = code.let("factor", 1 / step);
    code.store(rowSteps_, local, step);
    code.loop(
        "k", ceilDiv(steps(depth) * dot_.depth, lanes),
        [&](Expr vector) {
          const Expr k = vector * lanes + laneIndex(lanes);
          code.store(left_, local * leftStride_ * dot_.depth + k,
                     rounding.rounded(code.load(unrounded_, k), factor));
        },
        2);
  }

  /// Takes a vector of a row, with its place in the block of k and in the left operand.
  using RowSink = std::function<void(Expr k, Expr value, const Exprs& index, Expr mask)>;

  // A tap's last, partial vector may be stored whole: the next overwrites the excess, and a row has room.
  void readRow(Depth depth, Expr row, int lanes, const RowSink& sink) {
    LoopBuilder& code = *code_;
    const Expr first = channelChunks_.begin(depth.channels) * dot_.depth;
    const Expr room = channelChunks_.length(depth.channels) * dot_.depth;
    const Expr channels = problem_.channels % dot_.depth == 0 ? room : min(room, problem_.channels - first);
    const int perLine = problem_.leftIsBytes ? kLineBytes : kFloatsPerLine;
    code.loop("tap", tapChunks_.length(depth.taps), [&](Expr tap) {
      const Exprs position = unflatten(tapChunks_.begin(depth.taps) + tap, toShape(problem_.taps));
      const auto sourceOf = [&](Expr r, Expr channel) {
        return problem_.left(batch_, r, position, first + channel);
      };
      code.loop(
          "line", ceilDiv(channels, perLine),
          [&](Expr line) {
            prefetchMoving(code, ports_.loadsBehind(0, sourceOf(row + tile_.rows, line * perLine).index), row,
                           Cache::L2);
          },
          4);
      const auto copy = [&](bool inside) {
        vectorLoop(
            code, "channel", channels, lanes,
            [&](Expr channel, Expr mask) {
              const Exprs index = sourceOf(row, channel).index;
              sink(tap * room + channel, loadLeft(index, inside, mask), index, mask);
            },
            4);
      };
      code.when(sourceOf(row, 0).inside, [&] { copy(true); }, [&] { copy(false); });
    });
  }

  // Lanes that `mask` leaves out meet zero weights, or nothing.
  Expr loadLeft(const Exprs& index, bool inside, Expr mask) {
    if (!problem_.leftIsBytes) return ports_.load(*code_, 0, index, inside && mask);
    const Expr zero = ports_.load(*code_, 2, {});
    return asOperand(inside ? ports_.load(*code_, 0, index, mask) : zero, zero, dot_.left);
  }

  void copyRight(Depth depth, Expr panel) {
    LoopBuilder& code = *code_;
    code.comment("pack a panel of the right operand");
    const Chunks panels{problem_.columns, tile_.columns()};
    const auto source = [&](Expr k, Expr column) {
      return problem_.right(batch_, 0, firstStep(depth) + k, panels.begin(panel) + column);
    };
    packPanel(code, ports_, {1, steps(depth), panels.length(panel), source}, right_, 0, tile_.columns(),
              tile_.lanes);
  }

  Expr columnOf(int vector) const {
    return vector * tile_.lanes * dot_.depth + laneIndex(tile_.lanes * dot_.depth);
  }

  // While one panel is in use, its tiles share the work of fetching the next.
  std::vector<Lookahead> nextPanel(Depth depth, Expr tile, Expr panel) {
    if (!problem_.rightIsPacked || rowsOuter()) return {};
    const Expr wraps = eq(panel + 1, panelCount_) && cutsDepth();
    const auto at = [&](Expr p, Expr k) { return ports_.locate(1, problem_.right(batch_, p, k, 0)); };
    const auto beside = at(firstPanel_ + panel + 1, firstStep(depth));
    if (!beside) return {};
    const Expr start =
        select(wraps, at(firstPanel_, firstStep(depth) + steps(depth))->offset, beside->offset);
    const int64_t sharers = std::max<int64_t>(1, typicalValue(rowShares_.total / rowShares_.count));
    const int perStep = tile_.columns() * dot_.depth;
    return {{beside->buffer, code_->let("next_panel", start + tile * (steps(depth) * perStep / sharers)),
             static_cast<double>(perStep) / static_cast<double>(sharers)}};
  }

  void multiplyTile(Depth depth, Expr localTile, Expr localPanel) {
    LoopBuilder& code = *code_;
    const Expr tile = firstTile_ + localTile;
    const Expr panel = firstPanel_ + localPanel;
    const Expr row = code.let("first_row", rowTiles_.begin(tile));
    const Expr slot = cutsDepth() ? (localPanel * blockTiles_ + localTile) * tile_.rows * tile_.columns() : 0;
    const std::vector<Lookahead> lookaheads = nextPanel(depth, localTile, localPanel);
    const auto right = [&](Expr first) {
      return [&, first](int v, Expr k) {
        if (!problem_.rightIsPacked) return code.load(right_, (first + k) * tile_.columns() + columnOf(v));
        return ports_.load(code, 1, problem_.right(batch_, panel, firstStep(depth) + first + k, columnOf(v)));
      };
    };

    const Expr isLast =
        eq(depth.taps + 1, tapChunks_.count()) && eq(depth.channels + 1, channelChunks_.count());
    code.when(isLast, [&] { prefetchOutput(row, panel); });
    const bool inRegisters = finishesInRegisters();
    rowTiles_.forHeight(code, tile, [&](int height) {
      RegisterTile sums(code, tile_.withRows(height));
      if (copiesLeft_) {
        const Expr local = code.let("local_row", rowsOuter() ? 0 : row - firstRow());
        sums.accumulate(
            steps(depth),
            [&](int r, Expr k) {
              return code.load(left_, ((local + r) * leftStride_ + k) * dot_.depth + laneIndex(dot_.depth));
            },
            right(0), lookaheads);
        if (problem_.operand) scale(sums, local, height, panel);
      } else {
        forEachTap([&](const Exprs& tap) {
          const auto left = [&](int r, Expr k) {
            return ports_.load(
                code, 0, problem_.left(batch_, row + r, tap, channelChunks_.begin(depth.channels) + k).index);
          };
          sums.accumulate(channelChunks_.length(depth.channels), left,
                          right(flatten(tap, toShape(problem_.taps)) * channels_), lookaheads);
        });
      }
      if (inRegisters) return finishInRegisters(sums, row, height, panel);
      sums.spill(sums_, slot, tile_.columns(), firstStep(depth) > 0);
    });
    code.when(isLast && !inRegisters, [&] { finishTile(row, rowTiles_.height(tile), panel, slot); });
  }

  void scale(RegisterTile& sums, Expr localRow, int height, Expr panel) {
    Exprs rowSteps, columnSteps;
    for (int r = 0; r < height; ++r) rowSteps.push_back(code_->load(rowSteps_, localRow + r));
    for (int v = 0; v < tile_.vectors; ++v) {
      const Exprs columns = problem_.right(batch_, panel, 0, v * tile_.lanes + laneIndex(tile_.lanes));
      columnSteps.push_back(ports_.load(*code_, kColumnStepsInput, columns));
    }
    sums.scaleBy(rowSteps, columnSteps);
  }

  // The lines then arrive during the multiplying, and the epilogue does not wait for them.
  void prefetchOutput(Expr firstRow, Expr panel) {
    code_->loop(
        "row", tile_.rows,
        [&](Expr r) {
          for (int column = 0; column < tile_.columns(); column += kFloatsPerLine) {
            prefetchMoving(
                *code_,
                ports_.accessesAfter(problem_.output(batch_, firstRow + r, panel * tile_.columns() + column)),
                r, Cache::L1);
          }
        },
        tile_.rows);
  }

  void finishInRegisters(RegisterTile& sums, Expr firstRow, int height, Expr panel) {
    withStretch(*code_, panel, problem_.columns, tile_.vectors, tile_.lanes, [&](const Stretch& stretch) {
      for (int v = 0; v < std::ssize(stretch.indices); ++v) {
        for (int r = 0; r < height; ++r) {
          ports_.store(*code_, problem_.output(batch_, firstRow + r, stretch.indices[v]), sums.sum(r, v),
                       stretch.masks[v]);
        }
      }
    });
  }

  void finishTile(Expr firstRow, Expr height, Expr panel, Expr slot) {
    LoopBuilder& code = *code_;
    code.comment("epilogue");
    // Two registers at a time, so that a long chain such as GELU's has another to overlap with.
    const int lanes = tile_.lanes * (tile_.vectors % 2 == 0 ? 2 : 1);
    withStretch(code, panel, problem_.columns, tile_.columns() / lanes, lanes, [&](const Stretch& stretch) {
      code.loop("row", height, [&](Expr r) {
        for (int v = 0; v < std::ssize(stretch.indices); ++v) {
          const Expr sum = code.load(sums_, slot + r * tile_.columns() + v * lanes + laneIndex(lanes));
          ports_.store(code, problem_.output(batch_, firstRow + r, stretch.indices[v]), sum,
                       stretch.masks[v]);
        }
      });
    });
  }

  Kernel& kernel_;
  Ports& ports_;
  const Contraction& problem_;
  const TileShape tile_;
  const DotProduct& dot_;
  const Expr channels_;  ///< Counted in steps of k.
  const RowTiles rowTiles_;
  const Expr panels_, blockTiles_, blockPanels_;
  const DType sumType_;  ///< Once out of the registers.
  const bool copiesLeft_;
  Chunks tapChunks_, channelChunks_;
  Shares rowShares_, panelShares_;
  Expr leftStride_;

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Exprs batch_;
  Expr firstTile_, tileCount_, firstPanel_, panelCount_;
  Buffer left_, right_, sums_, unrounded_, rowSteps_;
};

}  // namespace

void ContractionImplementation::schedule(Kernel& kernel) const {
  ContractionSchedule(kernel, *contractionOf(kernel.node, kernel.ports.moments() != nullptr)).emit();
}

}  // namespace kiln::cpu
