#include "lib/support/narrow_float.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "lib/support/error.h"

namespace kiln {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

uint32_t encodeExponent(double value, bool saturate) {
  if (std::isnan(value)) return 0xff;
  const double magnitude = std::clamp(std::fabs(value), 0x1p-127, 0x1p129);
  const int code = std::ilogb(magnitude / 0.75) + 127;
  return std::min(code, saturate ? 0xfe : 0xff);
}

}  // namespace

FloatFormat floatFormatOf(DType type) {
  switch (type) {
    case DType::F16: return {5, 10, 15, 0x7bff, 0x7c00, 0x7e00};
    case DType::BF16: return {8, 7, 127, 0x7f7f, 0x7f80, 0x7fc0};
    case DType::F8E4M3FN: return {4, 3, 7, 0x7e, {}, 0x7f};
    case DType::F8E4M3FNUZ: return {4, 3, 8, 0x7f, {}, 0x80};
    case DType::F8E5M2: return {5, 2, 15, 0x7b, 0x7c, 0x7e};
    case DType::F8E5M2FNUZ: return {5, 2, 16, 0x7f, {}, 0x80};
    case DType::F4E2M1: return {2, 1, 1, 0x7, {}, {}};
    default: bug("{} has no narrow float format", nameOf(type));
  }
}

double decodeNarrowFloat(DType type, uint32_t code) {
  if (type == DType::F8E8M0) return code == 0xff ? kNan : std::ldexp(1.0, static_cast<int>(code) - 127);
  const FloatFormat format = floatFormatOf(type);
  const uint32_t magnitude = code & (format.signBit() - 1);
  const double sign = (code & format.signBit()) != 0 ? -1 : 1;
  if (magnitude == format.infinity) return sign * std::numeric_limits<double>::infinity();
  if (code == format.nan || magnitude > format.largest) return kNan;
  const int exponent = std::max(static_cast<int>(magnitude >> format.mantissaBits), 1);
  const uint32_t significand = magnitude - ((exponent - 1) << format.mantissaBits);
  return sign * std::ldexp(significand, exponent - format.bias - format.mantissaBits);
}

uint32_t encodeNarrowFloat(DType type, double value, bool saturate) {
  if (type == DType::F8E8M0) return encodeExponent(value, saturate);
  const FloatFormat format = floatFormatOf(type);
  if (std::isnan(value)) return format.nan.value_or(format.signBit());
  const double magnitude = std::min(std::fabs(value), 0x1p200);
  const int exponent = std::max(std::ilogb(std::max(magnitude, 0x1p-200)), 1 - format.bias);
  // A significand that rounds up to the next power of two carries into the exponent by itself.
  const double significand = std::nearbyint(std::ldexp(magnitude, format.mantissaBits - exponent));
  auto code = static_cast<uint32_t>(((exponent + format.bias - 1) << format.mantissaBits) + significand);
  if (code > format.largest) {
    code = saturate ? format.largest : format.infinity.value_or(format.nan.value_or(format.largest));
  }
  const bool negative = std::signbit(value) && (code != 0 || format.hasNegativeZero());
  return negative ? code | format.signBit() : code;
}

}  // namespace kiln
