// The instructions that multiply and add, as data. Schedules place them without knowing which they have.
#pragma once

#include <span>

#include "lib/graph/graph.h"
#include "lib/ir/loop_builder.h"
#include "lib/target/target.h"

namespace llvm {
class Value;
}

namespace kiln::cpu {

class DotEmitter;

/// One product of a [rows, depth] matrix by a [depth, columns] one, added to a register of sums. The sums lie
/// row by row and fill the register, and each operand has its `depth` elements side by side.
struct DotProduct {
  /// The processors that have it as an instruction. Any other expands it into plain arithmetic.
  struct Native {
    std::string_view feature;
    int vectorBits;
    double perCycle;
    llvm::Value* (*emit)(DotEmitter&);
    std::string_view family;  ///< What the processor's name starts with, where rates differ by maker.
  };

  /// Of an instruction that works on tiles in registers of its own, as AMX does. Each holds `rows` vectors.
  struct Tiles {
    int steps = 1;  ///< Of the sum, that one instruction takes.
    int registers = 0;
    double loadCycles = 0;  ///< For one tile, from L2.
  };

  int knob;  ///< The value of the knob "dot". Tuning records hold it, so it never changes.
  std::string_view name;
  DType left, right, sum;
  int depth;
  int rows;
  /// Registers that it needs beside its operands.
  int temporaries;
  std::span<const Native> natives;
  Tiles tiles;

  bool takesTiles() const { return tiles.registers > 0; }
  /// The channels that one instruction takes.
  int64_t channels() const { return int64_t{depth} * tiles.steps; }
  /// The vectors of sums in one of its registers.
  int vectorsOfSums() const { return takesTiles() ? rows : 1; }
  /// The products that it adds to each lane of a vector, over all of its vectors.
  int productsPerLane() const { return depth * tiles.steps * vectorsOfSums(); }
  /// A microcontroller's integer sums share the general registers with addresses and widened operands.
  int registersOn(const CpuSpec& cpu) const {
    return cpu.isBareMetal() && !isFloat(sum) ? 7 : cpu.vectorRegisters;
  }
  int rightBytes() const { return depth * bytesOf(right); }
  /// Whether the right operand is stored narrower than it is multiplied.
  bool widens() const { return bytesOf(right) < bytesOf(left); }
  const Native* nativeOn(const CpuSpec& cpu) const;
  /// How many of them a core starts in a cycle.
  double perCycle(const CpuSpec& cpu) const;
  /// The time of one multiplication, over that in f32.
  double timeBesideFloats(const CpuSpec& cpu) const;

  /// `left` is one row for all lanes or one for each, in whatever integer type has the bits; or `rows` rows.
  Expr multiplyAdd(LoopBuilder& code, Expr total, Expr left, Expr right) const;
  /// An operand of one that takes tiles: `count` rows that lie `stride` apart, of which `first` is the first.
  Expr loadTile(LoopBuilder& code, const Access& first, Expr stride, int count) const;
  void storeTile(LoopBuilder& code, const Access& to, Expr sums) const;
};

std::span<const DotProduct> dotProducts();
/// The one that a config names. f32's needs no knob.
const DotProduct& dotOf(const Config& config);
inline const DotProduct& floatDot() { return dotOf({}); }
/// Those of two `operand`s that can take this many channels with none left over, or that pad them to tiles.
std::vector<const DotProduct*> dotsOf(DType operand, int64_t channels);

/// The best one that takes no tiles, for a product of bytes in which each weight meets `rows` inputs.
const DotProduct& byteDot(const CpuSpec& cpu, int64_t rows);
/// The best of `dotsOf` that leaves no channel over.
const DotProduct& fastestDot(DType operand, int64_t channels, const CpuSpec& cpu);
inline const DotProduct& halfwordDot(const CpuSpec& cpu) { return fastestDot(DType::I16, 2, cpu); }

}  // namespace kiln::cpu
