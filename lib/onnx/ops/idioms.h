// Short phrases in the core ops that many ONNX ops use. Axes count from the front.
#pragma once

#include "lib/graph/ops.h"

namespace kiln::frontend {

using namespace ops;  // NOLINT(google-build-using-namespace): the ops are written as formulas.

/// first, first + 1... end - 1.
Ints axesBetween(int64_t first, int64_t end);
/// The dims from `first` to before `end`, by default to the last.
Shape dimsOf(Val x, int64_t first, std::optional<int64_t> end = {});
/// `x`, guarded to have `shape` and typed with it. `what` names it in the message.
Val expectShape(Val x, const Shape& shape, const std::string& what);
Val unsqueeze(Val x, int64_t axis);
/// Drops axes whose extent must be 1.
Val squeeze(Val x, const Ints& axes);
/// Replaces one axis by several, or several by one.
Val splitAxis(Val x, int64_t axis, const Shape& parts);
Val mergeAxes(Val x, int64_t first, int64_t end);
Val moveAxis(Val x, int64_t from, int64_t to);
Val swapLastAxes(Val x);
/// The slice at one position, without that axis.
Val pick(Val x, int64_t axis, Expr position);
Val reversed(Val x, int64_t axis);
/// Joins along a new axis.
Val stack(Vals parts, int64_t axis);
/// Pads one axis with a number. Negative amounts crop.
Val padAxis(Val x, int64_t axis, Expr before, Expr after, double fill = 0);

/// `vector`, shaped to broadcast along `axis` of a tensor of `rank`.
Val alongAxis(Val vector, int64_t axis, int64_t rank);
/// The numbers below `count`, shaped likewise.
Val positions(GraphBuilder& g, Expr count, int64_t axis = 0, int64_t rank = 1, DType dtype = DType::I64);
/// A size as a tensor of rank 0.
Val number(GraphBuilder& g, Expr size, DType dtype = DType::I64);
Val filled(GraphBuilder& g, DType dtype, const Shape& shape, double value);

/// Narrow floats as F32, so that a formula of several ops rounds once.
inline Val promoted(Val x) { return x.defined() && isNarrowFloat(x.dtype()) ? cast(x, DType::F32) : x; }
inline Val clamp(Val x, Operand low, Operand high) { return min(max(x, low), high); }
inline Val sum(Val x, Ints axes) { return reduce(x, std::move(axes), Reducer::Sum); }
inline Val isNan(Val x) { return !eq(x, x); }
/// The remainder that has the sign of the divisor.
Val floorMod(Val a, Val b);
/// Whole floats as integers, clamped to the type's range.
Val saturated(Val x, DType to);
/// log(1 + x), accurate for small x too.
Val logOnePlus(Val x);
/// NumPy's take_along_axis.
Val takeAlong(Val data, Val indices, int64_t axis);

/// What `formula` builds. The caller vouches that it is continuous and grows no faster than its operands,
/// though it may compare, round or divide on the way.
Val continuous(GraphBuilder& g, const std::function<Val()>& formula);

}  // namespace kiln::frontend
