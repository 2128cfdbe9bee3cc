// The innermost loop of every product on a CPU: a tile of sums that stays in vector registers. Output columns
// lie in the lanes, elements of the left operand are broadcast, and the right operand comes packed in panels.
#pragma once

#include <optional>

#include "backends/cpu/dot_product.h"
#include "backends/cpu/intrinsics.h"
#include "backends/cpu/schedules/tiling.h"
#include "lib/graph/graph.h"

namespace kiln::cpu {

/// Unless rows lie a fixed distance apart, each needs a general register for its address.
constexpr int kMostAddressedRows = 8;

struct TileShape {
  int rows, vectors, lanes;
  const DotProduct* dot = &floatDot();

  /// From the knobs "rows", "vectors" and, unless it is f32's, "dot".
  static TileShape of(const Config& config, const Target& target);
  /// The tallest tile of each width that fits the registers, `rows` and `mostRows`.
  static std::vector<TileShape> candidates(const Target& target, int64_t rows,
                                           const DotProduct& dot = floatDot(),
                                           int mostRows = kMostAddressedRows);
  /// `config` with the knobs that `of` reads.
  Config withKnobs(Config config) const;
  TileShape withRows(int height) const { return {height, vectors, lanes, dot}; }
  bool fits(const Target& target) const;

  int columns() const { return vectors * lanes; }
  /// The cycles that one step of the sum takes over `total` rows and one panel.
  double cyclesPerStep(int64_t total, const CpuSpec& cpu) const;
};

/// `config` with one of `knobs`, or one side of its register tile, changed.
std::vector<Config> variedWithinRegisters(const Config& config, std::map<std::string, Ints> knobs,
                                          const Target& target, int mostRows = kMostAddressedRows);

/// Cuts rows into register tiles. A known number is cut evenly, 49 as 4 x 6 + 5 x 5, since a tile of one or
/// two rows would wait on the latency of its few sums.
class RowTiles {
 public:
  RowTiles(Expr total, int height);

  Expr count() const { return count_; }
  bool areEven() const { return total_.isConst() && total_ % count_ == 0; }
  Expr begin(Expr tile) const;
  Expr height(Expr tile) const;
  /// Emits `body` for each height that the tile can have, and branches to the right one.
  void forHeight(LoopBuilder& code, Expr tile, const std::function<void(int)>& body) const;
  /// The same with less code, where there is room to compute a few rows too many.
  void forPaddedHeight(LoopBuilder& code, Expr tile, const std::function<void(int)>& body) const;

 private:
  Expr total_, count_;
  int tallest_;
};

/// Memory to fetch while a tile works: `perStep` elements for each step of the sum, from `start` on.
struct Lookahead {
  Buffer buffer;
  Expr start;
  double perStep = 0;
  Cache into = Cache::L2;
};

class RegisterTile {
 public:
  using Operand = std::function<Expr(int rowOrVector, Expr step)>;

  /// Starts from zero.
  RegisterTile(LoopBuilder& code, TileShape shape);

  /// Adds left(row, k) * right(vector, k) for each k below `depth`.
  void accumulate(Expr depth, const Operand& left, const Operand& right,
                  const std::vector<Lookahead>& lookaheads = {});
  /// From here on, a sum is read as a float, times the steps of its row and its columns: see rounding.h.
  void scaleBy(Exprs rowSteps, Exprs columnSteps);
  Expr sum(int row, int vector);
  /// Writes the rows, `stride` apart, from `offset` on; with `add`, adds to what is there.
  void spill(const Buffer& buffer, Expr offset, Expr stride, Expr add = false);

 private:
  void step(Expr k, const Operand& left, const Operand& right);
  void stepByTiles(Expr k, const Operand& left, const Operand& right);
  void storeTiles();
  Expr unscaledSum(int row, int vector);

  LoopBuilder& code_;
  TileShape shape_;
  /// By row and vector. The rows of one matrix instruction share their registers, each of which has some
  /// columns.
  std::vector<Register> sums_;
  Buffer stored_;
  Exprs rowSteps_, columnSteps_;
};

}  // namespace kiln::cpu
