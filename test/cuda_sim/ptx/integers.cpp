// Integer arithmetic, logic, bit fields and moves.
#include <algorithm>

#include "test/cuda_sim/ptx/instructions.h"

namespace kiln::ptx {
namespace {

template <typename T>
constexpr uint32_t kBits = 8 * sizeof(T);
/// Holds a whole product.
template <typename T>
using Twice = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, int32_t, std::conditional_t<sizeof(T) == 4, int64_t, __int128>>,
    std::conditional_t<sizeof(T) == 2, uint32_t,
                       std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>>>;

template <typename T>
T highHalf(T a, T b) {
  return static_cast<T>(Twice<T>{a} * b >> kBits<T>);
}
template <typename T>
T lowBits(uint32_t count) {
  return count >= kBits<T> ? ~T{0} : (T{1} << count) - 1;
}

/// Those that treat signed, unsigned and untyped bits alike. The build makes signed overflow wrap.
template <typename T>
void defineForBits(Operations& table) {
  const auto define = [&](const std::string& name, Operation operation) {
    for (const char* kind : {".b", ".u", ".s", ".f"}) {
      if (kind[1] != 'f' || name == "mov" || name == "selp")
        table[name + kind + std::to_string(kBits<T>)] = operation;
    }
  };
  define("mov", lanewise([](T a) { return a; }));
  define("selp", lanewise([](T a, T b, bool c) { return c ? a : b; }));
  define("add", lanewise([](T a, T b) -> T { return a + b; }));
  define("sub", lanewise([](T a, T b) -> T { return a - b; }));
  define("neg", lanewise([](T a) -> T { return 0 - a; }));
  define("mul.lo", lanewise([](T a, T b) -> T { return a * b; }));
  define("mad.lo", lanewise([](T a, T b, T c) -> T { return a * b + c; }));
  define("and", lanewise([](T a, T b) -> T { return a & b; }));
  define("or", lanewise([](T a, T b) -> T { return a | b; }));
  define("xor", lanewise([](T a, T b) -> T { return a ^ b; }));
  define("not", lanewise([](T a) -> T { return ~a; }));
  define("shl", lanewise([](T a, uint32_t by) -> T { return by >= kBits<T> ? 0 : a << by; }));
  define("setp.eq", lanewise([](T a, T b) { return a == b; }));
  define("setp.ne", lanewise([](T a, T b) { return a != b; }));
  if constexpr (sizeof(T) >= 4) {
    define("clz", lanewise([](T a) -> uint32_t { return std::countl_zero(a); }));
    define("popc", lanewise([](T a) -> uint32_t { return std::popcount(a); }));
    define("bfi", lanewise([](T field, T into, uint8_t position, uint8_t length) -> T {
             if (position >= kBits<T>) return into;
             const T mask = lowBits<T>(length) << position;
             return (into & ~mask) | (field << position & mask);
           }));
  }
}

template <typename T>
void defineForNumbers(Operations& table) {
  const auto define = [&](const std::string& name, Operation operation) {
    table[name + "." + typeName<T>()] = operation;
  };
  define("min", lanewise([](T a, T b) { return std::min(a, b); }));
  define("max", lanewise([](T a, T b) { return std::max(a, b); }));
  define("mul.hi", lanewise([](T a, T b) { return highHalf(a, b); }));
  define("mad.hi", lanewise([](T a, T b, T c) -> T { return highHalf(a, b) + c; }));
  // A division by zero gives an unspecified value, and no fault.
  static constexpr auto isMinusOne = [](T b) { return std::is_signed_v<T> && b == static_cast<T>(-1); };
  define("div", lanewise([](T a, T b) -> T { return b == 0 ? ~T{0} : isMinusOne(b) ? 0 - a : a / b; }));
  define("rem", lanewise([](T a, T b) -> T { return b == 0 ? ~T{0} : isMinusOne(b) ? 0 : a % b; }));
  define("shr",
         lanewise([](T a, uint32_t by) -> T { return by < kBits<T> ? a >> by : a >> (kBits<T> - 1) >> 1; }));
  define("setp.lt", lanewise([](T a, T b) { return a < b; }));
  define("setp.le", lanewise([](T a, T b) { return a <= b; }));
  define("setp.gt", lanewise([](T a, T b) { return a > b; }));
  define("setp.ge", lanewise([](T a, T b) { return a >= b; }));
  if constexpr (std::is_signed_v<T>) define("abs", lanewise([](T a) -> T { return a < 0 ? 0 - a : a; }));
  if constexpr (sizeof(T) <= 4) {
    define("mul.wide", lanewise([](T a, T b) { return Twice<T>{a} * b; }));
    define("mad.wide", lanewise([](T a, T b, Twice<T> c) { return Twice<T>{a} * b + c; }));
  }
  if constexpr (sizeof(T) >= 4) {
    define("bfe", lanewise([](T a, uint8_t position, uint8_t length) -> T {
             if (length == 0) return 0;
             const uint32_t end = std::min<uint32_t>(position + length, kBits<T>);
             const T onTop = a << (kBits<T> - end);  // From where a right shift extends it.
             return position >= end ? onTop >> (kBits<T> - 1) >> 1 : onTop >> (kBits<T> - end + position);
           }));
  }
}

template <typename Unsigned>
void defineForWidth(Operations& table) {
  defineForBits<Unsigned>(table);
  defineForNumbers<Unsigned>(table);
  defineForNumbers<std::make_signed_t<Unsigned>>(table);
  table["shr.b" + std::to_string(kBits<Unsigned>)] = table.at("shr." + typeName<Unsigned>());
}

/// Each takes the carry flag last, and gives it back above its result.
void defineCarries(Operations& table) {
  using Word = uint32_t;
  table["addc"] = lanewise([](Word a, Word b, bool carry) { return uint64_t{a} + b + carry; });
  table["subc"] = lanewise([](Word a, Word b, bool borrow) { return uint64_t{a} - b - borrow; });
  table["madc.lo"] =
      lanewise([](Word a, Word b, Word c, bool carry) { return uint64_t{c} + carry + Word{a * b}; });
  table["madc.hi"] =
      lanewise([](Word a, Word b, Word c, bool carry) { return uint64_t{c} + carry + highHalf(a, b); });
}

/// `sum` plus the products of the elements of `a` with as many bytes of `b`, from `firstByte`.
template <typename Left, typename Right, int firstByte>
Operation dotProduct() {
  return lanewise([](uint32_t a, uint32_t b, uint32_t sum) {
    for (uint32_t i = 0; i < 32 / kBits<Left>; ++i)
      sum += static_cast<Left>(a >> kBits<Left> * i) * static_cast<Right>(b >> 8 * (firstByte + i));
    return sum;
  });
}

template <typename LeftByte, typename LeftHalf, typename Right>
void defineDotProducts(Operations& table, const std::string& types) {
  table["dp4a." + types] = dotProduct<LeftByte, Right, 0>();
  table["dp2a.lo." + types] = dotProduct<LeftHalf, Right, 0>();
  table["dp2a.hi." + types] = dotProduct<LeftHalf, Right, 2>();
}

void defineWordOperations(Operations& table) {
  using Word = uint32_t;
  static constexpr auto pair = [](Word low, Word high) { return uint64_t{high} << 32 | low; };
  table["shf.l.wrap.b32"] =
      lanewise([](Word a, Word b, Word by) -> Word { return pair(a, b) << by % 32 >> 32; });
  table["shf.r.wrap.b32"] = lanewise([](Word a, Word b, Word by) -> Word { return pair(a, b) >> by % 32; });
  table["shf.l.clamp.b32"] =
      lanewise([](Word a, Word b, Word by) -> Word { return pair(a, b) << std::min(by, 32U) >> 32; });
  table["shf.r.clamp.b32"] =
      lanewise([](Word a, Word b, Word by) -> Word { return pair(a, b) >> std::min(by, 32U); });
  // Each nibble picks one of the eight bytes, or with its top bit, that byte's sign.
  table["prmt.b32"] = lanewise([](Word a, Word b, Word nibbles) {
    Word result = 0;
    for (int i = 0; i < 4; ++i, nibbles >>= 4) {
      const auto byte = static_cast<int8_t>(pair(a, b) >> 8 * (nibbles & 7));
      result |= Word{static_cast<uint8_t>((nibbles & 8) != 0 ? byte >> 7 : byte)} << 8 * i;
    }
    return result;
  });
  defineDotProducts<uint8_t, uint16_t, uint8_t>(table, "u32.u32");
  defineDotProducts<uint8_t, uint16_t, int8_t>(table, "u32.s32");
  defineDotProducts<int8_t, int16_t, uint8_t>(table, "s32.u32");
  defineDotProducts<int8_t, int16_t, int8_t>(table, "s32.s32");
}

}  // namespace

void defineIntegerArithmetic(Operations& table) {
  defineForWidth<uint16_t>(table);
  defineForWidth<uint32_t>(table);
  defineForWidth<uint64_t>(table);
  defineCarries(table);
  defineWordOperations(table);
  // A predicate is the lowest bit of its word.
  for (const std::string name : {"mov", "and", "or", "xor", "not"})
    table[name + ".pred"] = table.at(name + ".b32");
}

}  // namespace kiln::ptx
