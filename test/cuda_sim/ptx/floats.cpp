// Floating-point arithmetic and conversions. An `.approx` result is the correctly rounded one, or near it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "test/cuda_sim/ptx/instructions.h"

namespace kiln::ptx {
namespace {

/// A NaN gives way to the other operand, and -0 is less than +0.
template <typename T>
T least(T a, T b) {
  return a != a || b < a || (a == b && std::signbit(b)) ? b : a;
}

template <typename T>
void defineArithmetic(Operations& table) {
  const auto define = [&](const std::string& name, Operation operation) {
    table[name + "." + typeName<T>()] = operation;
  };
  define("add", lanewise([](T a, T b) { return a + b; }));
  define("sub", lanewise([](T a, T b) { return a - b; }));
  define("mul", lanewise([](T a, T b) { return a * b; }));
  define("div", lanewise([](T a, T b) { return a / b; }));
  define("fma", lanewise([](T a, T b, T c) { return std::fma(a, b, c); }));
  define("rcp", lanewise([](T a) { return 1 / a; }));
  define("sqrt", lanewise([](T a) { return std::sqrt(a); }));
  define("abs", lanewise([](T a) { return std::abs(a); }));
  define("neg", lanewise([](T a) { return -a; }));
  define("copysign", lanewise([](T sign, T magnitude) { return std::copysign(magnitude, sign); }));
  define("min", lanewise([](T a, T b) { return least(a, b); }));
  define("max", lanewise([](T a, T b) { return -least(-a, -b); }));
  define("min.NaN", lanewise([](T a, T b) { return a != a || b != b ? a + b : least(a, b); }));
  define("max.NaN", lanewise([](T a, T b) { return a != a || b != b ? a + b : -least(-a, -b); }));

  define("setp.eq", lanewise([](T a, T b) { return a == b; }));
  define("setp.ne", lanewise([](T a, T b) { return a < b || a > b; }));
  define("setp.lt", lanewise([](T a, T b) { return a < b; }));
  define("setp.le", lanewise([](T a, T b) { return a <= b; }));
  define("setp.gt", lanewise([](T a, T b) { return a > b; }));
  define("setp.ge", lanewise([](T a, T b) { return a >= b; }));
  define("setp.equ", lanewise([](T a, T b) { return !(a < b || a > b); }));
  define("setp.neu", lanewise([](T a, T b) { return a != b; }));
  define("setp.ltu", lanewise([](T a, T b) { return !(a >= b); }));
  define("setp.leu", lanewise([](T a, T b) { return !(a > b); }));
  define("setp.gtu", lanewise([](T a, T b) { return !(a <= b); }));
  define("setp.geu", lanewise([](T a, T b) { return !(a < b); }));
  define("setp.num", lanewise([](T a, T b) { return a == a && b == b; }));
  define("setp.nan", lanewise([](T a, T b) { return a != a || b != b; }));

  // The steps that the decoder adds for a modifier.
  define("ftz", lanewise([](T a) { return std::abs(a) < std::numeric_limits<T>::min() ? a * 0 : a; }));
  define("sat", lanewise([](T a) { return a > 0 ? std::min(a, T{1}) : 0; }));
  define("rni", lanewise([](T a) { return std::nearbyint(a); }));
  define("rzi", lanewise([](T a) { return std::trunc(a); }));
  define("rmi", lanewise([](T a) { return std::floor(a); }));
  define("rpi", lanewise([](T a) { return std::ceil(a); }));
}

void defineApproximations(Operations& table) {
  table["div.full.f32"] = table.at("div.f32");
  table["rcp.approx.f32"] = table.at("rcp.f32");
  table["sqrt.approx.f32"] = table.at("sqrt.f32");
  table["div.approx.f32"] = lanewise([](float a, float b) { return a * (1 / b); });
  table["rsqrt.approx.f32"] = lanewise([](float a) { return 1 / std::sqrt(a); });
  table["ex2.approx.f32"] = lanewise([](float a) { return std::exp2(a); });
  table["lg2.approx.f32"] = lanewise([](float a) { return std::log2(a); });
  // It sees only the upper word of its operand, and gives only that of its result.
  table["rcp.approx.f64"] = lanewise([](uint64_t a) {
    constexpr uint64_t kUpperWord = 0xffffffff00000000;
    return std::bit_cast<uint64_t>(1 / std::bit_cast<double>(a & kUpperWord)) & kUpperWord;
  });
}

/// To an integer, a float saturates. A NaN becomes 0, but from f64 or to 64 bits, only the top bit.
template <typename To, typename From>
To convert(From a) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (a != a)
      return sizeof(From) == 8 || sizeof(To) == 8 ? static_cast<To>(To{1} << (8 * sizeof(To) - 1)) : 0;
    if (a <= static_cast<From>(Limits::min())) return Limits::min();
    if (a >= static_cast<From>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(a);
}

uint32_t halfBits(float a) { return std::bit_cast<uint16_t>(static_cast<_Float16>(a)); }
uint32_t bfloatBits(float a) {
  const auto bits = std::bit_cast<uint32_t>(a);
  return a != a ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename To, typename... From>
void defineConversionsTo(Operations& table) {
  ((table["cvt." + typeName<To>() + "." + typeName<From>()] =
        lanewise([](From a) { return convert<To>(a); })),
   ...);
}

template <typename... Types>
void defineConversionsAmong(Operations& table) {
  (defineConversionsTo<Types, Types...>(table), ...);
}

}  // namespace

void defineFloatArithmetic(Operations& table) {
  defineArithmetic<float>(table);
  defineArithmetic<double>(table);
  defineApproximations(table);
}

void defineConversions(Operations& table) {
  defineConversionsAmong<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, uint64_t, int64_t, float,
                         double>(table);
  table["cvt.f32.f16"] = lanewise([](uint16_t a) -> float { return std::bit_cast<_Float16>(a); });
  table["cvt.f16.f32"] = lanewise([](float a) -> uint16_t { return halfBits(a); });
  table["cvt.f16x2.f32"] =
      lanewise([](float high, float low) { return halfBits(high) << 16 | halfBits(low); });
  table["cvt.bf16x2.f32"] =
      lanewise([](float high, float low) { return bfloatBits(high) << 16 | bfloatBits(low); });
}

}  // namespace kiln::ptx
