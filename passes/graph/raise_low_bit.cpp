// matmul(x, (codes - zeros) * scales)  =>  a low-bit product, where the weight is a constant of narrow
// integers, or of bytes in blocks. The blocks are read off the values, so any views may lie in between.
#include <numeric>

#include "lib/graph/integer_ops.h"
#include "lib/graph/low_bit_ops.h"
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "lib/kernel/knobs.h"
#include "lib/reference/evaluator.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

// With shorter blocks, the scales outweigh the codes.
constexpr int64_t kShortestBlock = 16;

bool isViewOrCast(const Node* node) {
  return node != nullptr && node->inputs.size() == 1 && isStatic(node->output()->shape()) &&
         (node->op->pattern == Pattern::View || node->is("cast"));
}

/// The constant that `value` is a view or a cast of, or null.
const Tensor* constantBehind(const Value* value) {
  while (isViewOrCast(value->producer)) value = value->producer->inputs[0];
  return value->constant();
}

struct Factors {
  Value *codes, *scales;
  Value* zeros = nullptr;
};

std::optional<Factors> matchFactors(const Node& node) {
  if (node.is("dequantize") && node.inputs[1]->shape() == node.output()->shape())
    return Factors{node.inputs[0], node.inputs[1], node.inputs[2]};
  const Node* toFloat = node.is("mul") ? node.inputs[0]->producedBy("cast") : nullptr;
  if (toFloat == nullptr) return std::nullopt;
  const Node* centering = toFloat->inputs[0]->producedBy("sub");
  const Node* widening = (centering != nullptr ? centering : toFloat)->inputs[0]->producedBy("cast");
  if (widening == nullptr || widening->output()->dtype() != DType::I32) return std::nullopt;
  return Factors{widening->inputs[0], node.inputs[1], centering != nullptr ? centering->inputs[1] : nullptr};
}

/// A matmul's right operand, as views and casts of the result of `source`.
class Weight {
 public:
  explicit Weight(const Value* operand) {
    for (; isViewOrCast(operand->producer); operand = operand->producer->inputs[0]) {
      const Node* step = operand->producer;
      if (step->is("cast") && computeType(operand->dtype()) != DType::F32) break;
      if (!step->is("cast")) views_.insert(views_.begin(), step);
    }
    source = operand->producer;
  }

  /// One of the source's factors, at each element of the operand.
  Tensor spread(const Value* factor) const {
    Graph scratch;
    GraphBuilder g(scratch);
    Val value = broadcast(rebuilt(g, factor), source->output()->shape());
    for (const Node* view : views_) value = g.addLike(*view, {value});
    scratch.results = {value.value()};
    return evaluate(scratch, {}, {.wide = false})[0];
  }

  const Node* source;

 private:
  static Val rebuilt(GraphBuilder& g, const Value* value) {
    if (value->constant() != nullptr) return g.constant(*value->constant());
    const Node& step = *value->producer;
    return g.addLike(step, {rebuilt(g, step.inputs[0])});
  }

  std::vector<const Node*> views_;
};

/// The greatest common divisor of the rows at which anything changes; 0 if nothing does.
int64_t blockOf(const Tensor& matrix, int64_t rows) {
  const int64_t rowBytes = matrix.byteSize() / rows;
  int64_t block = 0;
  for (int64_t row = 1; row < rows; ++row) {
    const std::byte* start = matrix.bytes() + row * rowBytes;
    if (!std::equal(start, start + rowBytes, start - rowBytes)) block = std::gcd(block, row);
  }
  return block;
}

struct Packer {
  int64_t rows, columns, block, bits;
  int64_t offset;  ///< Which makes the codes unsigned.

  Tensor words(const Tensor& codes) const {
    const int64_t perWord = 32 / bits, count = divideUp(rows, block) * block / perWord;
    Tensor packed(DType::I32, {columns, count});
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t row = i / columns;
      packed.as<uint32_t>()[i % columns * count + row / perWord] |=
          static_cast<uint32_t>(codes.getInt(i) + offset) << (row % perWord * bits);
    }
    return packed;
  }

  Tensor perBlock(const Tensor& matrix, DType dtype, double added = 0) const {
    Tensor values(dtype, {columns, divideUp(rows, block)});
    const int64_t blocks = values.shape()[1];
    for (int64_t i = 0; i < values.size(); ++i)
      values.setDouble(i, matrix.getDouble(i % blocks * block * columns + i / blocks) + added);
    return values;
  }
};

Val raise(GraphBuilder& g, const Node& matmul) {
  const Shape& shape = matmul.inputs[1]->shape();
  const Weight weight(matmul.inputs[1]);
  const auto factors = weight.source != nullptr ? matchFactors(*weight.source) : std::nullopt;
  if (!factors || computeType(matmul.output()->dtype()) != DType::F32 || !isStatic(shape) ||
      product(shape) == 0 || product({shape.begin(), shape.end() - 2}) != 1)
    return {};
  const DType narrow = factors->codes->dtype();
  const Tensor* storedScales = constantBehind(factors->scales);
  const Tensor* storedZeros = factors->zeros != nullptr ? constantBehind(factors->zeros) : nullptr;
  if (!isInteger(narrow) || bitsOf(narrow) > 8 || constantBehind(factors->codes) == nullptr ||
      storedScales == nullptr ||
      (factors->zeros != nullptr && (storedZeros == nullptr || storedZeros->dtype() != narrow)))
    return {};

  const int64_t rows = shape.end()[-2].value(), bits = bitsOf(narrow);
  const Tensor scales = weight.spread(factors->scales);
  const Tensor zeros = storedZeros != nullptr ? weight.spread(factors->zeros) : Tensor();
  int64_t block = std::gcd(blockOf(scales, rows), blockOf(zeros, rows));
  if (block == 0 && isByte(narrow)) return {};  // Which an integer product may take.
  if (block == 0) block = divideUp(rows, kShortestBlock) * kShortestBlock;
  if (block % kShortestBlock != 0) return {};

  const Packer packer{rows, shape.back().value(), block, bits, isSignedInt(narrow) ? 1 << (bits - 1) : 0};
  const auto offset = static_cast<double>(packer.offset);
  const DType scaleType = storedScales->dtype() == DType::F16 ? DType::F16 : DType::F32;
  return lowBitMatmul(g.wrap(matmul.inputs[0]), g.constant(packer.words(weight.spread(factors->codes))),
                      g.constant(packer.perBlock(scales, scaleType)),
                      g.constant(storedZeros != nullptr ? packer.perBlock(zeros, DType::U8, offset)
                                                        : Tensor::ofDoubles(DType::U8, {1, 1}, {offset})),
                      bits, block);
}

}  // namespace

void raiseLowBit(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) {
    const bool mayBe = node.is("matmul") && node.inputs[0]->shape().back().isConst();
    return replaceWith(mayBe ? raise(g, node) : Val());
  });
}

}  // namespace kiln
