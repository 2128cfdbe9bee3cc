// Attention and the ops around it. Heads are laid out as [batch, heads, time, size].
#include <cmath>

#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/loops.h"

namespace kiln::frontend {
namespace {

Val splitHeads(Val x, Expr heads) {
  return transpose(splitAxis(x, 2, {heads, x.dim(2) / heads}), {0, 2, 1, 3});
}
Val mergeHeads(Val x) { return mergeAxes(transpose(x, {0, 2, 1, 3}), 2, 4); }

// An input of rank 4 has its heads split already; one of rank 3 has as many as the attribute says.
Val headsOf(Call& call, int index, std::string_view attribute) {
  const Val x = call.inputOfRank(index, 3, 4);
  if (x.rank() == 3) return splitHeads(x, call.positive(attribute));
  call.ignore(attribute);
  return x;
}

// Lets several query heads share each head of x.
Val repeatHeads(Val x, Expr heads) {
  if (x.dim(1) == heads) return x;
  x.builder().require(eq(heads % x.dim(1), 0), "{} query heads cannot share {} key heads", {heads, x.dim(1)});
  const Val spaced = unsqueeze(x, 2);
  return reshape(broadcast(spaced, withDim(spaced.shape(), 2, heads / x.dim(1))),
                 withDim(x.shape(), 1, heads));
}

Val defaultScale(Val query) { return 1 / sqrt(number(query.builder(), query.dim(3), query.dtype())); }

Val applyMasks(Call& call, Val scores, Expr pastLength) {
  GraphBuilder& g = call.g;
  const Val key = positions(g, scores.dim(3));
  if (call.has(3)) {
    Val mask = call.inputOfRank(3, 1, 4);
    mask = mask.dtype() == DType::Bool ? select(mask, g.scalar(scores.dtype(), 0), -INFINITY)
                                       : cast(mask, scores.dtype());
    if (call.opset >= 24 && mask.dim(-1) != 1)
      mask = padAxis(mask, mask.rank() - 1, 0, scores.dim(3) - mask.dim(-1), -INFINITY);
    scores = expectShape(scores + mask, scores.shape(), "the sum with the mask");
  }
  if (call.flag("is_causal"))
    scores = select(key <= positions(g, scores.dim(2), 0, 2) + number(g, pastLength), scores, -INFINITY);
  return call.has(6) ? select(key < alongAxis(call.input(6, 1), 0, 4), scores, -INFINITY) : scores;
}

Outputs attention(Call& call) {
  const Val query = promoted(headsOf(call, 0, "q_num_heads"));
  const auto withPast = [&](int index) {
    const Val present = headsOf(call, index, "kv_num_heads");
    return call.has(index + 3) ? concat({call.input(index + 3, 4), present}, 2) : present;
  };
  const Val key = withPast(1);
  const Val value = withPast(2);
  call.ignore("softmax_precision");  // Softmax runs in F32 or better.

  // The scores after each stage, as qk_matmul_output_mode numbers them.
  const Val products = matmul(query, swapLastAxes(repeatHeads(promoted(key), query.dim(1))));
  Vals stages = {call.has("scale") ? products * call.real("scale") : products * defaultScale(query)};
  const double cap = call.real("softcap", 0);
  stages.push_back(cap > 0 ? tanh(stages[0] / cap) * cap : stages[0]);
  stages.push_back(applyMasks(call, stages[1], call.has(4) ? call.input(4).dim(2) : 0));
  stages.push_back(softmax(stages[2], {3}));
  const int64_t shown = call.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown > 3) fail("qk_matmul_output_mode is {}, but must be 0 to 3", shown);

  const DType dtype = call.input(0).dtype();
  const Val y = cast(matmul(stages[3], repeatHeads(cast(value, query.dtype()), query.dim(1))), dtype);
  return Vals{call.input(0).rank() == 3 ? mergeHeads(y) : y, key, value, cast(stages[shown], dtype)};
}

Outputs rotaryEmbedding(Call& call) {
  const Val x = promoted(headsOf(call, 0, "num_heads"));
  const Expr turned =
      call.integer("rotary_embedding_dim", 0) == 0 ? x.dim(3) : call.positive("rotary_embedding_dim");
  call.g.require(turned <= x.dim(3), "cannot rotate {} of a head's {} elements", {turned, x.dim(3)});
  const auto table = [&](int index) {
    const Val rows = call.has(3) ? take(call.input(index, 2), call.input(3, 2), 0) : call.input(index, 3);
    return unsqueeze(promoted(expectShape(rows, withDim(rows.shape(), 2, turned / 2), "a cache")), 1);
  };
  const int pairAxis = call.flag("interleaved") ? 4 : 3;
  const Val pairs =
      splitAxis(sliceAxis(x, 3, 0, turned), 3, withDim({turned / 2, turned / 2}, pairAxis - 3, 2));
  const Val a = pick(pairs, pairAxis, 0);
  const Val b = pick(pairs, pairAxis, 1);
  const Val cosine = table(1);
  const Val sine = table(2);
  const Val rotated = mergeAxes(stack({cosine * a - sine * b, sine * a + cosine * b}, pairAxis), 3, 5);
  const Val y = cast(concat({rotated, sliceAxis(x, 3, turned, x.dim(3) - turned)}, 3), call.input(0).dtype());
  return call.input(0).rank() == 3 ? mergeHeads(y) : y;
}

Outputs linearAttention(Call& call) {
  const std::string rule = call.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const int64_t heads = call.positive("kv_num_heads");
  const Val query = promoted(splitHeads(call.input(0, 3), call.positive("q_num_heads")));
  const auto perStep = [&](int index, Expr count) {
    const Val x = call.input(index, 3);
    return promoted(splitHeads(expectShape(x, {query.dim(0), query.dim(2), x.dim(2)}, "an input"), count));
  };
  const Val key = perStep(1, heads);
  const Val value = perStep(2, heads);
  const Val decay = rule.starts_with("gated") ? exp(perStep(4, heads)) : Val();
  const Val rate = rule.ends_with("delta") ? perStep(5, call.input(5, 3).dim(2)) : Val();
  const Shape shape = {query.dim(0), heads, key.dim(3), value.dim(3)};
  const Val past = call.has(3) ? expectShape(call.input(3), shape, "past_state")
                               : filled(call.g, call.input(0).dtype(), shape, 0);
  call.ignore("chunk_size");

  const Vals results = repeat(
      call.scope.region(), query.dim(2), {promoted(past)}, [&](Region& body, Expr step, const Vals& carried) {
        const auto now = [&](Val x) { return sliceAxis(body.bring(x), 2, step, 1); };
        Val state = decay.defined() ? carried[0] * swapLastAxes(now(decay)) : carried[0];
        const Val update = rate.defined() ? now(rate) * (now(value) - matmul(now(key), state)) : now(value);
        state = state + swapLastAxes(now(key)) * update;
        return Vals{state, mergeAxes(matmul(now(query), repeatHeads(state, query.dim(1))), 1, 4)};
      });
  const double scale = call.real("scale", 0);
  const Val y = transpose(scale == 0 ? results[1] * defaultScale(query) : results[1] * scale, {1, 0, 2});
  return Vals{cast(y, call.input(0).dtype()), cast(results[0], past.dtype())};
}

Outputs causalConvWithState(Call& call) {
  const Val x = call.input(0, 3);
  const Val weight = call.input(1, 3);
  const Ints kernel = kernelOf(call, weight);
  const Expr kept = kernel[0] - 1;
  const Val history =
      call.has(3) ? concat({expectShape(call.input(3), withDim(x.shape(), 2, kept), "past_state"), x}, 2)
                  : padAxis(x, 2, kept, 0);
  const int64_t channels = call.constantInts(call.g.dim(weight.dim(0)), "the number of channels")[0];
  const Val sums = conv(promoted(history), promoted(weight), {kernel, {1}, {1}, {0}, {x.dim(2)}}, channels);
  const Val y = addBias(sums, promoted(call.optional(2)));
  const bool activates = call.choice("activation", {"none", "silu", "swish"}) != "none";
  return Vals{cast(activates ? y * sigmoid(y) : y, x.dtype()), sliceAxis(history, 2, x.dim(2), kept)};
}

}  // namespace

OnnxOps attentionOps() {
  return {
      {"Attention", 23, attention, "Softmax runs in f32, or in f64 for f64 inputs."},
      {"CausalConvWithState", 27, causalConvWithState},
      {"LinearAttention", 27, linearAttention},
      {"RotaryEmbedding", 23, rotaryEmbedding},
  };
}

}  // namespace kiln::frontend
