// Products with weights of a few bits, for the tests of every target.
#pragma once

#include "lib/graph/low_bit_ops.h"
#include "lib/kernel/knobs.h"
#include "test/harness/quantized.h"

namespace kiln::test {

enum class Zeros : uint8_t { One, Bytes, Floats };

struct LowBitForm {
  int64_t columns, bits, block;
  Zeros zeros;
  DType scales = DType::F32;
};

inline Val timesLowBitWeight(Case& c, Val x, const LowBitForm& form) {
  const Ints blocks = {form.columns, divideUp(x.dim(-1).value(), form.block)};
  const Tensor words(DType::I32, {form.columns, blocks[1] * form.block * form.bits / 32});
  std::ranges::copy(drawBytes(DType::U8, {words.byteSize()}, Bytes::Any, form.columns).as<std::byte>(),
                    words.bytes());
  const Tensor zeros =
      drawBytes(DType::U8, form.zeros == Zeros::One ? Ints{1, 1} : blocks, Bytes::Any, form.block);
  for (uint8_t& zero : zeros.as<uint8_t>()) zero >>= 8 - form.bits;
  return ops::lowBitMatmul(x, c.g.constant(words), c.weight(blocks, form.scales),
                           form.zeros == Zeros::Floats ? c.weight(blocks) : c.g.constant(zeros), form.bits,
                           form.block);
}

/// With an epilogue, and panels, blocks and words that are not full. Returns how many there are.
inline int addLowBitProducts(Case& c, int64_t length) {
  using namespace ops;
  const Expr batch = c.symbol("batch", length == 1 ? 1 : 2), steps = c.symbol("length", length);
  c.output(timesLowBitWeight(c, c.input({batch, steps, 64}), {128, 4, 32, Zeros::One}) + c.weight({128}));
  c.output(timesLowBitWeight(c, c.input({steps, 601}), {75, 4, 16, Zeros::Bytes, DType::F16}));
  c.output(timesLowBitWeight(c, c.input({length, 37}), {1, 2, 48, Zeros::Floats}));
  c.output(timesLowBitWeight(c, c.input({3}), {50, 8, 64, Zeros::Bytes}));
  return 4;
}

}  // namespace kiln::test
