#include "backends/cpu/schedules/register_tile.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/costs.h"

namespace kiln::cpu {
namespace {

constexpr int kUnroll = 4;
// Each row needs a general register for its address.
constexpr int kMostRows = 8;

// What the cores that matter have in common.
constexpr double kFmasPerCycle = 2;
constexpr double kLoadsPerCycle = 2;
constexpr double kFmaLatency = 4;
constexpr double kWideningCycles = 0.25;

}  // namespace

TileShape TileShape::of(const Config& config, const Target& target) {
  return {static_cast<int>(config.at("rows")), static_cast<int>(config.at("vectors")), floatLanes(target),
          config.contains("dot") ? static_cast<Dot>(config.at("dot")) : Dot::Fma};
}

Config TileShape::withKnobs(Config config) const {
  config.insert({{"rows", rows}, {"vectors", vectors}});
  if (which != Dot::Fma) config["dot"] = static_cast<int64_t>(which);
  return config;
}

bool TileShape::fits(const Target& target) const {
  const int operands = (rows == 1 ? 2 : vectors + 1) + dot().temporaries;
  return rows >= 1 && rows <= kMostRows && vectors >= 1 && vectors <= 8 &&
         rows * vectors + operands <= dot().registersOn(target.cpu);
}

std::vector<TileShape> TileShape::candidates(const Target& target, int64_t rows, Dot which) {
  std::vector<TileShape> shapes;
  for (const int vectors : {2, 4, 3, 1, 8}) {
    TileShape shape{static_cast<int>(std::clamp<int64_t>(rows, 1, kMostRows)), vectors, floatLanes(target),
                    which};
    while (shape.rows > 0 && !shape.fits(target)) --shape.rows;
    if (shape.rows > 0) shapes.push_back(shape);
  }
  return shapes;
}

double TileShape::cyclesPerStep(int64_t total) const {
  const auto tiles = static_cast<double>(divideUp(total, rows));
  const double height = static_cast<double>(total) / std::max(tiles, 1.0);
  if (lanes == 1) return tiles * (height * vectors + height + vectors);  // One instruction at a time.
  // The right operand streams from a slower cache than the left, so a short, wide tile pays a little more.
  const double widening = which == Dot::NarrowPairs ? kWideningCycles : 0;
  return tiles *
         (std::max({height * vectors / kFmasPerCycle, (height + vectors) / kLoadsPerCycle, kFmaLatency}) +
          (0.15 + widening) * vectors);
}

std::vector<Config> variedWithinRegisters(const Config& config, std::map<std::string, Ints> knobs,
                                          const Target& target) {
  knobs["rows"] = {1, 2, 3, 4, 5, 6, 7, 8};
  knobs["vectors"] = {1, 2, 3, 4, 6, 8};
  std::vector<Config> configs = varied(config, knobs);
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

RegisterTile::RegisterTile(LoopBuilder& code, TileShape shape) : code_(code), shape_(shape) {
  for (int i = 0; i < shape.rows * shape.vectors; ++i)
    sums_.push_back(code.declare("sum", constant(shape.dot().sum, 0), shape.lanes));
}

void RegisterTile::step(Expr k, const Operand& left, const Operand& right) {
  Exprs columns;
  for (int v = 0; v < shape_.vectors; ++v) columns.push_back(right(v, k));
  auto sum = sums_.begin();
  for (int row = 0; row < shape_.rows; ++row) {
    const Expr factor = left(row, k);
    for (const Expr column : columns) {
      code_.assign(*sum, shape_.dot().multiplyAdd(code_, code_.read(*sum), factor, column));
      ++sum;
    }
  }
}

void RegisterTile::accumulate(Expr depth, const Operand& left, const Operand& right,
                              const std::vector<Lookahead>& lookaheads) {
  code_.loop("k", depth / kUnroll, [&](Expr group) {
    for (const Lookahead& ahead : lookaheads) {
      const auto stride = static_cast<int64_t>(std::ceil(ahead.perStep * kUnroll));
      for (int64_t at = 0; at < stride; at += kLineBytes / bytesOf(ahead.buffer->dtype))
        prefetch(code_, ahead.buffer, ahead.start + group * stride + at, Cache::L2);
    }
    for (int i = 0; i < kUnroll; ++i) step(group * kUnroll + i, left, right);
  });
  const Expr done = depth / kUnroll * kUnroll;
  if (!depth.isConst()) return code_.loop("k", depth % kUnroll, [&](Expr i) { step(done + i, left, right); });
  for (int64_t k = done.value(); k < depth.value(); ++k) step(k, left, right);
}

void RegisterTile::spill(const Buffer& buffer, Expr offset, Expr add) {
  const auto emit = [&](bool adding) {
    for (int i = 0; i < std::ssize(sums_); ++i) {
      const Expr at = offset + i * shape_.lanes + laneIndex(shape_.lanes);
      const Expr sum = code_.read(sums_[i]);
      code_.store(buffer, at, adding ? sum + code_.load(buffer, at) : sum);
    }
  };
  code_.when(add, [&] { emit(true); }, [&] { emit(false); });
}

}  // namespace kiln::cpu
