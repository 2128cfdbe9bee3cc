// conv(dequantize(x), dequantize(w))  =>  integer_conv(x, w) * (both scales), and likewise for matmul.
//
// ConvInteger and the QLinear ops arrive as products of I32 tensors less their zero points, and are raised in
// the same way. The weight is made I8 here and its zero point is taken out, so no schedule meets either.
#include <algorithm>

#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

using namespace ops;

/// A tensor that is (bytes - zero) * scale. An I32 one has no scale.
struct Quantized {
  Val bytes, zero, scale;

  bool variesOnlyAlong(const std::function<bool(int axis)>& allowed) const {
    for (const Val parameter : {zero, scale}) {
      for (int own = 0; parameter.defined() && own < parameter.rank(); ++own) {
        if (parameter.dim(own) != 1 && !allowed(own + bytes.rank() - parameter.rank())) return false;
      }
    }
    return true;
  }
  bool isUniform() const {
    return variesOnlyAlong([](int) { return false; });
  }
};

Val withRank(Val x, int rank) { return reshape(x, joined(Shape(rank - x.rank(), 1), x.shape())); }

Value* widenedBytes(const Value* value) {
  const Node* widening = value->producedBy("cast");
  const bool matches = widening != nullptr && value->dtype() == DType::I32;
  return matches && isByte(widening->inputs[0]->dtype()) ? widening->inputs[0] : nullptr;
}

std::optional<Quantized> throughView(GraphBuilder& g, const Node& view, Quantized inner) {
  const int rank = inner.bytes.rank();
  const bool addsLeadingAxes =
      view.is("reshape") && view.output()->rank() >= rank &&
      std::equal(inner.bytes.shape().rbegin(), inner.bytes.shape().rend(), view.output()->shape().rbegin());
  const bool uniform = inner.isUniform();
  if (!uniform && !addsLeadingAxes && !view.is("transpose")) return std::nullopt;
  for (Val* parameter : {&inner.zero, &inner.scale}) {
    if (!parameter->defined() || addsLeadingAxes) continue;
    *parameter =
        uniform ? reshape(*parameter, {}) : transpose(withRank(*parameter, rank), view.get<Ints>("perm"));
  }
  inner.bytes = g.addLike(view, {inner.bytes});
  return inner;
}

std::optional<Quantized> matchQuantized(GraphBuilder& g, Value* value) {
  const Node* node = value->producer;
  if (node == nullptr || node->inputs.empty()) return std::nullopt;
  if (node->op->pattern == Pattern::View) {
    const auto inner = matchQuantized(g, node->inputs[0]);
    return inner ? throughView(g, *node, *inner) : std::nullopt;
  }
  if (node->inputs[0]->shape() != value->shape()) return std::nullopt;
  if (node->is("dequantize"))
    return Quantized{g.wrap(node->inputs[0]), g.wrap(node->inputs[2]), g.wrap(node->inputs[1])};
  if (Value* bytes = widenedBytes(value)) return Quantized{g.wrap(bytes), g.scalar(bytes->dtype(), 0)};
  if (!node->is("sub")) return std::nullopt;
  Value* bytes = widenedBytes(node->inputs[0]);
  Value* zero = widenedBytes(node->inputs[1]);
  if (bytes == nullptr || zero == nullptr || zero->dtype() != bytes->dtype()) return std::nullopt;
  return Quantized{g.wrap(bytes), g.wrap(zero)};
}

bool isAll(Val x, int64_t value) {
  while (x->producedBy("reshape") != nullptr || x->producedBy("transpose") != nullptr)
    x = x.builder().wrap(x->producer->inputs[0]);
  return x->constant() != nullptr &&
         std::ranges::all_of(x->constant()->toInts(), [&](int64_t each) { return each == value; });
}

/// A weight less its zero point is `bytes - offset`. Symmetric weights, the usual kind, have no offset.
struct SignedWeight {
  Val bytes, offset;

  explicit SignedWeight(const Quantized& weight) {
    const int middle = weight.bytes.dtype() == DType::U8 ? 128 : 0;
    bytes = middle == 0 ? weight.bytes : bitcast(weight.bytes ^ middle, DType::I8);
    if (!isAll(weight.zero, middle)) offset = cast(weight.zero, DType::I32) - middle;
  }
};

Val scaled(Val sums, Val inputScale, Val weightScale) {
  return cast(sums, DType::F32) * (inputScale * weightScale);
}

Val raiseConv(const Node& conv, const Quantized& x, const Quantized& weight) {
  if (!x.isUniform() || !weight.variesOnlyAlong([](int axis) { return axis == 0; })) return {};
  const auto perChannel = [&](Val parameter) {
    return reshape(parameter, withDim(Shape(x.bytes.rank() - 1, 1), 0, parameter->type.size()));
  };
  const SignedWeight w(weight);
  Val sums = integerConv(conv, x.bytes, w.bytes, x.zero);
  if (w.offset.defined()) {
    Shape filters = w.bytes.shape();
    if (conv.integer("groups") == 1) filters[0] = 1;
    const Val ones = broadcast(sums.builder().scalar(DType::I8, 1), filters);
    sums = sums - perChannel(w.offset) * integerConv(conv, x.bytes, ones, x.zero);
  }
  return x.scale.defined() ? scaled(sums, x.scale, perChannel(weight.scale)) : sums;
}

Val raiseMatmul(const Quantized& a, const Quantized& b) {
  const int rank = a.bytes.rank();
  if (!a.variesOnlyAlong([&](int axis) { return axis != rank - 1; }) ||
      !b.variesOnlyAlong([&](int axis) { return axis != rank - 2; })) {
    return {};
  }
  const auto wide = [](Val x) { return cast(x, DType::I32); };
  const SignedWeight w(b);
  const bool oneZero = a.zero->type.size() == 1;
  Val sums = integerMatmul(a.bytes, w.bytes, oneZero ? a.zero : a.zero.builder().scalar(a.zero.dtype(), 0));
  if (!oneZero) sums = sums - wide(a.zero) * reduce(wide(w.bytes), {rank - 2}, Reducer::Sum);
  if (w.offset.defined())
    sums = sums - w.offset * reduce(wide(a.bytes) - wide(a.zero), {rank - 1}, Reducer::Sum);
  return a.scale.defined() ? scaled(sums, a.scale, b.scale) : sums;
}

// I32 wraps where floats would not, so a float product is raised only if its sums cannot get that far.
bool sumsFit(const Node& node) {
  constexpr int64_t kLongestSum = INT32_MAX / (255 * 255);
  const Shape& weight = node.inputs[1]->shape();
  const Expr length = node.is("conv") ? product({weight.begin() + 1, weight.end()}) : weight.end()[-2];
  return node.output()->dtype() == DType::I32 || (length <= kLongestSum) == true;
}

bool widensBytes(const Node& node) { return node.is("dequantize") || widenedBytes(node.output()) != nullptr; }

}  // namespace

void foldAroundBytes(Graph& graph) { foldConstantsExcept(graph, widensBytes); }

void raiseQuantized(Graph& graph) {
  rewrite(graph, [](GraphBuilder& g, Node& node) {
    if ((!node.is("conv") && !node.is("matmul")) || !sumsFit(node)) return Vals{};
    const auto x = matchQuantized(g, node.inputs[0]);
    const auto weight = matchQuantized(g, node.inputs[1]);
    if (!x || !weight) return Vals{};
    return replaceWith(node.is("conv") ? raiseConv(node, *x, *weight) : raiseMatmul(*x, *weight));
  });
}

}  // namespace kiln
