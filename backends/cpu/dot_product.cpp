#include "backends/cpu/dot_product.h"

#include <fmt/core.h>

#include "backends/cpu/intrinsics.h"

namespace kiln::cpu {

Expr DotProduct::multiplyAdd(LoopBuilder& code, Expr total, Expr left, Expr right) const {
  if (isFloat(sum)) return fma(left, right, total);
  const Expr result = makeVar("sum", sum, total->lanes);
  code.emit(stmt::Intrinsic{
      .name = fmt::format("{}{}", kDotPrefix, name), .results = {result}, .args = {total, left, right}});
  return result;
}

Dot byteDot(const CpuSpec& cpu, int64_t rows) {
  // Widening a weight at each load costs less than fetching twice the bytes, until it is used this often.
  constexpr int64_t kManyRows = 2048;
  if (cpu.has("avx512vnni") || cpu.has("avxvnni")) return Dot::UnsignedQuads;
  if (cpu.isX86()) return rows < kManyRows ? Dot::NarrowPairs : Dot::Pairs;
  return cpu.has("dotprod") || cpu.has("dsp") ? Dot::SignedQuads : Dot::Singles;
}

Dot halfwordDot(const CpuSpec& cpu) { return cpu.has("neon") ? Dot::Singles : Dot::Pairs; }

}  // namespace kiln::cpu
