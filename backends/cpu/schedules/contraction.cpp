#include "backends/cpu/schedules/contraction.h"

#include <numeric>

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/left_rows.h"
#include "backends/cpu/schedules/moments.h"
#include "backends/cpu/schedules/panel.h"

namespace kiln::cpu {
namespace {

// Cutting the columns makes each task copy its rows again, which costs about as much as reading four columns.
constexpr int64_t kCopyInColumns = 4;

// A sum is written out until it has enough terms to pay for a loop around it. With more than the most, LLVM
// hoists their loads and spills them.
constexpr int64_t kEnoughUnrolled = 9, kMostUnrolled = 32;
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
  }

  // The knobs bound a task's block. Any finer cut goes through the larger operand.
  void shareWork() {
    rowShares_ = {rowTiles_.count(), ceilDiv(rowTiles_.count(), kernel_.knob("block_tiles"))};
    panelShares_ = {panels_, ceilDiv(panels_, kernel_.knob("block_panels"))};
    const Expr batches = product(problem_.batch);
    const Expr work = batches * problem_.rows * problem_.columns * channels_ * elementCount(problem_.taps);
    // Moments must be cut alike however many threads run.
    const Expr threads = ports_.moments() != nullptr ? kernel_.target.cpu.threads : kernel_.threads;
    if (typicalValue(problem_.rows) * (copiesLeft_ ? kCopyInColumns : 1) >= typicalValue(problem_.columns)) {
      spreadOverThreads(rowShares_, panelShares_, /*isFree=*/rowsOuter(), batches, work, threads);
    } else {
      spreadOverThreads(panelShares_, rowShares_, /*isFree=*/!copiesLeft_, batches, work, threads);
    }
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
    for (size_t axis = looped.size(); axis-- > 0;) {
      const Expr depth = product(unrolled) * channels_;
      if ((depth < kEnoughUnrolled && depth * looped[axis] <= kMostUnrolled) != true) break;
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
    if (copiesLeft_)
      left_.emplace(kernel_, *code_, problem_, batch_, (rowsOuter() ? 1 : blockTiles_) * tile_.rows,
                    tapChunks_.size * channelChunks_.size);
    if (!problem_.rightIsPacked)
      right_ = scratch("right", dot_.right,
                       panelDepth(tapChunks_.size * channelChunks_.size, tile_.lanes) * tile_.columns());
  }

  Expr firstStep(const DepthBlock& depth) const { return depth.firstTap * channels_ + depth.firstChannel; }
  Expr firstRow() const { return rowTiles_.begin(firstTile_); }

  void multiplyRows(Expr share) {
    LoopBuilder& code = *code_;
    firstTile_ = code.let("first_tile", rowShares_.begin(share));
    tileCount_ = code.let("tiles", rowShares_.end(share) - rowShares_.begin(share));
    code.loop("taps", tapChunks_.count(), [&](Expr taps) {
      code.loop("channels", channelChunks_.count(), [&](Expr channels) {
        isLastBlock_ = eq(taps + 1, tapChunks_.count()) && eq(channels + 1, channelChunks_.count());
        multiplyBlock({tapChunks_.begin(taps), tapChunks_.length(taps), channelChunks_.begin(channels),
                       channelChunks_.length(channels)});
      });
    });
  }

  void multiplyBlock(const DepthBlock& depth) {
    if (rowsOuter()) {
      return code_->loop("tile", tileCount_, [&](Expr tile) {
        if (copiesLeft_)
          left_->copy(depth, rowTiles_.begin(firstTile_ + tile), rowTiles_.height(firstTile_ + tile));
        code_->loop("panel", panelCount_, [&](Expr panel) { multiplyTile(depth, tile, panel); });
      });
    }
    if (copiesLeft_) left_->copy(depth, firstRow(), rowTiles_.begin(firstTile_ + tileCount_) - firstRow());
    code_->loop("panel", panelCount_, [&](Expr panel) {
      if (!problem_.rightIsPacked) copyRight(depth, firstPanel_ + panel);
      code_->loop("tile", tileCount_, [&](Expr tile) { multiplyTile(depth, tile, panel); });
    });
  }

  void copyRight(const DepthBlock& depth, Expr panel) {
    LoopBuilder& code = *code_;
    code.comment("pack a panel of the right operand");
    const Chunks panels{problem_.columns, tile_.columns()};
    const auto source = [&](Expr k, Expr column) {
      return problem_.right(batch_, 0, firstStep(depth) + k, panels.begin(panel) + column);
    };
    packPanel(code, ports_, {1, depth.steps(), panels.length(panel), source}, right_, 0, tile_.columns(),
              tile_.lanes);
  }

  Expr columnOf(int vector) const {
    return vector * tile_.lanes * dot_.depth + laneIndex(tile_.lanes * dot_.depth);
  }

  // While one panel is in use, its tiles share the work of fetching the next.
  std::vector<Lookahead> nextPanel(const DepthBlock& depth, Expr tile, Expr panel) {
    if (!problem_.rightIsPacked || rowsOuter()) return {};
    const Expr wraps = eq(panel + 1, panelCount_) && cutsDepth();
    const auto at = [&](Expr p, Expr k) { return ports_.locate(1, problem_.right(batch_, p, k, 0)); };
    const auto beside = at(firstPanel_ + panel + 1, firstStep(depth));
    if (!beside) return {};
    const Expr start =
        select(wraps, at(firstPanel_, firstStep(depth) + depth.steps())->offset, beside->offset);
    const int64_t sharers = std::max<int64_t>(1, typicalValue(rowShares_.total / rowShares_.count));
    const int perStep = tile_.columns() * dot_.depth;
    return {{beside->buffer, code_->let("next_panel", start + tile * (depth.steps() * perStep / sharers)),
             static_cast<double>(perStep) / static_cast<double>(sharers)}};
  }

  void multiplyTile(const DepthBlock& depth, Expr localTile, Expr localPanel) {
    LoopBuilder& code = *code_;
    const Expr tile = code.let("tile", firstTile_ + localTile);
    const Expr panel = firstPanel_ + localPanel;
    // Where tiles are of one height, the simplifier can see if their rows share a line of the image.
    const Expr row =
        rowTiles_.areEven() ? rowTiles_.begin(tile) : code.let("first_row", rowTiles_.begin(tile));
    const Expr slot = cutsDepth() ? (localPanel * blockTiles_ + localTile) * tile_.rows * tile_.columns() : 0;
    const std::vector<Lookahead> lookaheads = nextPanel(depth, localTile, localPanel);
    const auto right = [&](Expr first) {
      return [&, first](int v, Expr k) {
        if (!problem_.rightIsPacked) return code.load(right_, (first + k) * tile_.columns() + columnOf(v));
        return ports_.load(code, 1, problem_.right(batch_, panel, firstStep(depth) + first + k, columnOf(v)));
      };
    };

    code.when(isLastBlock_, [&] { prefetchOutput(row, panel); });
    const bool inRegisters = finishesInRegisters();
    rowTiles_.forHeight(code, tile, [&](int height) {
      RegisterTile sums(code, tile_.withRows(height));
      if (copiesLeft_) {
        const Expr local = code.let("local_row", rowsOuter() ? 0 : row - firstRow());
        sums.accumulate(
            depth.steps(), [&](int r, Expr k) { return left_->load(local + r, k); }, right(0), lookaheads);
        if (problem_.operand) scale(sums, local, height, panel);
      } else {
        forEachTap([&](const Exprs& tap) {
          const auto left = [&](int r, Expr k) {
            return ports_.load(code, 0, problem_.left(batch_, row + r, tap, depth.firstChannel + k).index);
          };
          sums.accumulate(depth.channels, left, right(flatten(tap, toShape(problem_.taps)) * channels_),
                          lookaheads);
        });
      }
      if (inRegisters) return finishInRegisters(sums, row, height, panel);
      sums.spill(sums_, slot, tile_.columns(), firstStep(depth) > 0);
    });
    code.when(isLastBlock_ && !inRegisters, [&] { finishTile(row, rowTiles_.height(tile), panel, slot); });
  }

  void scale(RegisterTile& sums, Expr localRow, int height, Expr panel) {
    Exprs rowSteps, columnSteps;
    for (int r = 0; r < height; ++r) rowSteps.push_back(left_->roundingStep(localRow + r));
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
    // Several registers at a time, so that a long chain such as GELU's has others to overlap with.
    const int lanes = tile_.lanes * (tile_.vectors <= 4 ? tile_.vectors : std::gcd(tile_.vectors, 4));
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

  // The task being emitted.
  LoopBuilder* code_ = nullptr;
  Exprs batch_;
  Expr firstTile_, tileCount_, firstPanel_, panelCount_, isLastBlock_;
  std::optional<LeftRows> left_;
  Buffer right_, sums_;
};

}  // namespace

void ContractionImplementation::schedule(Kernel& kernel) const {
  ContractionSchedule(kernel, *contractionOf(kernel.node, kernel.ports.moments() != nullptr)).emit();
}

}  // namespace kiln::cpu
