// The core ops, as functions that check their operands and append nodes. Every ONNX op is built from these.
//
// Axes are never negative. Each function's comment gives the op's name and attributes where they differ from
// the function's own name and parameters; flags are stored as integers.
#pragma once

#include "lib/graph/builder.h"
#include "lib/graph/op.h"
#include "lib/graph/window.h"

namespace kiln::ops {

// ---- Elementwise. Operands have one dtype and broadcast as in NumPy. Narrow floats compute in F32.

/// The op named for `op` (see nameOf). Unlike the expressions of the same name: Min and Max propagate NaN;
/// integers wrap, and dividing by zero gives zero; Mod is C's remainder, for floats too; a shift by the
/// type's width or more shifts everything out. The functions from Sqrt to Pow take floats only.
Val elementwise(Op op, Vals operands);

/// "cast" {to, saturate}. Floats become integers by truncation, clamped to I64 or U64 (NaN gives 0) and then
/// wrapped. `saturate` matters to narrow floats only: see encodeNarrowFloat.
Val cast(Val x, DType to, bool saturate = false);
/// "bitcast" {to}, between types of equal width.
Val bitcast(Val x, DType to);

/// A Val, or a number that takes the dtype of the Val that it meets.
struct Operand {
  Operand(Val val) : val(val) {}
  Operand(double number) : number(number) {}
  Val val;
  double number = 0;
};
Val binary(Op op, Operand a, Operand b);
Val select(Val condition, Operand ifTrue, Operand ifFalse);

inline Val operator+(Operand a, Operand b) { return binary(Op::Add, a, b); }
inline Val operator-(Operand a, Operand b) { return binary(Op::Sub, a, b); }
inline Val operator*(Operand a, Operand b) { return binary(Op::Mul, a, b); }
inline Val operator/(Operand a, Operand b) { return binary(Op::Div, a, b); }
inline Val operator%(Operand a, Operand b) { return binary(Op::Mod, a, b); }
inline Val operator<(Operand a, Operand b) { return binary(Op::Lt, a, b); }
inline Val operator<=(Operand a, Operand b) { return binary(Op::Le, a, b); }
inline Val operator>(Operand a, Operand b) { return binary(Op::Lt, b, a); }
inline Val operator>=(Operand a, Operand b) { return binary(Op::Le, b, a); }
inline Val operator&(Operand a, Operand b) { return binary(Op::And, a, b); }
inline Val operator|(Operand a, Operand b) { return binary(Op::Or, a, b); }
inline Val operator^(Operand a, Operand b) { return binary(Op::Xor, a, b); }
inline Val eq(Operand a, Operand b) { return binary(Op::Eq, a, b); }
inline Val min(Operand a, Operand b) { return binary(Op::Min, a, b); }
inline Val max(Operand a, Operand b) { return binary(Op::Max, a, b); }
inline Val pow(Operand a, Operand b) { return binary(Op::Pow, a, b); }
inline Val operator-(Val x) { return elementwise(Op::Neg, {x}); }
inline Val operator!(Val x) { return elementwise(Op::Not, {x}); }
inline Val abs(Val x) { return elementwise(Op::Abs, {x}); }
inline Val sqrt(Val x) { return elementwise(Op::Sqrt, {x}); }
inline Val floor(Val x) { return elementwise(Op::Floor, {x}); }
inline Val ceil(Val x) { return elementwise(Op::Ceil, {x}); }
inline Val round(Val x) { return elementwise(Op::Round, {x}); }
inline Val exp(Val x) { return elementwise(Op::Exp, {x}); }
inline Val log(Val x) { return elementwise(Op::Log, {x}); }
inline Val sin(Val x) { return elementwise(Op::Sin, {x}); }
inline Val cos(Val x) { return elementwise(Op::Cos, {x}); }
inline Val atan(Val x) { return elementwise(Op::Atan, {x}); }
inline Val tanh(Val x) { return elementwise(Op::Tanh, {x}); }
inline Val erf(Val x) { return elementwise(Op::Erf, {x}); }

/// The shape that `a` and `b` broadcast to, guarded where their sizes are not known to agree.
Shape broadcastShapes(GraphBuilder& g, const Shape& a, const Shape& b);

// ---- Movement. A function that would change nothing returns its operand.

/// The identity, stored with its axes in `order`. Layout passes add these.
Val copy(Val x, Ints order = {});
Val reshape(Val x, Shape shape);
/// Output axis i is input axis perm[i].
Val transpose(Val x, Ints perm);
/// "slice" {starts, steps, shape}: output index i reads starts + i * steps, which must be in range.
Val slice(Val x, Exprs starts, Exprs steps, Shape shape);
/// A slice whose steps are 1.
Val box(Val x, Exprs starts, Shape shape);
/// The `size` elements from `start` along one axis.
Val sliceAxis(Val x, int64_t axis, Expr start, Expr size);
/// Aligned at the last axis. A dim of `x` that is not known to equal the one in `shape` may be 1 at run time.
Val broadcast(Val x, Shape shape);
/// Each element `factors[axis]` times over along each axis: upsampling to the nearest neighbour.
Val repeat(Val x, Ints factors);
/// "pad" {before, shape}: x lands at offset `before`, amid the one-element `fill`. Negative amounts crop.
Val pad(Val x, Val fill, Exprs before, const Exprs& after);
/// "overlay" {starts}: a copy of `data` with `patch` in place of the elements from `starts`, which it must
/// have.
Val overlay(Val data, Val patch, Exprs starts);
Val concat(const Vals& parts, int64_t axis);

/// In `from`: this axis of the data takes its index from the next of the index tensors.
constexpr int64_t kIndexed = -1;
/// "gather" {from, shape}; inputs: data, indices. Output element i reads, along data axis a, i[from[a]] or
/// the value of an index tensor at i. Index tensors are integers and broadcast to `shape` like elementwise
/// operands (by static 1s). A negative index counts from the end; one out of range fails the run.
Val gather(Val data, const Vals& indices, Ints from, Shape shape);
/// NumPy's take: replaces `axis` of the data with the axes of `indices`.
Val take(Val data, Val indices, int64_t axis);
/// "scatter" {from, reducer}; inputs: data, updates, indices. A copy of the data, changed in row-major order
/// of the updates at the places that `gather` would read. With no reducer ("none") an update replaces.
Val scatter(Val data, Val updates, const Vals& indices, Ints from, std::optional<Reducer> reducer = {});

// ---- Rows. `axes` ascend, and reduced axes stay, with extent 1.

/// "reduce" {axes, reducer}. On Bool, Max is "any" and Min is "all".
Val reduce(Val x, Ints axes, Reducer reducer);
/// A sum, divided. Narrow floats are summed in F32.
Val mean(Val x, const Ints& axes);
/// "arg_reduce" {axes, reducer, last}: the I64 position of the first (or last) Max or Min. NaN wins.
Val argReduce(Val x, int64_t axis, Reducer reducer, bool last);
Val softmax(Val x, Ints axes, bool log = false);
/// (x - mean) / sqrt(variance + epsilon), or without `center`, x / sqrt(mean of squares + epsilon).
Val normalize(Val x, Ints axes, double epsilon, bool center = true);
/// The mean and the biased variance, in computeType of x's dtype. On a GPU, a scheduled node may get
/// "members": so many neighbouring channels then share theirs.
std::pair<Val, Val> moments(Val x, Ints axes);

/// "cumulate" {axis, reducer, exclusive, reverse}: running sums, products or extremes.
Val cumulate(Val x, int64_t axis, Reducer reducer, bool exclusive = false, bool reverse = false);
/// "arg_sort" {axis, count, descending}: the I64 positions of the first `count` elements in sorted order.
/// Equal elements keep their order; NaN counts as the largest.
Val argSort(Val x, int64_t axis, Expr count, bool descending);
/// "suppress": greedy non-maximum suppression. `boxes` is [..., n, 4], best first, each as (low0, low1,
/// high0, high1). A box is kept if it is a `candidate` [..., n] and its intersection over union with each
/// kept box before it is at most the one-element `threshold`. Returns Bool [..., n].
Val suppress(Val boxes, Val candidates, Val threshold);

// ---- Contractions. Operands have one dtype; narrow floats accumulate in F32.

/// x is [N, C, spatial...] and weight [O, C / groups, filter...]. The window covers the spatial axes.
Val conv(Val x, Val weight, const Window& window, int64_t groups = 1);
/// "conv_transpose". weight is [C, O / groups, filter...].
/// Input i adds to output i * stride + t * dilation - pad.
Val convTranspose(Val x, Val weight, const Window& window, int64_t groups = 1);
/// "pool" {window, reducer}. The window covers every axis, so a window over channels (LRN) is a pool too.
Val pool(Val x, const Window& window, Reducer reducer);
/// `box` of the result of a conv or a pool, as a smaller node of the same kind on a slice of the input. A
/// conv's box has all of its channels.
Val cropped(GraphBuilder& g, const Node& node, const Box& box);
/// [..., M, K] x [..., K, N]. The node's operands have equal rank, and leading dims that are equal or 1.
Val matmul(Val a, Val b);
/// "attention" {scale}: matmul(softmax(matmul(query, keys) * scale + bias), values), on operands that are
/// aligned as a matmul node's are. The bias is optional, and broadcasts to the scores. A node may also
/// have "lookahead": how far past its own position the bias lets a query see.
Val attention(Val query, Val keys, Val values, double scale, Val bias = {});

// ---- Shapes that depend on data, and control flow. "defines" lists the symbols that a node sets.

/// "read_dim" {symbol}: a new symbol holding the value of a one-element integer tensor, guarded to `range`.
Expr readDim(Val x, std::string name, Range range, int64_t typical);

/// "draw" {symbol}: an I64 scalar of kDrawnBits random bits, which are new each time that a run comes by.
Val draw(GraphBuilder& g);
constexpr int kDrawnBits = 56;

/// "if" {shapes, defines}; inputs: a one-element Bool, then the `captures`, which are each region's
/// parameters. Results must agree in dtype and rank. Where their sizes differ, the output gets a new symbol.
Vals ifElse(Val condition, const Vals& captures, Graph then, Graph otherwise);

/// "loop" {iteration, limit, carried, conditional, shapes, defines}; inputs: `carried`, then `captures`.
///
/// The symbol `iteration` counts from 0 while it is below `limit` and, if `conditional`, while the first
/// carried value (a one-element Bool) is true. The body's parameters are the carried values and the captures.
/// A carried parameter's dim that differs from the initial value's is a symbol of its own, which follows the
/// value from trip to trip. The body returns the next carried values and then any values to stack.
/// The outputs are the last carried values and the stacks, [trips, ...].
Vals loop(GraphBuilder& g, Expr iteration, Expr limit, bool conditional, const Vals& carried,
          const Vals& captures, Graph body);

}  // namespace kiln::ops
