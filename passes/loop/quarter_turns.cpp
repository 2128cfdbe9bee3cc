// A moderate angle subtracts a multiple of pi / 2, piece by piece (Cody and Waite). A large one is multiplied
// by as many digits of 2 / pi as its exponent calls for, and whole turns are dropped from each exact product
// (Payne and Hanek).
#include "passes/loop/quarter_turns.h"

#include <array>
#include <cmath>
#include <numbers>

namespace kiln {
namespace {

// Below this, a count of quarter turns times a piece of pi / 2 is exact.
constexpr double kLargeAngle = 0x1p28;
// Adding this to a number below 2^51 rounds it, and leaves the integer in the low bits.
constexpr double kRounder = 0x1.8p52;

// 2 / pi in base 2^24: enough for the largest F64, and for all the bits that may then cancel.
constexpr std::array<int32_t, 49> kDigits = {
    0xa2f983, 0x6e4e44, 0x1529fc, 0x2757d1, 0xf534dd, 0xc0db62, 0x95993c, 0x439041, 0xfe5163, 0xabdebb,
    0xc561b7, 0x246e3a, 0x424dd2, 0xe00649, 0x2eea09, 0xd1921c, 0xfe1deb, 0x1cb129, 0xa73ee8, 0x8235f5,
    0x2ebb44, 0x84e99c, 0x7026b4, 0x5f7e41, 0x3991d6, 0x398353, 0x39f49c, 0x845f8b, 0xbdf928, 0x3b1ff8,
    0x97ffde, 0x05980f, 0xef2f11, 0x8b5a0a, 0x6d1f6d, 0x367ecf, 0x27cb09, 0xb74f46, 0x3f669e, 0x5fea2d,
    0x7527ba, 0xc7ebe5, 0xf17b3d, 0x0739f7, 0x8a5292, 0xea6bfb, 0x5fb11f, 0x8d5d08, 0x560330};
constexpr int kDigitsForF32 = 9;

Expr abs(Expr x) { return apply(Op::Abs, {x}); }

// Exact. From 2^54 on, x is a multiple of 4.
Expr withoutWholeTurns(Expr x) {
  const Expr size = abs(x), rest = size - (size + 0x1p54 - 0x1p54);
  return select(size < 0x1p54, select(x < 0, -rest, rest), 0);
}

// In quarter turns, as the sum of two numbers.
std::pair<Expr, Expr> withinOneTurn(LoopBuilder& code, Expr angle, int digits) {
  // Each half has at most 27 bits, so its product with a digit is exact.
  const Expr upperHalf = bitcast(DType::F64, bitcast(DType::I64, angle) & -(int64_t{1} << 27));
  const std::array halves = {code.declare("half", upperHalf), code.declare("half", angle - upperHalf)};
  const Register high = code.declare("high", constant(DType::F64, 0), angle->lanes);
  const Register low = code.declare("low", constant(DType::F64, 0), angle->lanes);
  code.loop("place", digits, [&](Expr place) {
    Expr digit = constant(DType::F64, 0);
    for (int i = 0; i < digits; ++i) digit = select(eq(place, i), constant(DType::F64, kDigits[i]), digit);
    for (const Register half : halves) {
      const Expr scaled = code.let("scaled", code.read(half) * 0x1p-24);
      code.assign(half, scaled);
      // Knuth's two-sum.
      const Expr before = code.read(high), term = withoutWholeTurns(scaled * digit);
      const Expr sum = before + term, taken = sum - before;
      const Expr lost = code.read(low) + ((before - (sum - taken)) + (term - taken));
      const Expr reduced = withoutWholeTurns(sum), rounded = reduced + lost;
      code.assign(low, lost - (rounded - reduced));
      code.assign(high, rounded);
    }
  });
  return {code.read(high), code.read(low)};
}

}  // namespace

QuarterTurns quarterTurnsOf(LoopBuilder& code, Expr angle) {
  const Expr wide = code.let("angle", cast(DType::F64, angle));
  const Expr shifted = fma(wide, 2 * std::numbers::inv_pi, kRounder);
  Expr remainder = wide;
  for (const double piece : {0x1.921fb4p0, 0x1.4442dp-24, 0x1.846988p-48, 0x1.8cc51701b839ap-72})
    remainder = fma(shifted - kRounder, -piece, remainder);
  const Register count = code.declare("count", shifted), rest = code.declare("rest", remainder);

  const Expr isLarge = abs(angle) >= kLargeAngle && abs(angle) < INFINITY;
  code.when(anyLane(isLarge), [&] {
    const auto [high, low] =
        withinOneTurn(code, wide, angle->dtype == DType::F32 ? kDigitsForF32 : std::ssize(kDigits));
    const Expr nearest = high + kRounder;
    const Expr fraction = high - (nearest - kRounder) + low;
    code.assign(count, select(isLarge, nearest, code.read(count)));
    code.assign(rest, select(isLarge, fraction * (std::numbers::pi / 2), code.read(rest)));
  });
  return {bitcast(DType::I64, code.read(count)), code.read(rest)};
}

}  // namespace kiln
