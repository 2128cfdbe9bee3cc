#include "backends/cpu/dot_product.h"

#include <algorithm>
#include <tuple>

#include "backends/cpu/intrinsics.h"
#include "lib/ir/conversion.h"
#include "lib/support/error.h"

namespace kiln::cpu {
namespace {

// Widening a weight at each load costs less than fetching twice the bytes, until it is used this often.
// Measured on Zen 3.
constexpr int64_t kManyRows = 2048;

const DotProduct& fastest(const CpuSpec& cpu, int64_t rows,
                          const std::function<bool(const DotProduct&)>& fits) {
  return *std::ranges::max_element(dotProducts(), {}, [&](const DotProduct& dot) {
    // A matrix instruction wastes the rows that it is not given.
    const double products =
        dot.perCycle(cpu) * dot.productsPerLane() * std::min(1.0, static_cast<double>(rows) / dot.rows);
    const int burden = rows < kManyRows ? bytesOf(dot.right) : static_cast<int>(dot.widens());
    return std::tuple(fits(dot), dot.nativeOn(cpu) != nullptr, products, -burden, -dot.rows, dot.depth);
  });
}

}  // namespace

const DotProduct::Native* DotProduct::nativeOn(const CpuSpec& cpu) const {
  const auto found = std::ranges::find_if(natives, [&](const Native& native) {
    const bool present =
        native.feature == "sse2" ? cpu.isX86() : cpu.has(native.feature);  // Every x86-64 has it.
    return present && native.vectorBits == cpu.vectorBytes * 8 && cpu.name.starts_with(native.family);
  });
  return found == natives.end() ? nullptr : &*found;
}

double DotProduct::perCycle(const CpuSpec& cpu) const {
  // Two units in every core that matters. An expansion takes a multiplication and an addition for each term.
  if (this == &floatDot()) return 2.0 / cpu.vectorPasses;
  if (nativeOn(cpu) != nullptr) return nativeOn(cpu)->perCycle / cpu.vectorPasses;
  // Narrow floats are widened first, which takes as long again.
  return 1.0 / (cpu.vectorPasses * productsPerLane() * (isFloat(sum) ? 2 : 1));
}

double DotProduct::timeBesideFloats(const CpuSpec& cpu) const {
  return floatDot().perCycle(cpu) / (perCycle(cpu) * productsPerLane());
}

Expr DotProduct::multiplyAdd(LoopBuilder& code, Expr total, Expr left, Expr right) const {
  if (this == &floatDot()) return fma(left, right, total);
  right = toStorage(right, this->right);  // A port widens the halves that it loads.
  const Expr result = makeVar("sum", sum, total->lanes);
  code.emit(stmt::Intrinsic{
      .name = std::string(kDotPrefix) += name, .results = {result}, .args = {total, left, right}});
  return result;
}

Expr DotProduct::loadTile(LoopBuilder& code, const Access& first, Expr stride, int count) const {
  const Expr result = makeVar("tile", first.buffer->dtype, first.lanes * count);
  code.emit(stmt::Intrinsic{
      .name = std::string(kTilePrefix) += name, .results = {result}, .args = {stride}, .reads = {first}});
  return result;
}

void DotProduct::storeTile(LoopBuilder& code, const Access& to, Expr sums) const {
  code.emit(stmt::Intrinsic{.name = std::string(kTilePrefix) += name, .args = {sums}, .writes = {to}});
}

const DotProduct& dotOf(const Config& config) {
  const auto found =
      std::ranges::find(dotProducts(), config.contains("dot") ? config.at("dot") : 0, &DotProduct::knob);
  KILN_CHECK(found != dotProducts().end());
  return *found;
}

std::vector<const DotProduct*> dotsOf(DType operand, int64_t channels) {
  std::vector<const DotProduct*> dots;
  for (const DotProduct& dot : dotProducts()) {
    if (dot.left == operand && dot.right == operand && (dot.takesTiles() || channels % dot.depth == 0))
      dots.push_back(&dot);
  }
  return dots;
}

const DotProduct& byteDot(const CpuSpec& cpu, int64_t rows) {
  return fastest(cpu, rows, [&](const DotProduct& dot) { return !isFloat(dot.sum) && !dot.takesTiles(); });
}

const DotProduct& fastestDot(DType operand, int64_t channels, const CpuSpec& cpu) {
  return fastest(cpu, kManyRows, [&](const DotProduct& dot) {
    return dot.left == operand && dot.right == operand && channels % dot.channels() == 0;
  });
}

}  // namespace kiln::cpu
