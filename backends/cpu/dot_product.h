// The instructions that multiply and add, as data. Schedules place them without knowing which they have.
#pragma once

#include <span>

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

  std::string_view name;
  DType left, right, sum;
  int depth;
  int rows;
  /// Registers that it needs beside its operands.
  int temporaries;
  std::span<const Native> natives;
  /// Above 1, it works on tiles, as AMX does: it takes this many steps of the sum at once, with registers of
  /// its own that hold `rows` rows of a whole vector each.
  int steps = 1;

  bool takesTiles() const { return steps > 1; }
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

  /// `left` is one row for all lanes or one for each, in whatever integer type has the bits; or `rows` rows.
  Expr multiplyAdd(LoopBuilder& code, Expr total, Expr left, Expr right) const;
  /// An operand of one that takes tiles: `count` rows that lie `stride` apart, of which `first` is the first.
  Expr loadTile(LoopBuilder& code, const Access& first, Expr stride, int count) const;
};

/// A place in this table is the value of the knob "dot". The first is f32's, which needs no knob.
std::span<const DotProduct> dotProducts();
inline const DotProduct& floatDot() { return dotProducts()[0]; }

/// The best one for a product of bytes in which each weight meets `rows` inputs.
const DotProduct& byteDot(const CpuSpec& cpu, int64_t rows);
/// The best one for operands of 16 bits.
const DotProduct& halfwordDot(const CpuSpec& cpu);

}  // namespace kiln::cpu
