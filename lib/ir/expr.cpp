// Building expressions: literal typing, and the rewrites that are not Index arithmetic.
#include "lib/ir/expr.h"

#include <algorithm>
#include <cmath>

#include "lib/ir/index_algebra.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

using algebra::intern;
using algebra::provablyAtMost;

bool isLiteral(Expr e) { return e.isConst() && (e->dtype == DType::Index || e->dtype == DType::F64); }

// Gives literals the type of the other operands, from `first` on, and returns that type.
DType unify(Op op, Exprs& args, size_t first) {
  const auto typed = std::find_if_not(args.begin() + first, args.end(), isLiteral);
  DType dtype = typed != args.end() ? (*typed)->dtype : args[first]->dtype;
  for (size_t i = first; i < args.size() && typed == args.end(); ++i) {
    if (args[i]->dtype == DType::F64) dtype = DType::F64;
  }
  for (size_t i = first; i < args.size(); ++i) {
    if (isLiteral(args[i])) args[i] = cast(dtype, args[i]);
    if (args[i]->dtype != dtype || (isNarrowFloat(dtype) && op != Op::Select)) {
      bug("{} of {} and {}", nameOf(op), nameOf(dtype), nameOf(args[i]->dtype));
    }
  }
  return dtype;
}

Expr applyToIndices(Op op, const Exprs& args) {
  const Expr a = args[0];
  const Expr b = args.back();
  switch (op) {
    case Op::Add: return algebra::add(a, b);
    case Op::Sub: return algebra::add(a, algebra::multiply(b, -1));
    case Op::Neg: return algebra::multiply(a, -1);
    case Op::Abs: return max(a, -a);
    case Op::Mul: return algebra::multiply(a, b);
    case Op::Fma: return a * args[1] + b;
    case Op::Div: return algebra::divide(a, b);
    case Op::Mod: return algebra::modulo(a, b);
    case Op::Le: return algebra::atMost(a, b);
    case Op::Lt: return algebra::atMost(a + 1, b);
    case Op::Min:
    case Op::Max: return algebra::extreme(op, a, b);
    case Op::Eq:
      if (a == b) return true;
      if (provablyAtMost(a + 1, b) || provablyAtMost(b + 1, a)) return false;
      return intern(op, DType::Bool, args);
    default: return intern(op, DType::Index, args);
  }
}

Expr applyToBools(Op op, const Exprs& args) {
  const Expr a = args[0];
  const Expr b = args.back();
  if (op == Op::Not && a.isConst()) return a.value() == 0;
  if (op == Op::Not && a->op == Op::Not) return a->args[0];
  if (op == Op::And || op == Op::Or) {
    const Expr neutral = op == Op::And;
    if (a == b || b == neutral) return a;
    if (a == neutral || b.isConst()) return b;
    if (a.isConst()) return a;
  }
  return intern(op, DType::Bool, args);
}

// Only what holds for every value, NaN and signed zeros included.
Expr applyToNumbers(Op op, DType dtype, const Exprs& args) {
  const Expr a = args[0];
  const Expr b = args.back();
  const auto is = [&](Expr e, double value) { return e.isConst() && e == constant(dtype, value); };
  if ((op == Op::Mul || op == Op::Div) && is(b, 1)) return a;
  if (op == Op::Mul && is(a, 1)) return b;
  if (op == Op::Eq && a == b && (!isFloat(dtype) || a.isConst())) return !std::isnan(a->floatValue);
  const bool compares = op == Op::Eq || op == Op::Lt || op == Op::Le;
  return intern(op, compares ? DType::Bool : dtype, args);
}

// Whether this is x < 0 ? x * slope : x with a slope between 0 and 1, and so the larger of the two.
bool isLeak(Expr condition, Expr scaled, Expr x) {
  if (!isFloat(x->dtype) || scaled->op != Op::Mul || scaled->args[0] != x) return false;
  const Expr slope = scaled->args[1];
  return slope.isConst() && slope->floatValue > 0 && slope->floatValue < 1 && condition == (x < 0);
}

// Estimates do their arithmetic on sizes, so most operands are plain numbers, which need no algebra.
bool areSmallSizes(Expr a, Expr b) {
  const auto isSmall = [](Expr e) {
    return e->op == Op::Const && e->dtype == DType::Index && e->intValue >= 0 && e->intValue <= INT32_MAX;
  };
  return isSmall(a) && isSmall(b);
}

}  // namespace

bool Expr::isConst() const { return node_->op == Op::Const; }

std::optional<int64_t> Expr::asInt() const {
  return isConst() && !isFloat(node_->dtype) ? std::optional(node_->intValue) : std::nullopt;
}

int64_t Expr::value() const {
  if (!asInt()) bug("{} is not an integer constant", toString(*this));
  return node_->intValue;
}

Expr constant(DType dtype, double value) {
  return isFloat(dtype) ? Expr::floatConst(dtype, value) : Expr::intConst(dtype, static_cast<int64_t>(value));
}

Expr apply(Op op, Exprs args) {
  if (op == Op::Select) {
    KILN_CHECK(args[0]->dtype == DType::Bool);
    const DType dtype = unify(op, args, 1);
    if (args[0].isConst()) return args[0].value() != 0 ? args[1] : args[2];
    if (isLeak(args[0], args[1], args[2])) return max(args[1], args[2]);
    return args[1] == args[2] ? args[1] : intern(op, dtype, args);
  }
  const DType dtype = unify(op, args, 0);
  if (op == Op::Pack) return args.size() == 1 ? args[0] : intern(op, dtype, args);
  if (dtype == DType::Index) return applyToIndices(op, args);
  return dtype == DType::Bool ? applyToBools(op, args) : applyToNumbers(op, dtype, args);
}

Expr cast(DType dtype, Expr x) {
  if (x->dtype == dtype) return x;
  if (x.isConst() && !isNarrowFloat(dtype)) {
    if (!isFloat(x->dtype) && !isFloat(dtype)) return Expr::intConst(dtype, x.value());
    if (isFloat(x->dtype) && dtype == DType::Bool) return x->floatValue != 0;
    if (isFloat(x->dtype) && (isFloat(dtype) || std::fabs(x->floatValue) < 0x1p63))
      return constant(dtype, x->floatValue);
    if (!isFloat(x->dtype) && x->dtype != DType::U64) return constant(dtype, static_cast<double>(x.value()));
  }
  // Going through I64 loses nothing of an index, and dropping it lets the simplifier see through iota.
  if (x->op == Op::Cast && x->dtype == DType::I64 && x->args[0]->dtype == DType::Index)
    return cast(dtype, x->args[0]);
  if (x->op == Op::Cast && x->dtype == DType::F32 && isNarrowFloat(dtype) && x->args[0]->dtype == dtype)
    return x->args[0];
  return intern(Op::Cast, dtype, {x});
}

Expr bitcast(DType dtype, Expr x) {
  KILN_CHECK(bytesOf(dtype) == bytesOf(x->dtype));
  if (x->op == Op::Bitcast) x = x->args[0];
  return x->dtype == dtype ? x : intern(Op::Bitcast, dtype, {x});
}

Expr pack(Exprs scalars) {
  const DType dtype = scalars[0]->dtype;
  if (isNarrowFloat(dtype) && scalars.size() > 1) return intern(Op::Pack, dtype, std::move(scalars));
  return scalars.size() == 1 ? scalars[0] : apply(Op::Pack, std::move(scalars));
}

Expr extract(Expr vector, int lane) {
  if (vector->lanes == 1) return vector;
  if (vector->op == Op::Lane) return lane;
  if (vector->op == Op::Pack) return vector->args[lane];
  return intern(Op::Extract, vector->dtype, {vector}, lane);
}

Expr rotate(Expr vector, int by) {
  return vector->lanes == 1 ? vector : intern(Op::Rotate, vector->dtype, {vector}, by);
}

Expr anyLane(Expr condition) {
  Expr any = false;
  for (int lane = 0; lane < condition->lanes; ++lane) any = any || extract(condition, lane);
  return any;
}

Expr withArgs(Expr e, Exprs args) {
  if (args == e->args) return e;
  switch (e->op) {
    case Op::Cast: return cast(e->dtype, args[0]);
    case Op::Bitcast: return bitcast(e->dtype, args[0]);
    case Op::Pack: return pack(std::move(args));
    case Op::Extract: return extract(args[0], static_cast<int>(e->intValue));
    case Op::Rotate: return rotate(args[0], static_cast<int>(e->intValue));
    default: return apply(e->op, std::move(args));
  }
}

Expr operator+(Expr a, Expr b) {
  return areSmallSizes(a, b) ? a->intValue + b->intValue : apply(Op::Add, {a, b});
}
Expr operator-(Expr a, Expr b) {
  return areSmallSizes(a, b) ? a->intValue - b->intValue : apply(Op::Sub, {a, b});
}
Expr operator*(Expr a, Expr b) {
  return areSmallSizes(a, b) ? a->intValue * b->intValue : apply(Op::Mul, {a, b});
}
Expr operator/(Expr a, Expr b) {
  return areSmallSizes(a, b) ? algebra::floorDiv(a->intValue, b->intValue) : apply(Op::Div, {a, b});
}
Expr operator%(Expr a, Expr b) {
  return areSmallSizes(a, b) ? algebra::floorMod(a->intValue, b->intValue) : apply(Op::Mod, {a, b});
}
Expr operator-(Expr a) { return apply(Op::Neg, {a}); }
Expr operator<(Expr a, Expr b) { return apply(Op::Lt, {a, b}); }
Expr operator<=(Expr a, Expr b) { return apply(Op::Le, {a, b}); }
Expr operator>(Expr a, Expr b) { return apply(Op::Lt, {b, a}); }
Expr operator>=(Expr a, Expr b) { return apply(Op::Le, {b, a}); }
Expr operator!(Expr a) { return apply(Op::Not, {a}); }
Expr operator&&(Expr a, Expr b) { return a & b; }
Expr operator||(Expr a, Expr b) { return a | b; }
Expr operator&(Expr a, Expr b) { return apply(Op::And, {a, b}); }
Expr operator|(Expr a, Expr b) { return apply(Op::Or, {a, b}); }
Expr operator^(Expr a, Expr b) { return apply(Op::Xor, {a, b}); }
Expr operator<<(Expr a, Expr b) { return apply(Op::Shl, {a, b}); }
Expr operator>>(Expr a, Expr b) { return apply(Op::Shr, {a, b}); }
Expr eq(Expr a, Expr b) { return apply(Op::Eq, {a, b}); }
Expr min(Expr a, Expr b) { return apply(Op::Min, {a, b}); }
Expr max(Expr a, Expr b) { return apply(Op::Max, {a, b}); }
Expr clamp(Expr x, Expr low, Expr high) { return min(high, max(low, x)); }
Expr ceilDiv(Expr a, Expr b) { return (a + b - 1) / b; }
Expr roundUp(Expr a, Expr multiple) { return ceilDiv(a, multiple) * multiple; }
Expr fma(Expr a, Expr b, Expr c) { return apply(Op::Fma, {a, b, c}); }
Expr isNan(Expr x) { return !eq(x, x); }
Expr select(Expr condition, Expr ifTrue, Expr ifFalse) {
  return apply(Op::Select, {condition, ifTrue, ifFalse});
}

}  // namespace kiln
