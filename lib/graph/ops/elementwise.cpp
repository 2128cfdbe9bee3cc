#include <algorithm>
#include <cmath>

#include "lib/graph/ops/families.h"
#include "lib/ir/conversion.h"

namespace kiln {
namespace {

constexpr Op kOps[] = {Op::Add, Op::Sub, Op::Mul,    Op::Div,  Op::Mod,   Op::Min,  Op::Max,   Op::Neg,
                       Op::Abs, Op::Eq,  Op::Lt,     Op::Le,   Op::Not,   Op::And,  Op::Or,    Op::Xor,
                       Op::Shl, Op::Shr, Op::Select, Op::Sqrt, Op::Floor, Op::Ceil, Op::Round, Op::Exp,
                       Op::Log, Op::Sin, Op::Cos,    Op::Atan, Op::Tanh,  Op::Erf,  Op::Pow};

OpName opNameOf(Op op) { return OpName::find(nameOf(op)).value(); }

int operandsOf(Op op) {
  if (op == Op::Select) return 3;
  return op == Op::Neg || op == Op::Abs || op == Op::Not || (op >= Op::Sqrt && op != Op::Pow) ? 1 : 2;
}

bool accepts(Op op, DType dtype) {
  if (op == Op::Select || op == Op::Eq) return true;
  if (op >= Op::Sqrt) return isFloat(dtype);
  if (op == Op::Shl || op == Op::Shr) return isInteger(dtype);
  if (op >= Op::Not) return !isFloat(dtype);
  return dtype != DType::Bool || op == Op::Min || op == Op::Max;
}

// Division traps on a zero divisor and on the lowest value over -1, so neither reaches it.
Expr divideIntegers(Op op, Expr a, Expr b) {
  const Expr byZero = eq(b, 0);
  const Expr byMinusOne = isSignedInt(a->dtype) ? eq(b, -1) : Expr(false);
  const Expr result = apply(op, {a, select(byZero || byMinusOne, 1, b)});
  return op == Op::Mod ? result : select(byZero, 0, select(byMinusOne, -result, result));
}

Expr shift(Op op, Expr a, Expr count) {
  const int width = bitsOf(a->dtype);
  const Expr emptied = op == Op::Shr && isSignedInt(a->dtype) ? a >> (width - 1) : constant(a->dtype, 0);
  return select(eq(count & -width, 0), apply(op, {a, count & (width - 1)}), emptied);
}

Expr compute(Op op, const Exprs& x) {
  switch (op) {
    case Op::Min: return combine(Reducer::Min, x[0], x[1]);
    case Op::Max: return combine(Reducer::Max, x[0], x[1]);
    case Op::Div:
    case Op::Mod:
      return isFloat(x[0]->dtype) ? apply(op == Op::Mod ? Op::Fmod : op, x) : divideIntegers(op, x[0], x[1]);
    case Op::Shl:
    case Op::Shr: return shift(op, x[0], x[1]);
    case Op::Abs: return isUnsignedInt(x[0]->dtype) ? x[0] : apply(op, x);
    default: return apply(op, x);
  }
}

// A norm's scale and shift are steps of Kiln's own formula, so no rounding is owed between them.
bool shiftsScaledNorm(const Node& sum, Expr scaled) {
  const Node* scaling = sum.inputs[0]->producer;
  return scaling != nullptr && scaling->marks.isNormScaling && scaled->op == Op::Mul;
}

// No rounding changes whether a number is NaN or infinite.
bool testsFiniteness(const Node& comparison, int operand) {
  return comparison.inputs[0] == comparison.inputs[1] ||
         !std::isfinite(scalarOf(comparison.inputs[1 - operand]).value_or(0));
}

Response responseTo(Op op, const Node& node, int operand) {
  switch (op) {
    case Op::Eq:
    case Op::Lt:
    case Op::Le: return testsFiniteness(node, operand) ? Response::Smooth : Response::Compares;
    case Op::Floor:
    case Op::Ceil:
    case Op::Round:
    case Op::Mod: return Response::Jumps;
    case Op::Sin:
    case Op::Cos: return Response::Magnifies;
    case Op::Sqrt:
    case Op::Log: return Response::Pole;
    case Op::Div: return operand == 1 ? Response::Pole : Response::Smooth;
    case Op::Pow: {
      const double exponent = scalarOf(node.inputs[1]).value_or(-1);
      const bool isPolynomial = exponent >= 0 && exponent == std::floor(exponent);
      return operand == 0 && !isPolynomial ? Response::Pole : Response::Smooth;
    }
    default: return Response::Smooth;
  }
}

// A factor for each channel, or an interpolation's constant weights along one axis. Any other may be a mask.
bool onlyScales(const Node& product) {
  const Shape& shape = product.output()->shape();
  return std::ranges::any_of(product.inputs, [&](const Value* factor) {
    const Expr size = factor->type.size();
    if (size == 1 || shape.size() <= 2) return size == 1;
    return size == shape[1] ||
           (factor->constant() != nullptr && std::ranges::count(factor->shape(), size) == 1);
  });
}

Outliers outliersAfter(Op op, const Node& node) {
  switch (op) {
    case Op::Add:
    case Op::Sub:
    case Op::Neg:
    case Op::Abs:
    case Op::Max: return Outliers::PassesOn;
    case Op::Mul: return onlyScales(node) ? Outliers::PassesOn : Outliers::MayDrop;
    case Op::Div: return scalarOf(node.inputs[1]).value_or(0) != 0 ? Outliers::PassesOn : Outliers::MayMake;
    case Op::Sqrt:
    case Op::Exp:
    case Op::Log:
    case Op::Pow:
    case Op::Mod: return Outliers::MayMake;
    default: return Outliers::MayDrop;
  }
}

// Floats of a few bits are as coarse as integers.
Response responseToCast(const Node& node, int /*operand*/) {
  const DType to = node.get<DType>("to");
  return isFloat(to) && bitsOf(to) >= 16 ? Response::Smooth : Response::Jumps;
}

Outliers outliersAfterCast(const Node& node) {
  const DType from = node.inputs[0]->dtype(), to = node.get<DType>("to");
  if (!isFloat(to) || from == DType::Bool) return Outliers::MayDrop;
  return isFloat(from) && bitsOf(to) >= 16 ? Outliers::PassesOn : Outliers::MayMake;
}

OpDef define(Op op) {
  return {
      .name = opNameOf(op),
      .pattern = Pattern::Elementwise,
      .operands = operandsOf(op),
      .infer = [op](const Node& node) -> Types {
        const bool compares = op == Op::Eq || op == Op::Lt || op == Op::Le;
        return {{compares ? DType::Bool : node.inputs.back()->dtype(), commonShape(node)}};
      },
      .element =
          [op](const Node& node, Operands& in, const Exprs& index) {
            Exprs operands;
            for (int i = 0; i < std::ssize(node.inputs); ++i) {
              operands.push_back(in.load(i, broadcastIndex(index, node.inputs[i]->shape())));
            }
            if (op == Op::Add && shiftsScaledNorm(node, operands[0]))
              return fma(operands[0]->args[0], operands[0]->args[1], operands[1]);
            const DType dtype = node.output()->dtype();
            const Expr result = compute(op, operands);
            return isInteger(dtype) ? convert(result, dtype) : result;
          },
      .response = std::bind_front(responseTo, op),
      .outliers = std::bind_front(outliersAfter, op),
      .expression = op,
      .absorbsConstants = op == Op::Mul || op == Op::Div || op == Op::Min || op == Op::Max,
  };
}

Types inferConverted(const Node& node) { return {{node.get<DType>("to"), node.inputs[0]->shape()}}; }

Expr castElement(const Node& node, Operands& in, const Exprs& index) {
  return convert(in.load(0, index), node.get<DType>("to"), node.flag("saturate"));
}

Expr bitcastElement(const Node& node, Operands& in, const Exprs& index) {
  const DType to = node.get<DType>("to");
  const Expr stored = toStorage(in.load(0, index), node.inputs[0]->dtype());
  return fromStorage(bitcast(storageType(to), stored), to);
}

Expr copyElement(const Node&, Operands& in, const Exprs& index) { return in.load(0, index); }

// Whether `size` is the result of broadcasting with `part` already.
bool includes(Expr size, Expr part) {
  if (size == part || part == 1 || (part->op == Op::Max && part->args == Exprs{size, 0})) return true;
  if (size->definition.defined()) size = size->definition;
  const bool isBroadcast = size->op == Op::Select && size->args[0] == eq(size->args[2], 1);
  return isBroadcast && (includes(size->args[1], part) || includes(size->args[2], part));
}

// Whether x is 1 only where y is, so that x is what they broadcast to.
bool decides(Expr x, Expr y) {
  return eq(x, 1) == false || (x->op == Op::Var && substitute(y, {{x, 1}}) == 1);
}

Val materialize(const ops::Operand& operand, Val like) {
  return operand.val.defined() ? operand.val : like.builder().scalar(like.dtype(), operand.number);
}

}  // namespace

Shape commonShape(const Node& node) {
  Shape shape;
  for (const Value* input : node.inputs) {
    if (input->rank() > std::ssize(shape)) shape.insert(shape.begin(), input->rank() - shape.size(), 1);
    auto dim = shape.end() - input->rank();
    for (const Expr own : input->shape()) {
      if (*dim == 1) *dim = own;
      if (own != 1 && own != *dim) bug("{} of sizes {} and {}", node.op->name, toString(own), toString(*dim));
      ++dim;
    }
  }
  return shape;
}

Vals broadcastTogether(Vals operands) {
  Shape shape;
  for (const Val& operand : operands) shape = ops::broadcastShapes(operand.builder(), shape, operand.shape());
  for (Val& operand : operands) {
    // Nodes broadcast only a static 1. A size that may turn out to be 1 needs an explicit broadcast.
    Shape wanted(shape.end() - operand.rank(), shape.end());
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (operand.dim(axis) == 1) wanted[axis] = 1;
    }
    operand = ops::broadcast(operand, wanted);
  }
  return operands;
}

OpDefs elementwiseOps() {
  OpDefs defs = {
      {.name = "cast",
       .pattern = Pattern::Elementwise,
       .operands = 1,
       .infer = inferConverted,
       .element = castElement,
       .response = responseToCast,
       .outliers = outliersAfterCast},
      {.name = "bitcast",
       .pattern = Pattern::Elementwise,
       .operands = 1,
       .infer = inferConverted,
       .element = bitcastElement,
       .response = always(Response::Jumps)},
      {.name = "copy",
       .pattern = Pattern::Elementwise,
       .operands = 1,
       .infer = inferLikeInput,
       .element = copyElement,
       .flops = [](const Node&) { return 0.0; },
       .outliers = always(Outliers::PassesOn)},
  };
  std::ranges::transform(kOps, std::back_inserter(defs), define);
  return defs;
}

namespace ops {

Shape broadcastShapes(GraphBuilder& g, const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcastShapes(g, b, a);
  Shape shape = a;
  auto dim = shape.end() - std::ssize(b);
  for (const Expr y : b) {
    const Expr x = *dim;
    if (includes(x, y) || includes(y, x)) {
      *dim++ = includes(x, y) ? x : y;
      continue;
    }
    const Expr agree = kiln::eq(x, y) || kiln::eq(x, 1) || kiln::eq(y, 1);
    if (agree == false) fail("shapes {} and {} do not broadcast", toString(a), toString(b));
    g.require(agree, "sizes {} and {} do not broadcast", {x, y});
    *dim++ = decides(x, y) ? x : decides(y, x) ? y : abbreviated(kiln::select(kiln::eq(x, 1), y, x));
  }
  return shape;
}

Val elementwise(Op op, Vals operands) {
  const bool selects = op == Op::Select;
  if (selects && operands[0].dtype() != DType::Bool)
    fail("a condition must be bool, not {}", nameOf(operands[0].dtype()));
  requireSameDType({operands.begin() + (selects ? 1 : 0), operands.end()});
  if (!accepts(op, operands.back().dtype()))
    fail("{} is not defined on {}", nameOf(op), nameOf(operands.back().dtype()));
  return operands[0].builder().add(opNameOf(op), broadcastTogether(operands));
}

Val binary(Op op, Operand a, Operand b) {
  const Val like = a.val.defined() ? a.val : b.val;
  return elementwise(op, {materialize(a, like), materialize(b, like)});
}

Val select(Val condition, Operand ifTrue, Operand ifFalse) {
  const Val like = ifTrue.val.defined() ? ifTrue.val : ifFalse.val;
  KILN_CHECK(like.defined());
  return elementwise(Op::Select, {condition, materialize(ifTrue, like), materialize(ifFalse, like)});
}

Val cast(Val x, DType to, bool saturate) {
  if (x.dtype() == to) return x;
  return x.builder().add("cast", {x}, {{"to", to}, {"saturate", int64_t{saturate}}});
}

Val bitcast(Val x, DType to) {
  if (bitsOf(x.dtype()) != bitsOf(to))
    fail("cannot reinterpret {} as {}: their widths differ", nameOf(x.dtype()), nameOf(to));
  return x.dtype() == to ? x : x.builder().add("bitcast", {x}, {{"to", to}});
}

Val copy(Val x, Ints order) {
  const Val result = x.builder().add("copy", {x});
  result->type.layout = Layout::ordered(std::move(order));
  return result;
}

}  // namespace ops
}  // namespace kiln
