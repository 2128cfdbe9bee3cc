#include "lib/ir/conversion.h"

#include <cmath>

#include "lib/support/narrow_float.h"

namespace kiln {
namespace {

constexpr int kMantissaBits = 23;
constexpr int kBias = 127;

bool isHalfWidth(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
Expr u32(int64_t value) { return Expr::intConst(DType::U32, value); }
Expr f32(double value) { return constant(DType::F32, value); }

// Rounding to odd on the way to F32 makes the second rounding, to a narrower float, the only one that shows.
Expr narrowToOdd(Expr wide) {
  const Expr nearest = cast(DType::F32, wide);
  const Expr back = cast(DType::F64, nearest);
  const Expr bits = bitcast(DType::U32, nearest);
  const Expr truncated = bits - cast(DType::U32, apply(Op::Abs, {back}) > apply(Op::Abs, {wide}));
  return bitcast(DType::F32, select(eq(back, wide), bits, truncated | 1));
}

Expr floatToInteger(Expr value, DType dtype) {
  const Expr tooLarge = value >= 0x1p63;
  const Expr inRange = cast(DType::I64, select(isNan(value) || tooLarge, 0, max(value, -0x1p63)));
  if (dtype != DType::U64) return select(tooLarge, INT64_MAX, inRange);
  const Expr high = cast(DType::U64, select(tooLarge && value < 0x1p64, value, 0));
  return select(value >= 0x1p64, -1, select(tooLarge, high, cast(DType::U64, inRange)));
}

}  // namespace

DType storageType(DType dtype) {
  if (isHalfWidth(dtype)) return dtype;
  return isNarrowFloat(dtype) ? DType::U8 : computeType(dtype);
}

Expr fromStorage(Expr stored, DType dtype) {
  if (isHalfWidth(dtype)) return cast(DType::F32, stored);
  return isNarrowFloat(dtype) ? decodeNarrowFloat(dtype, cast(DType::U32, stored)) : stored;
}

Expr toStorage(Expr value, DType dtype) {
  if (isHalfWidth(dtype)) return cast(dtype, value);
  return isNarrowFloat(dtype) ? cast(DType::U8, encodeNarrowFloat(dtype, value, false)) : value;
}

Expr convert(Expr value, DType dtype, bool saturate) {
  if (dtype == DType::Bool) return value->dtype == DType::Bool ? value : !eq(value, 0);
  if (isNarrowFloat(dtype)) {
    const bool exact = value->dtype == DType::F32 || bitsOf(value->dtype) <= 16;
    const Expr single = exact ? cast(DType::F32, value) : narrowToOdd(cast(DType::F64, value));
    if (isHalfWidth(dtype) && !saturate) return fromStorage(toStorage(single, dtype), dtype);
    return decodeNarrowFloat(dtype, encodeNarrowFloat(dtype, single, saturate));
  }
  if (isFloat(dtype)) return cast(dtype, value);
  const Expr wide = cast(computeType(dtype), isFloat(value->dtype) ? floatToInteger(value, dtype) : value);
  const int unused = bitsOf(wide->dtype) - bitsOf(dtype);
  return unused == 0 ? wide : (wide << unused) >> unused;
}

Expr decodeNarrowFloat(DType dtype, Expr code) {
  if (dtype == DType::BF16) return bitcast(DType::F32, code << 16);
  if (dtype == DType::F8E8M0) {
    return select(eq(code, 0xff), f32(NAN),
                  select(eq(code, 0), f32(0x1p-127), bitcast(DType::F32, code << kMantissaBits)));
  }
  const FloatFormat format = floatFormatOf(dtype);
  const Expr magnitude = code & (format.signBit() - 1);
  const Expr normal =
      (magnitude << (kMantissaBits - format.mantissaBits)) + ((kBias - format.bias) << kMantissaBits);
  const Expr subnormal =
      cast(DType::F32, cast(DType::I32, magnitude)) * std::ldexp(1.0, 1 - format.bias - format.mantissaBits);
  Expr value = select(magnitude < (1 << format.mantissaBits), subnormal, bitcast(DType::F32, normal));
  if (format.nan) value = select(magnitude > format.largest || eq(code, *format.nan), f32(NAN), value);
  if (format.infinity) value = select(eq(magnitude, *format.infinity), f32(INFINITY), value);
  return select(eq(code & format.signBit(), 0), value, -value);
}

Expr encodeNarrowFloat(DType dtype, Expr value, bool saturate) {
  const Expr size = apply(Op::Abs, {value});
  const Expr bits = bitcast(DType::U32, size);
  if (dtype == DType::F8E8M0) {
    const Expr code = select(size < 0x1.8p-127, 0, (bits + (1 << (kMantissaBits - 1))) >> kMantissaBits);
    return select(isNan(value), 0xff, min(code, saturate ? 0xfe : 0xff));
  }
  const FloatFormat format = floatFormatOf(dtype);
  const int dropped = kMantissaBits - format.mantissaBits;
  const Expr rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped;
  Expr code = rounded - ((kBias - format.bias) << format.mantissaBits);
  if (format.bias != kBias) {
    const double leastNormal = std::ldexp(1.0, 1 - format.bias);
    const Expr steps =
        apply(Op::Round, {min(size, leastNormal) * ((1 << format.mantissaBits) / leastNormal)});
    code = select(size < leastNormal, cast(DType::U32, cast(DType::I32, steps)), code);
  }
  const uint32_t overflow =
      saturate ? format.largest : format.infinity.value_or(format.nan.value_or(format.largest));
  code = select(code > format.largest, overflow, code);
  const Expr negative = bitcast(DType::I32, value) < 0 && (format.hasNegativeZero() || !eq(code, 0));
  return select(isNan(value), u32(format.nan.value_or(format.signBit())),
                select(negative, code | format.signBit(), code));
}

}  // namespace kiln
