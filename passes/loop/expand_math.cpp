// Each function reduces its argument to a short interval and evaluates a polynomial there. One definition
// serves F32 and F64, to within a few units in the last place.
#include <cmath>
#include <numbers>

#include "lib/ir/conversion.h"
#include "lib/ir/loop_builder.h"
#include "passes/loop/passes.h"
#include "passes/loop/polynomial.h"
#include "passes/loop/quarter_turns.h"

namespace kiln {
namespace {

using Real = long double;

struct Format {
  DType integer;
  int mantissaBits, bias;

  explicit Format(Expr x)
      : integer(x->dtype == DType::F32 ? DType::I32 : DType::I64),
        mantissaBits(x->dtype == DType::F32 ? 23 : 52),
        bias(x->dtype == DType::F32 ? 127 : 1023) {}

  /// Adding this to a small number rounds it, and leaves the integer in the low bits.
  double rounder() const { return std::ldexp(1.5, mantissaBits); }
  double leastNormal() const { return std::ldexp(1.0, 1 - bias); }
  int64_t mantissaMask() const { return (int64_t{1} << mantissaBits) - 1; }
};

Expr abs(Expr x) { return apply(Op::Abs, {x}); }
Expr bitsOf(Expr x) { return bitcast(Format(x).integer, x); }
/// `size`, which is not negative, with the sign of `x`.
Expr withSignOf(Expr x, Expr size) { return bitcast(x->dtype, bitsOf(size) | (bitsOf(x) ^ bitsOf(abs(x)))); }

Expr roundToEven(Expr x) {
  const double whole = std::ldexp(1.0, Format(x).mantissaBits);
  return select(abs(x) < whole, withSignOf(x, abs(x) + whole - whole), x);
}

Expr floor(Expr x) {
  const Expr nearest = roundToEven(x);
  return select(nearest > x, nearest - 1, nearest);
}

// The first 11 bits of ln 2, so that n times it is exact, and the rest.
constexpr double kLn2High = 0x1.62cp-1;
constexpr double kLn2Low = static_cast<double>(std::numbers::ln2_v<Real> - kLn2High);

struct Exponential {
  Expr fraction, power;  // fraction * 2^power
  Expr realPower;
};

Exponential splitExp(Expr x) {
  static const Approximation tail(
      [](Real r) { return std::fabs(r) < 1e-6L ? 0.5L + r / 6 : (std::expm1(r) - r) / (r * r); }, -0.35L,
      0.35L, 4, 10);
  const Expr rounder = constant(x->dtype, Format(x).rounder());
  const Expr shifted = fma(x, std::numbers::log2e, rounder);
  const Expr n = shifted - rounder;
  const Expr r = fma(n, -kLn2Low, fma(n, -kLn2High, x));
  return {fma(fma(tail(r), r, 1), r, 1), bitsOf(shifted) - bitsOf(rounder), n};
}

Expr timesPowerOfTwo(Expr x, Expr power) {
  return x * bitcast(x->dtype, (power + Format(x).bias) << Format(x).mantissaBits);
}

/// For an x whose result is a normal number.
Expr moderateExp(Expr x) {
  const Exponential parts = splitExp(x);
  return timesPowerOfTwo(parts.fraction, parts.power);
}

Exponential splitAnyExp(Expr x) {
  const Format format(x);
  const double limit = (format.bias + format.mantissaBits + 2) * std::numbers::ln2;
  return splitExp(clamp(x, -limit, limit));
}

Expr expByScaling(LoopBuilder& code, Expr x) {
  const Exponential parts = splitAnyExp(x);
  const Expr result = makeVar("exp", x->dtype, x->lanes);
  code.emit(stmt::Intrinsic{
      .name = std::string(kScale), .results = {result}, .args = {parts.fraction, parts.realPower}});
  return result;
}

Expr exp(Expr x) {
  const auto [fraction, power, realPower] = splitAnyExp(x);
  // In two halves, so that the result can be subnormal or overflow.
  return timesPowerOfTwo(timesPowerOfTwo(fraction, power >> 1), power - (power >> 1));
}

Expr log(Expr x) {
  static const Approximation tail(
      [](Real z) { return 2 * (std::atanh(std::sqrt(z)) / std::sqrt(z) - 1) / z; }, 0, 0.0295L, 3, 7);
  const Format format(x);
  const Expr subnormal = x < format.leastNormal();
  const Expr low = bitsOf(constant(x->dtype, std::sqrt(0.5)));
  const Expr bits = bitsOf(select(subnormal, x * 0x1p64, x)) - low;
  const Expr m = bitcast(x->dtype, (bits & format.mantissaMask()) + low);
  const Expr power = cast(x->dtype, cast(DType::I32, bits >> format.mantissaBits));
  const Expr n = select(subnormal, power - 64, power);
  const Expr s = (m - 1) / (m + 1);
  const Expr result = fma(n, kLn2High, fma(n, kLn2Low, fma(s * s * s, tail(s * s), s + s)));
  return select(x > 0, select(x < INFINITY, result, x), select(eq(x, 0), constant(x->dtype, -INFINITY), NAN));
}

// An odd function that is x * ratio(x * x) up to `limit`, and ±1 to F32's precision beyond it. There the
// ratio stays as it is, and the product soon passes 1.
Expr saturating(Expr x, const RationalApproximation& ratio, double limit) {
  return clamp(x * ratio(min(limit * limit, x * x)), -1, 1);
}

Real tanhRatio(Real z) { return std::tanh(std::sqrt(z)) / std::sqrt(z); }
Real erfRatio(Real z) { return std::erf(std::sqrt(z)) / std::sqrt(z); }

Expr tanh(Expr x) {
  static const RationalApproximation single(tanhRatio, 81, 5, 5);
  static const Approximation near(tanhRatio, 0, 0.4L, 0, 12);
  if (x->dtype == DType::F32) return saturating(x, single, 9);
  const Expr size = abs(x);
  return withSignOf(x,
                    select(size < 0.625, size * near(x * x), 1 - 2 / (moderateExp(2 * min(20, size)) + 1)));
}

Expr erf(Expr x) {
  static const RationalApproximation single(erfRatio, 15.21L, 6, 6);
  static const Approximation near(erfRatio, 0, 1, 0, 12);
  static const Approximation logOfRest([](Real v) { return std::log(std::erfc(v)); }, 1, 6, 0, 26);
  if (x->dtype == DType::F32) return saturating(x, single, 3.9);
  const Expr size = abs(x);
  return withSignOf(x, select(size < 1, size * near(x * x), 1 - moderateExp(logOfRest(min(6, size)))));
}

Expr atan(Expr x) {
  static const Approximation ratio([](Real z) { return std::atan(std::sqrt(z)) / std::sqrt(z); }, 0, 1, 9,
                                   21);
  const Expr size = abs(x);
  const Expr t = select(size > 1, 1 / size, size);
  const Expr angle = t * ratio(t * t);
  return withSignOf(x, select(size > 1, std::numbers::pi / 2 - angle, angle));
}

// sin(x + quarterTurns * pi / 2)
Expr sine(LoopBuilder& code, Expr x, int quarterTurns) {
  static const Approximation sinRatio([](Real z) { return std::sin(std::sqrt(z)) / std::sqrt(z); }, 0, 0.7L,
                                      4, 7);
  static const Approximation cosine([](Real z) { return std::cos(std::sqrt(z)); }, 0, 0.7L, 4, 8);
  const auto [count, rest] = quarterTurnsOf(code, x);
  const Expr r = cast(x->dtype, rest);
  const Expr quadrant = cast(Format(x).integer, count) + quarterTurns;
  const Expr value = select(eq(quadrant & 1, 0), r * sinRatio(r * r), cosine(r * r));
  return select(eq(quadrant & 2, 0), value, -value);
}

// In F64, since the logarithm's error is multiplied by the exponent.
Expr pow(Expr x, Expr y) {
  const Expr size = cast(x->dtype, exp(cast(DType::F64, y) * log(cast(DType::F64, abs(x)))));
  const Expr whole = eq(roundToEven(y), y);
  const Expr odd = whole && !eq(roundToEven(y * 0.5), y * 0.5);
  const Expr result = select(x < 0 && x > -INFINITY && !whole, NAN, select(odd, withSignOf(x, size), size));
  return select(eq(y, 0) || eq(x, 1) || (eq(x, -1) && eq(abs(y), INFINITY)), 1, result);
}

// Long division: subtracts the largest |y| * 2^k that fits, which is always exact, until none does.
Expr fmod(LoopBuilder& code, Expr x, Expr y) {
  const Format format(x);
  const Expr defined = abs(x) < INFINITY && abs(y) > 0;
  const auto normalized = [&](Expr v) { return select(v < format.leastNormal(), v * 0x1p64, v); };
  const Register rest = code.declare("rest", select(defined, abs(x), NAN), std::max(x->lanes, y->lanes));
  const Register busy = code.declare("busy", true);
  code.whileTrue(busy, [&] {
    const Expr r = code.read(rest);
    const Expr top = normalized(r);
    const Expr aligned = bitcast(x->dtype, (bitsOf(top) & ~format.mantissaMask()) |
                                               (bitsOf(normalized(abs(y))) & format.mantissaMask()));
    const Expr fitting = select(aligned > top, aligned * 0.5, aligned);
    const Expr fits = r >= abs(y);
    code.assign(rest, select(fits, r - select(r < format.leastNormal(), fitting * 0x1p-64, fitting), r));
    code.assign(busy, anyLane(fits));
  });
  return withSignOf(x, code.read(rest));
}

Expr castHalfWidth(Expr e, NativeMath native) {
  const Expr x = e->args[0];
  const DType narrow = isNarrowFloat(e->dtype) ? e->dtype : x->dtype;
  if (!isNarrowFloat(narrow) || (narrow == DType::F16 && native.half)) return e;
  if (narrow == x->dtype) return decodeNarrowFloat(narrow, cast(DType::U32, bitcast(DType::U16, x)));
  return bitcast(narrow, cast(DType::U16, encodeNarrowFloat(narrow, x, false)));
}

Expr expandOne(Expr e, LoopBuilder& code, NativeMath native) {
  if (e->args.empty()) return e;
  const Expr x = e->args[0];
  switch (e->op) {
    case Op::Exp:
      return native.scalingLanes > 0 && x->dtype == DType::F32 && x->lanes % native.scalingLanes == 0
                 ? expByScaling(code, x)
                 : exp(x);
    case Op::Log: return log(x);
    case Op::Sin: return sine(code, x, 0);
    case Op::Cos: return sine(code, x, 1);
    case Op::Atan: return atan(x);
    case Op::Tanh: return tanh(x);
    case Op::Erf: return erf(x);
    case Op::Pow: return pow(x, e->args[1]);
    case Op::Fmod: return fmod(code, x, e->args[1]);
    case Op::Round: return native.rounding ? e : roundToEven(x);
    case Op::Floor: return native.rounding ? e : floor(x);
    case Op::Ceil: return native.rounding ? e : -floor(-x);
    case Op::Cast: return castHalfWidth(e, native);
    default: return e;
  }
}

Expr expand(Expr e, LoopBuilder& code, NativeMath native, Substitution& done) {
  if (const auto found = done.find(e); found != done.end()) return found->second;
  Exprs args;
  for (const Expr arg : e->args) args.push_back(expand(arg, code, native, done));
  const Expr rebuilt = withArgs(e, args);
  Expr expanded = expandOne(rebuilt, code, native);
  // What a cast expands to may round.
  if (e->op == Op::Cast && expanded != rebuilt) expanded = expand(expanded, code, native, done);
  return done[e] = expanded;
}

void expandBlock(Block& block, NativeMath native) {
  LoopBuilder code;
  Substitution done;
  for (Stmt& statement : block) {
    for (Block* nested : nestedBlocksOf(statement)) expandBlock(*nested, native);
    rewriteOwnOperands(statement, [&](Expr e) { return expand(e, code, native, done); });
    code.emit(std::move(statement));
  }
  block = code.finish();
}

}  // namespace

void expandMath(Function& function, NativeMath native) { expandBlock(function.body, native); }

}  // namespace kiln
