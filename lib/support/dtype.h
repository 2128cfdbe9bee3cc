// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kiln {

/// Types narrower than a byte are stored one element to a byte (integers sign-extended).
enum class DType : uint8_t {
  Bool,
  I8,
  I16,
  I32,
  I64,
  U8,
  U16,
  U32,
  U64,
  F32,
  F64,
  F16,
  BF16,
  F8E4M3FN,
  F8E4M3FNUZ,
  F8E5M2,
  F8E5M2FNUZ,
  F8E8M0,
  F4E2M1,
  I4,
  U4,
  I2,
  U2,
  Index,  ///< Sizes and offsets in expressions: never overflows, divides towards minus infinity.
};

std::string_view nameOf(DType type);
std::optional<DType> parseDType(std::string_view name);

int bitsOf(DType type);
inline int bytesOf(DType type) { return (bitsOf(type) + 7) / 8; }

bool isFloat(DType type);
bool isSignedInt(DType type);
bool isUnsignedInt(DType type);
inline bool isInteger(DType type) { return isSignedInt(type) || isUnsignedInt(type); }
/// Floats below 32 bits. They are only stored; arithmetic on them happens in F32.
inline bool isNarrowFloat(DType type) { return isFloat(type) && bitsOf(type) < 32; }

/// The type in which kernels compute on elements of `type`.
DType computeType(DType type);
/// The unsigned integer type that takes as many bytes as `type`.
DType unsignedTypeOf(DType type);
/// Reduces `value` to the range of an integer or bool type, as two's complement arithmetic does.
int64_t wrapTo(DType type, int64_t value);

}  // namespace kiln
