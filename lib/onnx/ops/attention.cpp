// ONNX's attention ops, and those around them.
#include <cmath>

#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/heads.h"
#include "lib/onnx/ops/loops.h"

namespace kiln::frontend {
namespace {

// An input of rank 4 has its heads split already; one of rank 3 has as many as the attribute says.
Val headsOf(Call& call, int index, std::string_view attribute) {
  const Val x = call.inputOfRank(index, 3, 4);
  if (x.rank() == 3) return splitHeads(x, call.positive(attribute));
  call.ignore(attribute);
  return x;
}

Val scoresOf(Call& call, Val query, Val key) {
  const Val products = matmul(query, swapLastAxes(repeatHeads(cast(key, query.dtype()), query.dim(1))));
  return scaledScores(products, query, call.has("scale") ? std::optional(call.real("scale")) : std::nullopt);
}

// The two ways in which Attention hides keys from a query. Either may be undefined.
struct Masks {
  Masks(Call& call, Val scores) {
    if (call.has(3)) bias = biasOf(call, scores);
    const Val key = positions(call.g, scores.dim(3));
    const Val length = call.has(6) ? alongAxis(call.input(6, 1), 0, 4) : Val();
    if (length.defined()) allowOnly(key < length);
    // The queries follow the past, or are the last of a cache's filled places.
    const Val before = length.defined() && !call.has(4)
                           ? length - number(call.g, scores.dim(2))
                           : number(call.g, call.has(4) ? call.input(4).dim(2) : 0);
    const Val query = positions(call.g, scores.dim(2), 0, 2) + before;
    const int64_t left = call.integer("left_window_size", -1), right = call.integer("right_window_size", -1);
    if (left < -1 || right < -1) fail("a window's size must be -1 or more");
    if (call.flag("is_causal")) allowOnly(key <= query);
    if (left >= 0) allowOnly(query - key <= number(call.g, left));
    if (right >= 0) allowOnly(key - query <= number(call.g, right));
    mayHideAll = bias.defined() || length.defined() || left >= 0;
  }

  static Val biasOf(Call& call, Val scores) {
    const Val given = call.inputOfRank(3, 1, 4);
    const Val mask = given.dtype() == DType::Bool ? select(given, call.g.scalar(scores.dtype(), 0), -INFINITY)
                                                  : cast(given, scores.dtype());
    if (call.opset < 24 || mask.dim(-1) == 1) return mask;
    return padAxis(mask, mask.rank() - 1, 0, scores.dim(3) - mask.dim(-1), -INFINITY);
  }

  void allowOnly(Val keys) { allowed = allowed.defined() ? allowed & keys : keys; }

  Val appliedTo(Val scores) const {
    if (bias.defined()) scores = expectShape(scores + bias, scores.shape(), "the sum with the mask");
    return allowed.defined() ? select(allowed, scores, -INFINITY) : scores;
  }

  // A query that sees no key gives zeros, where its softmax is NaN.
  Val withBlindRowsZeroed(Val rows) const {
    if (!mayHideAll) return rows;
    Val seen = bias.defined() ? !eq(bias, -INFINITY) : allowed;
    if (bias.defined() && allowed.defined()) seen = seen & allowed;
    return select(reduce(seen, {seen.rank() - 1}, Reducer::Max), rows, 0);
  }

  Val bias, allowed;
  bool mayHideAll = false;
};

Outputs attention(Call& call) {
  const Val query = promoted(headsOf(call, 0, "q_num_heads"));
  const auto withPast = [&](int index) {
    const Val present = headsOf(call, index, "kv_num_heads");
    return call.has(index + 3) ? concat({call.input(index + 3, 4), present}, 2) : present;
  };
  const Val key = withPast(1);
  const Val value = withPast(2);
  call.ignore("softmax_precision");  // Softmax runs in F32 or better.

  const Val scores = scoresOf(call, query, key);
  const Masks masks(call, scores);
  const Val capped = softCapped(scores, call.real("softcap", 0));
  const Val masked = masks.appliedTo(capped);
  const Val weights = softmax(masked, {3});
  const Val sums = matmul(weights, repeatHeads(cast(value, query.dtype()), query.dim(1)));

  const int64_t mode = call.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) fail("qk_matmul_output_mode is {}, but must be 0 to 3", mode);
  const Val shown = Vals{scores, capped, masked, masks.withBlindRowsZeroed(weights)}[mode];
  const DType dtype = call.input(0).dtype();
  const Val y = cast(masks.withBlindRowsZeroed(sums), dtype);
  return Vals{call.input(0).rank() == 3 ? mergeHeads(y) : y, key, value, cast(shown, dtype)};
}

Outputs flexAttention(Call& call) {
  const Val query = promoted(call.input(0, 4));
  const DType precision = call.dtype("softmax_precision", query.dtype());
  const auto modified = [&](Val x, std::string_view attribute) {
    if (!call.has(attribute)) return x;
    const Items results =
        Scope(call.scope, call.scope.region()).run(call.graph(attribute), {cast(x, precision)});
    if (results.size() != 1 || !results[0].tensor.defined()) fail("{} must return one tensor", attribute);
    return cast(expectShape(results[0].tensor, x.shape(), "the result of " + std::string(attribute)),
                x.dtype());
  };
  const Val weights = softmax(modified(scoresOf(call, query, call.input(1, 4)), "score_mod"), {3});
  const Val value = repeatHeads(cast(call.input(2, 4), query.dtype()), query.dim(1));
  return cast(matmul(modified(weights, "prob_mod"), value), call.input(0).dtype());
}

Outputs rotaryEmbedding(Call& call) {
  const Val x = promoted(headsOf(call, 0, "num_heads"));
  const Expr turned =
      call.integer("rotary_embedding_dim", 0) == 0 ? x.dim(3) : call.positive("rotary_embedding_dim");
  call.g.require(eq(turned % 2, 0), "cannot rotate {} elements, which is an odd number", {turned});
  const auto table = [&](int index) {
    const Val rows = call.has(3) ? take(call.input(index, 2), call.input(3, 2), 0) : call.input(index, 3);
    return expectShape(rows, withDim(rows.shape(), 2, turned / 2), "a cache");
  };
  const Val cosines = table(1);
  const Val y = cast(rotateHeads(x, cosines, table(2), call.flag("interleaved")), call.input(0).dtype());
  return call.input(0).rank() == 3 ? mergeHeads(y) : y;
}

Outputs linearAttention(Call& call) {
  const std::string rule = call.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const int64_t keyHeads = call.positive("kv_num_heads");
  const int64_t heads = call.integer("v_num_heads", 0) == 0 ? keyHeads : call.positive("v_num_heads");
  const int64_t queryHeads = call.positive("q_num_heads");
  const Val query =
      repeatHeads(promoted(splitHeads(call.input(0, 3), queryHeads)), std::max(queryHeads, heads));
  const auto perStep = [&](int index, Expr count) {
    const Val x = call.input(index, 3);
    return promoted(splitHeads(expectShape(x, {query.dim(0), query.dim(2), x.dim(2)}, "an input"), count));
  };
  const Val key = repeatHeads(perStep(1, keyHeads), heads);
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
        const Val read = mergeAxes(matmul(now(query), repeatHeads(state, query.dim(1))), 1, 4);
        return call.wants(2) ? Vals{state, read, cast(state, past.dtype())} : Vals{state, read};
      });
  const double scale = call.real("scale", 0);
  const Val y = scaledScores(results[1], query, scale == 0 ? std::nullopt : std::optional(scale));
  return Vals{cast(moveAxis(y, 0, 1), call.input(0).dtype()), cast(results[0], past.dtype()),
              call.wants(2) ? moveAxis(results[2], 0, 1) : Val()};
}

Outputs causalConvWithState(Call& call) {
  const Val x = call.input(0, 3);
  const Val weight = call.input(1, 3);
  const Ints kernel = kernelOf(call, weight);
  const int64_t dilation = call.positive("dilation", 1);
  const Expr kept = (Expr(kernel[0]) - 1) * dilation;
  const Val history =
      call.has(3) ? concat({expectShape(call.input(3), withDim(x.shape(), 2, kept), "past_state"), x}, 2)
                  : padAxis(x, 2, kept, 0);
  const int64_t channels = call.constantInts(call.g.dim(weight.dim(0)), "the number of channels")[0];
  const Val sums =
      conv(promoted(history), promoted(weight), {kernel, {1}, {dilation}, {0}, {x.dim(2)}}, channels);
  const Val y = addBias(sums, promoted(call.optional(2)));
  const bool activates = call.choice("activation", {"none", "silu", "swish"}) != "none";
  return Vals{cast(activates ? y * sigmoid(y) : y, x.dtype()), sliceAxis(history, 2, x.dim(2), kept)};
}

}  // namespace

OnnxOps attentionOps() {
  return {
      {"Attention", 23, attention,
       "Softmax runs in f32, or in f64 for f64 inputs. A query that sees no key gives zeros."},
      {"CausalConvWithState", 27, causalConvWithState},
      {"LinearAttention", 27, linearAttention},
      {"RotaryEmbedding", 23, rotaryEmbedding},
      {"ai.onnx.preview.FlexAttention", 1, flexAttention},
  };
}

}  // namespace kiln::frontend
