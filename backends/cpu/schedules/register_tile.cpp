#include "backends/cpu/schedules/register_tile.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/costs.h"
#include "lib/support/error.h"

namespace kiln::cpu {
namespace {

constexpr int kUnroll = 4;

// What Skylake, Zen and Neoverse cores have in common.
constexpr double kLoadsPerCycle = 2;
constexpr double kFmaLatency = 4;
// For each vector of the right operand, which streams from a slower cache than the left. Measured on Zen 3.
constexpr double kStreamingCycles = 0.15;
constexpr double kWideningCycles = 0.25;

// Lanes `begin` up to `end` of a vector.
Exprs lanesOf(Expr vector, int begin, int end) {
  Exprs lanes;
  for (int lane = begin; lane < end; ++lane) lanes.push_back(extract(vector, lane));
  return lanes;
}

// The depth of a block is a product of constants and of the lengths of chunks.
bool isMultiple(Expr depth, int unit) {
  const auto isOne = [&](Expr part) { return isMultiple(part, unit); };
  if (depth->op == Op::Mul) return std::ranges::any_of(depth->args, isOne) || knownDivisor(depth) % unit == 0;
  return depth->op == Op::Min ? std::ranges::all_of(depth->args, isOne) : knownDivisor(depth) % unit == 0;
}

int wholeInstructions(int rows, const DotProduct& dot) {
  return static_cast<int>(divideUp(rows, dot.rows)) * dot.rows;
}

}  // namespace

TileShape TileShape::of(const Config& config, const Target& target) {
  return {static_cast<int>(config.at("rows")), static_cast<int>(config.at("vectors")), floatLanes(target),
          &dotOf(config)};
}

Config TileShape::withKnobs(Config config) const {
  config.insert({{"rows", rows}, {"vectors", vectors}});
  if (dot != &floatDot()) config["dot"] = dot->knob;
  return config;
}

bool TileShape::fits(const Target& target) const {
  if (dot->takesTiles()) {
    const int64_t down = divideUp(rows, dot->rows);
    return rows >= 1 && vectors >= 1 && down * vectors + down + vectors <= dot->tiles.registers;
  }
  const int operands = (rows == 1 ? 2 : vectors * dot->rows + 1) + dot->temporaries;
  return rows >= 1 && vectors >= 1 && lanes % dot->rows == 0 &&
         wholeInstructions(rows, *dot) * vectors + operands <= dot->registersOn(target.cpu);
}

std::vector<TileShape> TileShape::candidates(const Target& target, int64_t rows, const DotProduct& dot,
                                             int mostRows) {
  std::vector<TileShape> shapes;
  if (dot.takesTiles()) mostRows = 2 * dot.rows;
  for (const int vectors : {2, 4, 3, 1, 8}) {
    TileShape shape{static_cast<int>(std::clamp<int64_t>(rows, 1, mostRows)), vectors, floatLanes(target),
                    &dot};
    while (shape.rows > 0 && !shape.fits(target)) --shape.rows;
    if (shape.rows > 0) shapes.push_back(shape);
  }
  return shapes;
}

double TileShape::cyclesPerStep(int64_t total, const CpuSpec& cpu) const {
  const auto tiles = static_cast<double>(divideUp(total, rows));
  const double height = static_cast<double>(total) / std::max(tiles, 1.0);
  if (dot->takesTiles()) {
    const double down = std::ceil(height / dot->rows);
    return tiles * std::max(down * vectors / dot->perCycle(cpu), (down + vectors) * dot->tiles.loadCycles) /
           dot->tiles.steps;
  }
  if (lanes == 1) return tiles * (height * vectors + height + vectors);  // One instruction at a time.
  return tiles * (std::max({height * vectors / dot->perCycle(cpu), (height + vectors) / kLoadsPerCycle,
                            kFmaLatency}) +
                  (kStreamingCycles + (dot->widens() ? kWideningCycles : 0)) * vectors);
}

std::vector<Config> variedWithinRegisters(const Config& config, std::map<std::string, Ints> knobs,
                                          const Target& target, int mostRows) {
  for (int rows = 1; rows <= mostRows; ++rows) knobs["rows"].push_back(rows);
  knobs["vectors"] = {1, 2, 3, 4, 6, 8};
  std::vector<Config> configs = varied(config, knobs);
  for (Config& each : configs) {
    // A wider tile gives up the rows that no longer fit.
    while (each.at("vectors") > config.at("vectors") && each.at("rows") > 1 &&
           !TileShape::of(each, target).fits(target))
      --each["rows"];
  }
  std::erase_if(configs, [&](const Config& each) { return !TileShape::of(each, target).fits(target); });
  return configs;
}

RowTiles::RowTiles(Expr total, int height)
    : total_(total), count_(ceilDiv(total, height)), tallest_(height) {}

Expr RowTiles::begin(Expr tile) const {
  if (!total_.isConst()) return min(tile * tallest_, total_);
  return tile * (total_ / count_) + min(tile, total_ % count_);
}

Expr RowTiles::height(Expr tile) const {
  if (!total_.isConst()) return total_ % tallest_ == 0 ? tallest_ : min(total_ - tile * tallest_, tallest_);
  return total_ / count_ + select(tile < total_ % count_, 1, 0);
}

void RowTiles::forHeight(LoopBuilder& code, Expr tile, const std::function<void(int)>& body) const {
  if (total_.isConst()) {
    const int shorter = static_cast<int>((total_ / count_).value());
    return code.when(
        total_ % count_ > 0 && tile < total_ % count_, [&] { body(shorter + 1); }, [&] { body(shorter); });
  }
  const std::function<void(int)> tryFrom = [&](int rows) {
    code.when(rows == 1 || eq(height(tile), rows), [&] { body(rows); }, [&] { tryFrom(rows - 1); });
  };
  tryFrom(tallest_);
}

void RowTiles::forPaddedHeight(LoopBuilder& code, Expr tile, const std::function<void(int)>& body) const {
  if (total_.isConst()) return forHeight(code, tile, body);
  const int third = static_cast<int>(divideUp(tallest_, 3));
  const std::function<void(int)> tryFrom = [&](int rows) {
    code.when(
        rows <= third || height(tile) > rows - third, [&] { body(rows); }, [&] { tryFrom(rows - third); });
  };
  tryFrom(tallest_);
}

RegisterTile::RegisterTile(LoopBuilder& code, TileShape shape) : code_(code), shape_(shape) {
  const int vectorsInEach = shape.dot->vectorsOfSums();
  for (int i = 0; i < wholeInstructions(shape.rows, *shape.dot) * shape.vectors / vectorsInEach; ++i)
    sums_.push_back(code.declare("sum", constant(shape.dot->sum, 0), shape.lanes * vectorsInEach));
}

// The last tile of the left operand reads past its rows, where the schedule must leave room.
void RegisterTile::stepByTiles(Expr k, const Operand& left, const Operand& right) {
  const DotProduct& dot = *shape_.dot;
  const auto locate = [&](const Operand& operand, int rowOrVector, Expr step) {
    const Block loads = code_.collect([&] { operand(rowOrVector, step); });
    KILN_CHECK(loads.size() == 1);
    return std::get<stmt::Load>(loads[0]).from;
  };
  Exprs columns;
  for (int v = 0; v < shape_.vectors; ++v) {
    const Access first = locate(right, v, k);
    columns.push_back(
        dot.loadTile(code_, first, locate(right, v, k + 1).offset - first.offset, dot.tiles.steps));
  }
  auto sum = sums_.begin();
  for (int row = 0; row < shape_.rows; row += dot.rows) {
    Access first = locate(left, row, k);
    first.lanes *= dot.tiles.steps;
    const Expr factor = dot.loadTile(code_, first, locate(left, row + 1, k).offset - first.offset, dot.rows);
    for (const Expr column : columns) {
      code_.assign(*sum, dot.multiplyAdd(code_, code_.read(*sum), factor, column));
      ++sum;
    }
  }
}

// Only whole tiles can leave their registers.
void RegisterTile::storeTiles() {
  const int size = shape_.dot->rows * shape_.lanes;
  stored_ = code_.allocate("tiles", shape_.dot->sum, Scope::Private, std::ssize(sums_) * size);
  for (int i = 0; i < std::ssize(sums_); ++i)
    shape_.dot->storeTile(code_, LoopBuilder::access(stored_, i * size + laneIndex(size)),
                          code_.read(sums_[i]));
}

void RegisterTile::step(Expr k, const Operand& left, const Operand& right) {
  const DotProduct& dot = *shape_.dot;
  Exprs columns;
  for (int v = 0; v < shape_.vectors; ++v) columns.push_back(right(v, k));
  auto sum = sums_.begin();
  for (int row = 0; row < shape_.rows; row += dot.rows) {
    Expr factor = left(row, k);
    for (int next = row + 1; next < row + dot.rows; ++next) {
      const Expr below = left(std::min(next, shape_.rows - 1), k);
      factor = pack(joined(lanesOf(factor, 0, factor->lanes), lanesOf(below, 0, below->lanes)));
    }
    for (int part = 0; part < dot.rows; ++part) {
      for (const Expr column : columns) {
        const int length = column->lanes / dot.rows;
        const Expr own = dot.rows == 1 ? column : pack(lanesOf(column, part * length, (part + 1) * length));
        code_.assign(*sum, dot.multiplyAdd(code_, code_.read(*sum), factor, own));
        ++sum;
      }
    }
  }
}

void RegisterTile::scaleBy(Exprs rowSteps, Exprs columnSteps) {
  rowSteps_ = std::move(rowSteps);
  columnSteps_ = std::move(columnSteps);
}

Expr RegisterTile::sum(int row, int vector) {
  const Expr value = unscaledSum(row, vector);
  return rowSteps_.empty() ? value : cast(DType::F32, value) * columnSteps_[vector] * rowSteps_[row];
}

Expr RegisterTile::unscaledSum(int row, int vector) {
  const int rows = shape_.dot->rows, columns = shape_.lanes / rows;
  if (shape_.dot->takesTiles()) {
    const int tile = row / rows * shape_.vectors + vector;
    return code_.load(stored_, (tile * rows + row % rows) * shape_.lanes + laneIndex(shape_.lanes));
  }
  if (rows == 1) return code_.read(sums_[row * shape_.vectors + vector]);
  Exprs lanes;
  for (int part = 0; part < rows; ++part) {
    const Expr sums = code_.read(sums_[(row / rows * rows + part) * shape_.vectors + vector]);
    lanes = joined(lanes, lanesOf(sums, row % rows * columns, (row % rows + 1) * columns));
  }
  return pack(lanes);
}

void RegisterTile::accumulate(Expr depth, const Operand& left, const Operand& right,
                              const std::vector<Lookahead>& lookaheads) {
  const bool byTiles = shape_.dot->takesTiles();
  const int together = byTiles ? shape_.dot->tiles.steps : kUnroll;
  code_.loop("k", depth / together, [&](Expr group) {
    for (const Lookahead& ahead : lookaheads) {
      const auto stride = static_cast<int64_t>(std::ceil(ahead.perStep * together));
      for (int64_t at = 0; at < stride; at += kLineBytes / bytesOf(ahead.buffer->dtype))
        prefetch(code_, ahead.buffer, ahead.start + group * stride + at, ahead.into);
    }
    if (byTiles) return stepByTiles(group * together, left, right);
    for (int i = 0; i < kUnroll; ++i) step(group * kUnroll + i, left, right);
  });
  KILN_CHECK(!byTiles || isMultiple(depth, together));
  if (byTiles) return storeTiles();
  const Expr done = depth / kUnroll * kUnroll;
  if (!depth.isConst()) return code_.loop("k", depth % kUnroll, [&](Expr i) { step(done + i, left, right); });
  for (int64_t k = done.value(); k < depth.value(); ++k) step(k, left, right);
}

void RegisterTile::spill(const Buffer& buffer, Expr offset, Expr stride, Expr add) {
  const auto emit = [&](bool adding) {
    for (int row = 0; row < shape_.rows; ++row) {
      for (int v = 0; v < shape_.vectors; ++v) {
        const Expr at = offset + row * stride + v * shape_.lanes + laneIndex(shape_.lanes);
        code_.store(buffer, at, adding ? sum(row, v) + code_.load(buffer, at) : sum(row, v));
      }
    }
  };
  code_.when(add, [&] { emit(true); }, [&] { emit(false); });
}

}  // namespace kiln::cpu
