#include "lib/support/dtype.h"

#include <array>

namespace kiln {
namespace {

enum class Kind : uint8_t { Bool, Signed, Unsigned, Float };

struct Traits {
  std::string_view name;
  Kind kind;
  int bits;
};

// In the order of DType.
constexpr std::array<Traits, 24> kTraits = {{
    {"bool", Kind::Bool, 8},     {"i8", Kind::Signed, 8},        {"i16", Kind::Signed, 16},
    {"i32", Kind::Signed, 32},   {"i64", Kind::Signed, 64},      {"u8", Kind::Unsigned, 8},
    {"u16", Kind::Unsigned, 16}, {"u32", Kind::Unsigned, 32},    {"u64", Kind::Unsigned, 64},
    {"f32", Kind::Float, 32},    {"f64", Kind::Float, 64},       {"f16", Kind::Float, 16},
    {"bf16", Kind::Float, 16},   {"f8e4m3fn", Kind::Float, 8},   {"f8e4m3fnuz", Kind::Float, 8},
    {"f8e5m2", Kind::Float, 8},  {"f8e5m2fnuz", Kind::Float, 8}, {"f8e8m0", Kind::Float, 8},
    {"f4e2m1", Kind::Float, 4},  {"i4", Kind::Signed, 4},        {"u4", Kind::Unsigned, 4},
    {"i2", Kind::Signed, 2},     {"u2", Kind::Unsigned, 2},      {"index", Kind::Signed, 64},
}};

const Traits& traitsOf(DType type) { return kTraits[static_cast<size_t>(type)]; }

}  // namespace

std::string_view nameOf(DType type) { return traitsOf(type).name; }

std::optional<DType> parseDType(std::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

int bitsOf(DType type) { return traitsOf(type).bits; }
bool isFloat(DType type) { return traitsOf(type).kind == Kind::Float; }
bool isSignedInt(DType type) { return traitsOf(type).kind == Kind::Signed; }
bool isUnsignedInt(DType type) { return traitsOf(type).kind == Kind::Unsigned; }

DType computeType(DType type) {
  if (isNarrowFloat(type)) return DType::F32;
  if (bitsOf(type) < 8) return isSignedInt(type) ? DType::I8 : DType::U8;
  return type;
}

DType unsignedTypeOf(DType type) {
  switch (bytesOf(type)) {
    case 1: return DType::U8;
    case 2: return DType::U16;
    case 4: return DType::U32;
    default: return DType::U64;
  }
}

int64_t wrapTo(DType type, int64_t value) {
  if (type == DType::Bool) return value != 0 ? 1 : 0;
  const int unused = 64 - bitsOf(type);
  const uint64_t top = static_cast<uint64_t>(value) << unused;
  return isSignedInt(type) ? static_cast<int64_t>(top) >> unused : static_cast<int64_t>(top >> unused);
}

}  // namespace kiln
