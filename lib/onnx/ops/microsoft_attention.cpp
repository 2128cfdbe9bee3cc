// The transformer ops that ONNX Runtime's optimiser and its model builder write.
#include <cmath>

#include "lib/onnx/ops/families.h"
#include "lib/onnx/ops/heads.h"

namespace kiln::frontend {
namespace {

void refuseFlag(Call& call, std::string_view name) {
  if (call.flag(name)) fail("{} is not supported; export the model without it", name);
}

// A scale of 0 means the default too.
Val scaledByAttribute(Call& call, Val products, Val query) {
  const double scale = call.real("scale", 0);
  return scaledScores(products, query, scale == 0 ? std::nullopt : std::optional(scale));
}

// Which keys count, from [batch, keys] or [batch, queries, keys] of flags, or from each row's end and then
// perhaps each row's start.
Val keysIn(Call& call, Val mask, Val scores) {
  if (mask.rank() == 2) return unsqueeze(unsqueeze(mask > 0, 1), 1);
  if (mask.rank() == 3) return unsqueeze(mask > 0, 1);
  const Expr batch = scores.dim(0);
  call.g.require(eq(mask.dim(0), batch) || eq(mask.dim(0), 2 * batch),
                 "a mask of {} positions does not fit a batch of {}", {mask.dim(0), batch});
  const Val bounds = cast(padAxis(mask, 0, 0, 2 * batch - mask.dim(0)), DType::I64);
  const auto bound = [&](Expr first) { return alongAxis(sliceAxis(bounds, 0, first, batch), 0, 4); };
  const Val key = positions(call.g, scores.dim(3));
  return (key < bound(0)) & (key >= bound(batch));
}

struct Attended {
  Val y, scores;
};

// Everything that hides a key goes into one bias, which is the form that a fused kernel takes.
Attended attend(Call& call, Val query, Val key, Val value, Expr past, int maskIndex, Val bias) {
  query = promoted(query);
  const Val scores = scaledByAttribute(call, matmul(query, swapLastAxes(promoted(key))), query);
  const Val zero = call.g.scalar(scores.dtype(), 0);
  bias = promoted(bias);
  const auto addToBias = [&](Val term) { bias = bias.defined() ? bias + term : term; };
  const double hidden = call.real("mask_filter_value", -10000);
  if (call.has(maskIndex))
    addToBias(select(keysIn(call, call.inputOfRank(maskIndex, 1, 3), scores), zero, hidden));
  if (call.flag("unidirectional")) {
    // With more keys than queries, ONNX Runtime lines up the first query with the first new key, yet lets the
    // last see every key. Its schema says neither.
    const Expr queries = scores.dim(2), keys = scores.dim(3);
    call.g.require(queries <= 1 || eq(past + queries, keys),
                   "unidirectional does not say which of {} new keys each of {} queries sees; give a mask",
                   {keys - past, queries});
    const Val own = positions(call.g, queries, 0, 2) + number(call.g, keys - queries);
    addToBias(select(positions(call.g, scores.dim(3)) <= own, zero, -INFINITY));
  }
  const Val biased =
      bias.defined() ? expectShape(scores + bias, scores.shape(), "the sum with the mask") : scores;
  return {cast(mergeHeads(matmul(softmax(biased, {3}), promoted(value))), value.dtype()), biased};
}

// `project` multiplies the input by some columns of the merged weight. Each part has a product of its own,
// whose epilogue can then split the heads.
Outputs selfAttention(Call& call, const std::function<Val(Expr first, Expr count)>& project, int maskIndex,
                      int pastIndex, Val bias) {
  refuseFlag(call, "do_rotary");
  refuseFlag(call, "past_present_share_buffer");
  call.ignore("rotary_embedding_dim");
  const Expr columns = call.input(1, 2).dim(1);
  const Exprs widths =
      call.has("qkv_hidden_sizes") ? toShape(call.intsFrom("qkv_hidden_sizes", 3, 1)) : Exprs(3, columns / 3);
  call.g.require(eq(widths[0] + widths[1] + widths[2], columns), "{} columns do not split into Q, K and V",
                 {columns});
  Vals parts;
  for (Expr first = 0; const Expr width : widths) {
    Val part = project(first, width);
    if (call.has(2))
      part = part + sliceAxis(expectShape(call.input(2), {columns}, "the bias"), 0, first, width);
    parts.push_back(splitHeads(part, call.positive("num_heads")));
    first = first + width;
  }
  Expr past = 0;
  if (call.has(pastIndex)) {
    const Val both = call.input(pastIndex, 5);
    call.g.require(eq(both.dim(0), 2), "the past must hold keys and values, but has {} parts", {both.dim(0)});
    past = both.dim(3);
    for (const int i : {0, 1}) parts[i + 1] = concat({pick(both, 0, i), parts[i + 1]}, 2);
  }
  return Vals{attend(call, parts[0], parts[1], parts[2], past, maskIndex, bias).y,
              call.wants(1) ? stack({parts[1], parts[2]}, 0) : Val()};
}

Outputs attention(Call& call) {
  const auto project = [&](Expr first, Expr count) {
    return matmul(call.input(0, 3), sliceAxis(call.input(1), 1, first, count));
  };
  return selfAttention(call, project, 3, 4, call.has(5) ? call.input(5, 4) : Val());
}

Outputs quantizedAttention(Call& call) {
  const auto project = [&](Expr first, Expr count) {
    const auto part = [&](Val x) {
      return !x.defined() || x->type.size() == 1 ? x : sliceAxis(x, x.rank() - 1, first, count);
    };
    return realProduct({call.input(0, 3), call.scalar(3), call.has(6) ? call.scalar(6) : Val()},
                       {part(call.input(1)), part(call.input(4)), part(call.optional(7))});
  };
  return selfAttention(call, project, 5, 8, {});
}

// Q, K and V, each of which may be [batch, time, hidden], have its heads split, or be packed with the one
// before.
Vals operandsOfMultiHead(Call& call) {
  const int64_t heads = call.positive("num_heads");
  Vals parts;
  Expr biasAt = 0;
  const auto add = [&](Val x, bool takesBias) {
    const Expr width = x.dim(1) * x.dim(3);
    if (takesBias && call.has(3)) {
      const Val bias = call.input(3, 1);
      call.g.require(biasAt + width <= bias.dim(0), "a bias of {} is too short", {bias.dim(0)});
      x = x + reshape(sliceAxis(bias, 0, biasAt, width), {x.dim(1), 1, x.dim(3)});
    }
    biasAt = biasAt + width;
    parts.push_back(x);
  };
  for (int index = 0; parts.size() < 3; ++index) {
    const Val x = call.inputOfRank(index, 3, 5);
    if (x.rank() < 5) {
      add(x.rank() == 3 ? splitHeads(x, heads) : x, x.rank() == 3);
      continue;
    }
    const Val packed = expectShape(x, withDim(x.shape(), 3, 3 - std::ssize(parts)), "a packed input");
    for (int i = 0; parts.size() < 3; ++i) add(moveAxis(pick(packed, 3, i), 2, 1), true);
  }
  return parts;
}

Outputs multiHeadAttention(Call& call) {
  Vals parts = operandsOfMultiHead(call);
  Expr past = 0;
  if (call.has(6)) {
    past = call.input(6, 4).dim(2);
    for (const int i : {1, 2}) parts[i] = concat({call.input(5 + i, 4), parts[i]}, 2);
  }
  const Attended result =
      attend(call, parts[0], parts[1], parts[2], past, 4, call.has(5) ? call.input(5, 4) : Val());
  return Vals{result.y, parts[1], parts[2], cast(result.scores, result.y.dtype())};
}

// The tables are the inputs at `first` and after it.
Val rotatedAt(Call& call, Val x, Val places, int first, bool interleaved) {
  const Val cosines = take(call.input(first, 2), places, 0);
  const Val sines =
      take(expectShape(call.input(first + 1), call.input(first).shape(), "sin_cache"), places, 0);
  return cast(rotateHeads(promoted(x), cosines, sines, interleaved), x.dtype());
}

Outputs rotaryEmbedding(Call& call) {
  refuseFlag(call, "is_packed_batching");
  if (call.real("scale", 1) != 1) fail("a scale other than 1 is not supported");
  const Val given = call.inputOfRank(0, 3, 4);
  const Expr turned = 2 * call.input(2, 2).dim(1);
  const int64_t stated = call.integer("rotary_embedding_dim", 0);
  if (stated != 0)
    call.g.require(eq(turned, stated), "the caches turn {} elements, not {}", {turned, stated});
  const Expr heads =
      call.integer("num_heads", 0) != 0 ? call.positive("num_heads") : given.dim(2) / max(turned, 1);
  const Val x = given.rank() == 3 ? splitHeads(given, heads) : given;
  const Val ids = call.inputOfRank(1, 0, 2);
  const Val places =
      ids.rank() == 2 ? ids : unsqueeze(positions(call.g, x.dim(2)) + cast(call.scalar(1), DType::I64), 0);
  const Val y = rotatedAt(call, x, places, 2, call.flag("interleaved"));
  return given.rank() == 3 ? mergeHeads(y) : y;
}

// Each row of the batch has its own length, and its new keys go after its own past.
class GroupedQuery {
 public:
  explicit GroupedQuery(Call& call)
      : call_(call),
        g_(call.g),
        heads_(call.positive("num_heads")),
        keyHeads_(call.positive("kv_num_heads")) {
    refuseFlag(call, "sliding_window_cache");
    refuseFlag(call, "qk_output");
    call.choice("k_quant_type", {"NONE"});
    call.choice("v_quant_type", {"NONE"});
    const Val input = call.input(0, 3);
    steps_ = input.dim(1);
    const Expr total = call.countIn(call.input(6));
    pastRoom_ = call.has(3) ? call.input(3, 4).dim(2) : 0;
    room_ = abbreviated(max(total, pastRoom_));
    length_ = cast(reshape(call.input(5), {input.dim(0), 1}), DType::I64) + 1;
    isFirstPrompt_ = eq(total, steps_);
    // A prompt may be padded on the right, and has no past.
    past_ = max(length_ - number(g_, steps_), 0) * number(g_, select(isFirstPrompt_, 0, 1));
    places_ = past_ + positions(g_, steps_);
  }

  Vals run() {
    const Vals parts = operands();
    const Val query = promoted(prepared(parts[0], 14, "q_norm_epsilon"));
    const Val keys = appended(3, prepared(parts[1], 15, "k_norm_epsilon"));
    const Val values = appended(4, parts[2]);
    // The heads of a group become more rows of one product, so that no key is copied for each.
    const auto product = [&](Val rows, Val shared) {
      const Val grouped = reshape(rows, {rows.dim(0), keyHeads_, heads_ / keyHeads_ * steps_, rows.dim(3)});
      return reshape(matmul(grouped, promoted(shared)), withDim(rows.shape(), 3, shared.dim(3)));
    };
    const Val scores = scaledByAttribute(call_, product(query, swapLastAxes(keys)), query);
    const Val y = product(weightsOf(softCapped(scores, call_.real("softcap", 0))), values);
    return {cast(mergeHeads(y), parts[0].dtype()), keys, values};
  }

 private:
  Vals operands() const {
    if (heads_ % keyHeads_ != 0) fail("{} query heads cannot share {} key heads", heads_, keyHeads_);
    if (!call_.has(1))
      return splitInto(splitHeads(call_.input(0), heads_ + 2 * keyHeads_), 1, {heads_, keyHeads_, keyHeads_});
    const auto ofSteps = [&](int index) {
      const Val x = call_.input(index, 3);
      return splitHeads(expectShape(x, withDim(call_.input(0).shape(), 2, x.dim(2)), "a key or a value"),
                        keyHeads_);
    };
    return {splitHeads(call_.input(0), heads_), ofSteps(1), ofSteps(2)};
  }

  Val prepared(Val x, int gain, std::string_view epsilonName) const {
    const double epsilon = call_.real(epsilonName, call_.real("qk_norm_epsilon", 1e-6F));
    if (call_.has(gain)) x = normalize(x, {3}, epsilon, false) * call_.input(gain, 1);
    const bool interleaved = call_.flag("rotary_interleaved");
    if (call_.flag("do_rotary")) return rotatedAt(call_, x, rotaryPlaces(), 7, interleaved);
    for (const int unused : {7, 8, 9}) call_.item(unused);
    return x;
  }

  // On a first prompt, every row counts on from the first of `position_ids`, and the others are not read.
  Val rotaryPlaces() const {
    if (!call_.has(9)) return places_;
    const Val ids = cast(call_.input(9, 2), DType::I64);
    const Expr batch = places_.dim(0);
    g_.require(ids->type.size() >= 1 && (isFirstPrompt_ || (eq(ids.dim(0), batch) && eq(ids.dim(1), steps_))),
               "position_ids is {} by {}, but there are {} rows of {} steps",
               {ids.dim(0), ids.dim(1), batch, steps_});
    const Val counted = slice(ids, {0, 0}, {1, 1}, {1, 1}) + positions(g_, steps_);
    const Val given = pad(ids, g_.scalar(DType::I64, 0), {0, 0}, {batch - ids.dim(0), steps_ - ids.dim(1)});
    return select(number(g_, select(isFirstPrompt_, 1, 0)) > 0, counted, given);
  }

  // The cache at input `index`, with `fresh` after each row's past and zeros after that.
  Val appended(int index, Val fresh) const {
    const Val past = alongAxis(past_, 0, 4);
    const Val step = positions(g_, room_, 2, 4) - past;
    // A length that the caches cannot hold makes an index that is out of range, which fails the run.
    const Val fits = (past <= number(g_, pastRoom_)) & (alongAxis(length_, 0, 4) <= number(g_, room_));
    const Val source = select(fits, clamp(step, 0, number(g_, steps_ - 1)), number(g_, steps_));
    const Shape shape = withDim(fresh.shape(), 2, room_);
    const Val cache =
        select(step < number(g_, steps_), gather(fresh, {source}, {0, 1, kIndexed, 3}, shape), 0);
    if (!call_.has(index)) return cache;
    const Val earlier = expectShape(call_.input(index), withDim(shape, 2, pastRoom_), "a past cache");
    return select(step < 0, padAxis(earlier, 2, 0, room_ - pastRoom_), cache);
  }

  Val weightsOf(Val scores) const {
    if (call_.has(10)) {
      const Val bias = promoted(call_.input(10, 4));
      scores = expectShape(scores + padAxis(bias, 3, 0, room_ - bias.dim(3)), scores.shape(),
                           "the sum with the bias");
    }
    const Val key = positions(g_, room_);
    const Val own = unsqueeze(unsqueeze(places_, 1), 3);
    Val allowed = key < alongAxis(length_, 0, 4);
    if (call_.flag("causal", true)) allowed = allowed & (key <= own);
    // A row of padding may lie more than a window beyond the last key, and must still see one.
    if (const int64_t window = call_.integer("local_window_size", -1); window > 0)
      allowed = allowed & (min(own, alongAxis(length_, 0, 4) - 1) - key < number(g_, window));
    scores = select(allowed, scores, -INFINITY);
    if (call_.integer("smooth_softmax", 0) != 1 && !call_.has(11)) return softmax(scores, {3});
    // A sink is one more score, with no value.
    const Val sink =
        call_.has(11) ? alongAxis(promoted(call_.input(11, 1)), 1, 4) : g_.scalar(scores.dtype(), 0);
    return sliceAxis(softmax(concat({scores, broadcast(sink, withDim(scores.shape(), 3, 1))}, 3), {3}), 3, 0,
                     room_);
  }

  Call& call_;
  GraphBuilder& g_;
  int64_t heads_, keyHeads_;
  Expr steps_, pastRoom_, room_, isFirstPrompt_;
  Val length_, past_;  // [batch, 1]
  Val places_;         // [batch, steps]
};

// `real` reads one of the tables or the norm's parameters, which are inputs 2 to 6, from the rows that it is
// given.
Outputs embedAndNormalize(Call& call, const std::function<Val(int index, Val stored)>& real, Val places) {
  const Val ids = call.input(0, 2);
  const auto rows = [&](int table, Val indices) {
    return real(table, take(call.input(table, 2), indices, 0));
  };
  Val total = rows(2, ids);
  total = total + rows(3, places.defined() ? places : positions(call.g, ids.dim(1)));
  if (call.has(1)) total = total + rows(4, expectShape(call.input(1), ids.shape(), "segment_ids"));
  const Val scaled = normalize(total, {2}, call.real("epsilon", 1e-12F)) * real(5, call.input(5, 1));
  const Val y = scaled + real(6, call.input(6, 1));
  call.ignore("mask_index_type");
  const Val lengths = call.has(7) ? squeeze(sum(cast(eq(call.input(7, 2), 1), DType::I32), {1}), {1})
                                  : filled(call.g, DType::I32, {ids.dim(0)}, 0);
  return Vals{y, lengths, total};
}

Outputs embedLayerNorm(Call& call) {
  return embedAndNormalize(
      call, [](int, Val stored) { return stored; }, call.has(8) ? call.input(8, 2) : Val());
}

Outputs quantizedEmbedLayerNorm(Call& call) {
  const auto real = [&](int index, Val stored) {
    const Val scale = call.scalar(index + 6);
    return dequantized(stored, scale, call.scalar(index + 11));
  };
  return embedAndNormalize(call, real, {});
}

}  // namespace

OnnxOps microsoftAttentionOps() {
  constexpr std::string_view kPlain = "No rotary embedding inside it, and no shared buffer for the past.";
  return {
      {"com.microsoft.Attention", 1, attention, kPlain},
      {"com.microsoft.EmbedLayerNormalization", 1, embedLayerNorm},
      {"com.microsoft.GroupQueryAttention", 1, [](Call& call) { return GroupedQuery(call).run(); },
       "No quantized or sliding cache, and no `query_seqlens`."},
      {"com.microsoft.MultiHeadAttention", 1, multiHeadAttention,
       "No shared buffer for the past. `unidirectional` needs one query, or one for each new key."},
      {"com.microsoft.QAttention", 1, quantizedAttention, kPlain},
      {"com.microsoft.QEmbedLayerNormalization", 1, quantizedEmbedLayerNorm},
      {"com.microsoft.RotaryEmbedding", 1, rotaryEmbedding},
  };
}

}  // namespace kiln::frontend
