// Codes of a few bits, packed into bytes or words, and ONNX Runtime's weights that are made of them.
#include <array>
#include <bit>
#include <cstring>

#include "lib/graph/low_bit_ops.h"
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

Val shiftedRight(Val x, Val bits) { return binary(Op::Shr, x, bits); }

// The first `count` codes along the last axis of `bytes`, lowest bits first. `bits` divides 8.
Val codesIn(Val bytes, int64_t bits, Expr count) {
  if (bytes.dtype() != DType::U8) fail("packed codes must be u8, not {}", nameOf(bytes.dtype()));
  const int last = bytes.rank() - 1;
  const Expr room = bytes.dim(last) * (8 / bits);
  bytes.builder().require(count <= room, "there are {} packed codes where {} are needed", {room, count});
  if (bits == 8) return sliceAxis(bytes, last, 0, count);
  const Val shifts = positions(bytes.builder(), 8 / bits, 0, 1, DType::U8) * bits;
  const Val codes = shiftedRight(unsqueeze(bytes, last + 1), shifts) & ((1 << bits) - 1);
  return sliceAxis(mergeAxes(codes, last, last + 2), last, 0, count);
}

int64_t codeWidthOf(Call& call) {
  const int64_t bits = call.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) fail("bits is {}, but must be 2, 4 or 8", bits);
  return bits;
}

// `weight` is [N, K].
Val timesTransposed(Call& call, Val weight) {
  const Val x = call.inputOfRank(0, 1);
  return multiplyMatrices(x, swapLastAxes(cast(weight, x.dtype())));
}

/// The operands of MatMulNBits. Each of the weight's `rows` is a column of the product.
struct BlockedWeight {
  int64_t rows, depth, block, blocks, bits;
  Val scales, zeros;

  explicit BlockedWeight(Call& call)
      : rows(call.positive("N")),
        depth(call.positive("K")),
        block(call.positive("block_size")),
        blocks((depth - 1) / block + 1),
        bits(codeWidthOf(call)),
        scales(reshape(call.input(2), {rows, blocks})),
        zeros(filled(call.g, DType::U8, {1, 1}, 1 << (bits - 1))) {
    if (!call.has(3)) return;
    zeros = reshape(call.input(3), {rows, call.input(3)->type.size() / rows});
    zeros = expectShape(isFloat(zeros.dtype()) ? zeros : codesIn(zeros, bits, blocks), {rows, blocks},
                        "zero_points");
  }

  Shape storedShape() const { return {rows, blocks, Expr(block) * bits / 8}; }
};

// The weight stays packed if its bytes, which are then also its little-endian words, are known.
Val timesPacked(Call& call, const BlockedWeight& weight) {
  const Val x = call.inputOfRank(0, 1);
  const Tensor* bytes = call.input(1)->constant();
  if (bytes == nullptr || bytes->dtype() != DType::U8 || product(weight.storedShape()) != bytes->size() ||
      weight.block % (32 / weight.bits) != 0 || call.has(4) || computeType(x.dtype()) != DType::F32)
    return {};
  call.g.require(eq(x.dim(-1), weight.depth), "cannot multiply a matrix of {} columns by one of {} rows",
                 {x.dim(-1), weight.depth});
  Tensor words(DType::I32, {weight.rows, bytes->size() / weight.rows / 4});
  std::memcpy(words.bytes(), bytes->bytes(), bytes->size());
  return lowBitMatmul(sliceAxis(x, x.rank() - 1, 0, weight.depth), call.g.constant(words), weight.scales,
                      weight.zeros, weight.bits, weight.block);
}

Val expanded(Call& call, const BlockedWeight& weight) {
  const Val scales = cast(weight.scales, DType::F32);
  const Val zeros = cast(broadcast(weight.zeros, scales.shape()), DType::F32);
  const Val codes =
      cast(codesIn(reshape(call.input(1), weight.storedShape()), weight.bits, weight.block), DType::F32);
  const auto trimmed = [&](Val x) { return sliceAxis(mergeAxes(x, 1, 3), 1, 0, weight.depth); };
  if (!call.has(4)) {
    const Val centered = codes - unsqueeze(zeros, 2);
    return trimmed(centered * unsqueeze(scales, 2));
  }
  const Val owners = call.input(4, 1);  // The block of each column, where GPTQ has reordered them.
  call.g.require(owners.dim(0) >= weight.depth, "g_idx has {} entries for {} columns",
                 {owners.dim(0), weight.depth});
  const Val used = sliceAxis(owners, 0, 0, weight.depth);
  const Val centered = trimmed(codes) - take(zeros, used, 1);
  return centered * take(scales, used, 1);
}

Outputs matMulNBits(Call& call) {
  if (call.flag("weight_prepacked")) fail("its weight is laid out for one GPU; export it without prepacking");
  call.ignore("accuracy_level");  // It only permits less accuracy.
  const BlockedWeight weight(call);
  Val y = timesPacked(call, weight);
  if (!y.defined()) y = timesTransposed(call, expanded(call, weight));
  return call.has(5) ? y + expectShape(call.input(5), {weight.rows}, "the bias") : y;
}

// It gathers first, so the table stays as small as it is stored.
Outputs gatherBlockQuantized(Call& call) {
  const Val data = call.inputOfRank(0, 1);
  const int last = data.rank() - 1;
  const int64_t axis = normalizedAxis(call.integer("gather_axis", 0), data.rank());
  const int64_t blocked = normalizedAxis(call.integer("quantize_axis", 1), data.rank());
  const bool isPacked = data.dtype() == DType::U8;
  const int64_t bits = isPacked ? codeWidthOf(call) : 8;
  call.ignore("bits");
  if (bits < 8 && axis == last) fail("cannot gather along the axis in which codes are packed");
  const Shape shape = withDim(data.shape(), last, data.dim(last) * (8 / bits));
  const Expr block =
      call.integer("block_size", 128) == 0 ? max(shape[blocked], 1) : call.positive("block_size", 128);
  const Shape blocks = withDim(shape, blocked, ceilDiv(shape[blocked], block));

  const Val given = cast(call.input(1), DType::I64);
  const Val extent = number(call.g, shape[axis]);
  const Val isInRange = (given >= -extent) & (given < extent);
  const Val indices = select(isInRange, select(given < 0, given + extent, given), 0);
  const auto ofEachCode = [&](Val perBlock) {
    const Val rows =
        take(broadcast(perBlock, blocks), axis == blocked ? indices / number(call.g, block) : indices, axis);
    if (axis == blocked) return cast(rows, DType::F32);
    const Val owners = positions(call.g, shape[blocked]) / number(call.g, block);
    return cast(take(rows, owners, blocked < axis ? blocked : blocked + indices.rank() - 1), DType::F32);
  };
  const Val stored = take(data, indices, axis);
  Val codes =
      cast(isPacked ? codesIn(stored, bits, bits == 8 ? stored.dim(-1) : shape[last]) : stored, DType::F32);
  if (call.has(3)) {
    const Val zeros = call.input(3, data.rank());
    codes = codes - ofEachCode(isPacked ? codesIn(zeros, bits, blocks[last]) : zeros);
  } else if (isPacked) {
    codes = codes - (1 << (bits - 1));
  }
  const Val scales = call.input(2, data.rank());
  const Val keeps = reshape(isInRange, joined(given.shape(), Shape(last - axis, 1)));
  return cast(select(keeps, codes * ofEachCode(scales), 0), scales.dtype());
}

Outputs matMulBnb4(Call& call) {
  // The values of the 16 codes in bitsandbytes' two formats: a tiny float, and quantiles of the normal
  // distribution.
  static const std::array<Reals, 2> kValues = {
      Reals{0, 1.0 / 192, 2.0 / 3, 1, 1.0 / 3, 0.5, 1.0 / 6, 0.25, -0.0, -1.0 / 192, -2.0 / 3, -1, -1.0 / 3,
            -0.5, -1.0 / 6, -0.25},
      Reals{-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
            -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
            0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
            0.7229568362236023, 1}};
  const int64_t format = call.integer("quant_type");
  if (format != 0 && format != 1) fail("quant_type is {}, but must be 0 or 1", format);
  call.ignore("training_mode");
  const Expr rows = call.positive("N"), depth = call.positive("K");
  const Val bytes = reshape(call.input(1), {ceilDiv(rows * depth, 2), 1});
  const Val codes = sliceAxis(mergeAxes(reversed(codesIn(bytes, 4, 2), 1), 0, 2), 0, 0, rows * depth);
  const Val values =
      take(call.g.constant(Tensor::ofDoubles(DType::F32, {16}, kValues[format])), cast(codes, DType::I32), 0);
  const Val owners = positions(call.g, rows * depth) / number(call.g, call.positive("block_size"));
  const Val weight = reshape(values * cast(take(call.input(2, 1), owners, 0), DType::F32), {rows, depth});
  return timesTransposed(call, call.flag("transB", true) ? weight : swapLastAxes(weight));
}

// For Pack and Unpack: each `digits` codes are one number in base `radix`, which takes `width` bits.
struct Grouping {
  explicit Grouping(Call& call) {
    if (call.has("bits") == call.has("radix")) fail("exactly one of bits and radix must be given");
    radix =
        call.has("bits") ? int64_t{1} << std::min<int64_t>(call.positive("bits"), 9) : call.positive("radix");
    digits = call.has("bits") ? 1 : call.positive("group_size");
    if (radix < 2 || radix > 256) fail("a code must have 2 to 256 values");
    int64_t count = 1;
    for (int64_t digit = 0; digit < digits; ++digit) {
      places.push_back(count);
      if (__builtin_mul_overflow(count, radix, &count)) fail("a group of codes does not fit in 63 bits");
    }
    width = std::bit_width(static_cast<uint64_t>(count - 1));
  }

  Val placeValues(GraphBuilder& g) const { return g.constant(Tensor::ofInts(DType::I64, {digits}, places)); }

  int64_t radix, digits, width;
  Ints places;
};

// Cuts the bits along the last axis of I64 numbers of `from` bits into `count` numbers of `to` bits.
Val regrouped(Val x, int64_t from, int64_t to, Expr count) {
  GraphBuilder& g = x.builder();
  const int last = x.rank() - 1;
  const Val bits = mergeAxes(shiftedRight(unsqueeze(x, last + 1), positions(g, from)) & 1, last, last + 2);
  const Val groups = splitAxis(padAxis(bits, last, 0, count * to - bits.dim(last)), last, {count, to});
  return squeeze(sum(binary(Op::Shl, groups, positions(g, to)), {last + 1}), {last + 1});
}

Outputs packOp(Call& call) {
  const Grouping grouping(call);
  const DType word = call.dtype("output_type", DType::U8);
  if (word != DType::U8 && word != DType::U32) fail("output_type must be u8 or u32");
  const int last = call.inputOfRank(0, 1).rank() - 1;
  const int64_t axis = call.axis(last + 1, -1);
  const Val x = cast(moveAxis(call.input(0), axis, last), DType::I64);
  const Expr count = ceilDiv(x.dim(last), grouping.digits);
  const Val digits =
      splitAxis(padAxis(x, last, 0, count * grouping.digits - x.dim(last)), last, {count, grouping.digits});
  const Val groups = squeeze(sum(digits * grouping.placeValues(call.g), {last + 1}), {last + 1});
  const Val words =
      regrouped(groups, grouping.width, bitsOf(word), ceilDiv(count * grouping.width, bitsOf(word)));
  return moveAxis(cast(words, word), last, axis);
}

Outputs unpackOp(Call& call) {
  const Grouping grouping(call);
  const int last = call.inputOfRank(0, 1).rank() - 1;
  const int64_t axis = call.axis(last + 1, -1);
  const Val x = moveAxis(call.input(0), axis, last);
  if (x.dtype() != DType::U8 && x.dtype() != DType::U32) fail("the input must be u8 or u32");
  const Expr codes = call.countIn(call.input(1)), count = ceilDiv(codes, grouping.digits);
  call.g.require(eq(x.dim(last), ceilDiv(count * grouping.width, bitsOf(x.dtype()))),
                 "{} words do not hold {} codes", {x.dim(last), codes});
  const Val groups = regrouped(cast(x, DType::I64), bitsOf(x.dtype()), grouping.width, count);
  const Val digits = unsqueeze(groups, last + 1) / grouping.placeValues(call.g) % grouping.radix;
  return moveAxis(cast(sliceAxis(mergeAxes(digits, last, last + 2), last, 0, codes), DType::U8), last, axis);
}

}  // namespace

OnnxOps lowBitOps() {
  return {
      {"Pack", 29, packOp},
      {"Unpack", 29, unpackOp},
      {"com.microsoft.GatherBlockQuantized", 1, gatherBlockQuantized},
      {"com.microsoft.MatMulBnb4", 1, matMulBnb4, "The module holds the weight as floats."},
      {"com.microsoft.MatMulNBits", 1, matMulNBits, "With `g_idx`, the module holds the weight as floats."},
  };
}

}  // namespace kiln::frontend
