// DequantizePacked: the block formats of GGUF files. Each is a formula over the bytes of all blocks at once.
#include <cmath>
#include <map>

#include "lib/onnx/ops/families.h"
#include "lib/support/text.h"

namespace kiln::frontend {
namespace {

Val shiftedRight(Val x, Operand bits) { return binary(Op::Shr, x, bits); }
Val real(Val x) { return cast(x, DType::F32); }
Val asSigned(Val bytes) { return (bytes ^ 128) - 128; }
/// One value for each group of a block, as one for each of the group's `size` elements.
Val spread(Val perGroup, int64_t size) { return repeat(perGroup, {1, size}); }

Val lookUp(const Reals& table, Val codes) {
  return take(codes.builder().constant(Tensor::ofDoubles(DType::F32, {std::ssize(table)}, table)),
              cast(codes, DType::I64), 0);
}

/// The fields of blocks, each as a matrix with a row for each block.
struct Blocks {
  Val all;  ///< Bytes, as I32.

  Val bytes(int64_t first, int64_t count = 1) const { return sliceAxis(all, 1, first, count); }
  Val half(int64_t first) const {
    return real(bitcast(cast(bytes(first) + bytes(first + 1) * 256, DType::U16), DType::F16));
  }
  /// Codes of `bits`. Each `run` of bytes holds one run of codes in its lowest bits, the next above, and so
  /// on.
  Val codes(int64_t first, int64_t count, int64_t bits, int64_t run) const {
    const Val runs = reshape(bytes(first, count), {all.dim(0), count / run, 1, run});
    const Val shifts = positions(all.builder(), 8 / bits, 0, 2, DType::I32) * bits;
    return mergeAxes(shiftedRight(runs, shifts) & ((1 << bits) - 1), 1, 4);
  }
  Val nibbles(int64_t first, int64_t count = 16, int64_t run = 16) const {
    return codes(first, count, 4, run);
  }
  /// Four bytes of fifth bits, and then the nibbles.
  Val fiveBits(int64_t first) const { return codes(first, 4, 1, 1) * 16 + nibbles(first + 4); }
  /// Digits of base 3. A byte is a fraction of 256, whose first `digits` they are.
  Val trits(int64_t first, int64_t count, int64_t digits) const {
    const Ints powers = {1, 3, 9, 27, 81};
    const Val factors = all.builder().constant(
        Tensor::ofInts(DType::I32, {digits, 1}, Ints(powers.begin(), powers.begin() + digits)));
    return mergeAxes(shiftedRight(((unsqueeze(bytes(first, count), 1) * factors) & 255) * 3, 8), 1, 3);
  }
};

Val nonlinear(Val codes) {
  return lookUp({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, codes);
}

// Twice the values of E2M1, so their scales are halved.
Val doubledFp4(Val codes) { return lookUp({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, codes); }

Val mxFp4(const Blocks& b) {
  Reals scales;
  for (int exponent = 0; exponent < 256; ++exponent) scales.push_back(std::ldexp(1, exponent - 128));
  return lookUp(scales, b.bytes(0)) * doubledFp4(b.nibbles(1));
}

// Its scales are E4M3 with no sign, whose NaN counts as zero.
Val nvFp4(const Blocks& b) {
  Reals scales;
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte >> 3 & 15, mantissa = byte & 7;
    scales.push_back(byte == 127     ? 0
                     : exponent == 0 ? std::ldexp(mantissa, -10)
                                     : std::ldexp(8 + mantissa, exponent - 11));
  }
  return spread(lookUp(scales, b.bytes(0, 4)), 16) * doubledFp4(b.nibbles(4, 32, 8));
}

// Eight groups have a scale and an offset of six bits each, in twelve bytes.
Val withSixBitLevels(const Blocks& b, Val codes) {
  const auto levels = [&](int64_t first, Val lowBitsOfLast) {
    const Val own = b.bytes(first, 4);
    return real(concat({own & 63, lowBitsOfLast + shiftedRight(own, 6) * 16}, 1));
  };
  const Val scales = b.half(0) * levels(4, b.bytes(12, 4) & 15);
  const Val offsets = b.half(2) * levels(8, shiftedRight(b.bytes(12, 4), 4));
  return spread(scales, 32) * real(codes) - spread(offsets, 32);
}

Val q2K(const Blocks& b) {
  const Val scales = b.half(80) * real(b.bytes(0, 16) & 15);
  const Val offsets = b.half(82) * real(shiftedRight(b.bytes(0, 16), 4));
  return spread(scales, 16) * real(b.codes(16, 64, 2, 32)) - spread(offsets, 16);
}

Val q3K(const Blocks& b) {
  const Val scales = b.half(108) * real(b.nibbles(96, 8, 8) + b.codes(104, 4, 2, 4) * 16 - 32);
  return spread(scales, 16) * real(b.codes(32, 64, 2, 32) + b.codes(0, 32, 1, 32) * 4 - 4);
}

Val q6K(const Blocks& b) {
  const Val scales = b.half(208) * real(asSigned(b.bytes(192, 16)));
  return spread(scales, 16) * real(b.nibbles(0, 128, 64) + b.codes(128, 64, 2, 32) * 16 - 32);
}

Val q8K(const Blocks& b) {
  Val word = cast(b.bytes(3), DType::U32);
  for (const int64_t place : {2, 1, 0}) word = word * 256 + cast(b.bytes(place), DType::U32);
  return bitcast(word, DType::F32) * real(asSigned(b.bytes(4, 256)));
}

Val iq4Xs(const Blocks& b) {
  const Val scales = b.half(0) * real(b.nibbles(4, 4, 1) + b.codes(2, 2, 2, 1) * 16 - 32);
  return spread(scales, 32) * nonlinear(b.nibbles(8, 128));
}

Val tq1(const Blocks& b) {
  return b.half(52) * real(concat({b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)}, 1) - 1);
}

struct Format {
  int64_t elements, bytes;  ///< Of a block.
  Val (*decode)(const Blocks&);
};

const std::map<std::string, Format>& formats() {
  using B = const Blocks&;
  static const std::map<std::string, Format> table = {
      {"gguf:q1_0", {128, 18, [](B b) { return b.half(0) * real(b.codes(2, 16, 1, 1) * 2 - 1); }}},
      {"gguf:q2_0", {64, 18, [](B b) { return b.half(0) * real(b.codes(2, 16, 2, 1) - 1); }}},
      {"gguf:q4_0", {32, 18, [](B b) { return b.half(0) * real(b.nibbles(2) - 8); }}},
      {"gguf:q4_1", {32, 20, [](B b) { return b.half(0) * real(b.nibbles(4)) + b.half(2); }}},
      {"gguf:q5_0", {32, 22, [](B b) { return b.half(0) * real(b.fiveBits(2) - 16); }}},
      {"gguf:q5_1", {32, 24, [](B b) { return b.half(0) * real(b.fiveBits(4)) + b.half(2); }}},
      {"gguf:q8_0", {32, 34, [](B b) { return b.half(0) * real(asSigned(b.bytes(2, 32))); }}},
      {"gguf:q8_1", {32, 36, [](B b) { return b.half(0) * real(asSigned(b.bytes(4, 32))); }}},
      {"gguf:q2_k", {256, 84, q2K}},
      {"gguf:q3_k", {256, 110, q3K}},
      {"gguf:q4_k", {256, 144, [](B b) { return withSixBitLevels(b, b.nibbles(16, 128, 32)); }}},
      {"gguf:q5_k",
       {256, 176,
        [](B b) { return withSixBitLevels(b, b.nibbles(48, 128, 32) + b.codes(16, 32, 1, 32) * 16); }}},
      {"gguf:q6_k", {256, 210, q6K}},
      {"gguf:q8_k", {256, 292, q8K}},
      {"gguf:iq4_nl", {32, 18, [](B b) { return b.half(0) * nonlinear(b.nibbles(2)); }}},
      {"gguf:iq4_xs", {256, 136, iq4Xs}},
      {"gguf:tq1_0", {256, 54, tq1}},
      {"gguf:tq2_0", {256, 66, [](B b) { return b.half(64) * real(b.codes(0, 64, 2, 32) - 1); }}},
      {"gguf:mxfp4", {32, 17, mxFp4}},
      {"gguf:nvfp4", {64, 36, nvFp4}},
  };
  return table;
}

Outputs dequantizePacked(Call& call) {
  const std::string name = call.text("format");
  if (!formats().contains(name)) {
    fail("the format '{}' is not supported; quantize the model to one of {}", name,
         join(formats(), ", ", [](const auto& each) { return each.first; }));
  }
  const auto& [elements, bytes, decode] = formats().at(name);
  const Shape shape = toShape(call.intsFrom("shape", call.ints("shape").size(), 0));
  if (shape.empty() || shape.back() % elements != 0)
    fail("the last size of its shape must be a multiple of a block's {} elements", elements);
  const DType dtype = call.dtype("output_dtype", DType::F32);
  if (call.input(0, 1).dtype() != DType::U8 || !isFloat(dtype))
    fail("it turns u8 into floats, and nothing else");
  const Expr count = product(shape) / elements;
  const Val packed = expectShape(call.input(0), {count * bytes}, "the packed input");
  return cast(reshape(decode({cast(reshape(packed, {count, bytes}), DType::I32)}), shape), dtype);
}

}  // namespace

OnnxOps ggufOps() {
  return {{"DequantizePacked", 29, dequantizePacked,
           "Not the `iq1`, `iq2` and `iq3` formats. Products read the result as floats."}};
}

}  // namespace kiln::frontend
