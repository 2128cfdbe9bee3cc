// The instructions that multiply and add, as data. Each lane of a register of sums gains the products of
// `depth` neighbouring elements of the two operands. The contraction and stencil schedules place them.
#pragma once

#include <array>

#include "lib/ir/loop_builder.h"
#include "lib/target/target.h"

namespace kiln::cpu {

struct DotProduct {
  std::string_view name;
  DType left, right, sum;
  int depth;
  /// Registers that it needs beside its operands.
  int temporaries = 0;

  /// A microcontroller's integer sums share the general registers with addresses and widened operands.
  int registersOn(const CpuSpec& cpu) const {
    return cpu.isBareMetal() && !isFloat(sum) ? 7 : cpu.vectorRegisters;
  }
  int rightBytes() const { return depth * bytesOf(right); }

  /// `right` has `depth` elements for each lane of `total`. `left` has the bits of as many, or of `depth`
  /// elements that all lanes share, in whatever integer type.
  Expr multiplyAdd(LoopBuilder& code, Expr total, Expr left, Expr right) const;
};

/// By the value of the knob "dot". No instruction that saturates, such as x86's `pmaddubsw`, is here.
inline constexpr std::array<DotProduct, 6> kDotProducts = {{
    {"f32", DType::F32, DType::F32, DType::F32, 1},
    {"i16", DType::I16, DType::I16, DType::I32, 1},         // NEON's smlal
    {"i16x2", DType::I16, DType::I16, DType::I32, 2, 1},    // pmaddwd; SMLAD
    {"i16x2_i8", DType::I16, DType::I8, DType::I32, 2, 1},  // The same, on weights that widen as they load
    {"u8x4", DType::U8, DType::I8, DType::I32, 4},          // VNNI's vpdpbusd
    {"i8x4", DType::I8, DType::I8, DType::I32, 4},          // Arm's sdot; two SMLADs
}};
enum class Dot : uint8_t { Fma, Singles, Pairs, NarrowPairs, UnsignedQuads, SignedQuads };

inline const DotProduct& dotProduct(Dot which) { return kDotProducts.at(static_cast<size_t>(which)); }

/// The best one for a product of bytes in which each weight meets `rows` inputs.
Dot byteDot(const CpuSpec& cpu, int64_t rows);
/// The best one for operands of 16 bits.
Dot halfwordDot(const CpuSpec& cpu);

}  // namespace kiln::cpu
