// Convolutions, pools and matrix products. Their definitions here are the fallback where no schedule applies.
#include <algorithm>

#include "lib/graph/integer_ops.h"
#include "lib/graph/ops/families.h"

namespace kiln {

Window Window::of(const Node& node) {
  return {node.get<Ints>("kernel"), node.get<Ints>("strides"), node.get<Ints>("dilations"),
          node.get<Exprs>("pads"), node.get<Exprs>("size")};
}

Attrs Window::toAttrs() const {
  return {{"kernel", filter}, {"strides", strides}, {"dilations", dilations}, {"pads", pads}, {"size", size}};
}

namespace {

// One term of a product's sum.
Expr multiplied(const Node& node, Operands& in, Expr x, Expr weight) {
  if (!isIntegerProduct(node)) return x * weight;
  return (cast(DType::I32, x) - cast(DType::I32, in.load(2, {}))) * cast(DType::I32, weight);
}

Types inferConv(const Node& node) {
  const Shape& weight = node.inputs[1]->shape();
  const Expr channels = node.is("conv_transpose") ? weight[1] * node.integer("groups") : weight[0];
  return {{sumTypeOf(node), joined({node.inputs[0]->shape()[0], channels}, node.get<Exprs>("size"))}};
}

Expr convElement(const Node& node, Operands& in, const Exprs& index) {
  const Window window = Window::of(node);
  const Shape& input = node.inputs[0]->shape();
  const bool transposed = node.is("conv_transpose");
  const Expr inPerGroup = input[1] / node.integer("groups");
  const Expr outPerGroup = node.output()->shape()[1] / node.integer("groups");
  const Expr group = node.integer("groups") == 1 ? 0 : index[1] / outPerGroup;
  return accumulate(
      node, in, index, Reducer::Sum, joined({inPerGroup}, toShape(window.filter)), [&](const Exprs& k) {
        Exprs source = {index[0], group * inPerGroup + k[0]};
        Exprs tap = transposed ? Exprs{source[1], index[1] - group * outPerGroup} : Exprs{index[1], k[0]};
        Expr inside = true;
        for (int axis = 0; axis < window.rank(); ++axis) {
          Expr position = window.source(axis, index[axis + 2], k[axis + 1]);
          if (transposed) {
            const Expr spread = index[axis + 2] - window.source(axis, 0, k[axis + 1]);
            inside = inside && eq(spread % window.strides[axis], 0);
            position = spread / window.strides[axis];
          }
          inside = inside && position >= 0 && position < input[axis + 2];
          source.push_back(position);
          tap.push_back(k[axis + 1]);
        }
        const Expr x = in.load(0, source, inside);
        return select(inside, multiplied(node, in, x, in.load(1, tap)), 0);
      });
}

Types inferPool(const Node& node) { return {{node.inputs[0]->dtype(), node.get<Exprs>("size")}}; }

Expr poolElement(const Node& node, Operands& in, const Exprs& index) {
  const Window window = Window::of(node);
  return accumulate(node, in, index, reducerOf(node), toShape(window.filter), [&](const Exprs& tap) {
    Exprs source;
    Expr inside = true;
    for (int axis = 0; axis < window.rank(); ++axis) {
      const Expr extent = node.inputs[0]->shape()[axis];
      source.push_back(window.source(axis, index[axis], tap[axis]));
      const bool staysInside =
          (window.source(axis, window.size[axis] - 1, window.filter[axis] - 1) < extent) == true;
      inside =
          inside && (window.pads[axis] <= 0 || source[axis] >= 0) && (staysInside || source[axis] < extent);
    }
    const Expr x = in.load(0, source, inside);
    return select(inside, x, identityOf(reducerOf(node), x->dtype));
  });
}

Types inferMatmul(const Node& node) {
  Shape shape = node.inputs[0]->shape();
  const Shape& right = node.inputs[1]->shape();
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) {
    if (shape[axis] == 1) shape[axis] = right[axis];
  }
  shape.back() = right.back();
  return {{sumTypeOf(node), shape}};
}

Expr matmulElement(const Node& node, Operands& in, const Exprs& index) {
  return accumulate(node, in, index, Reducer::Sum, {node.inputs[0]->shape().back()}, [&](const Exprs& k) {
    Exprs left = broadcastIndex(index, node.inputs[0]->shape());
    Exprs right = broadcastIndex(index, node.inputs[1]->shape());
    left.back() = right[right.size() - 2] = k[0];
    const Expr a = in.load(0, left);
    return multiplied(node, in, a, in.load(1, right));
  });
}

void checkWindow(GraphBuilder& g, const Window& window, int rank) {
  const auto hasRank = [&](const auto& list) { return std::ssize(list) == rank; };
  KILN_CHECK(hasRank(window.filter) && hasRank(window.strides) && hasRank(window.dilations) &&
             hasRank(window.pads) && hasRank(window.size));
  for (int axis = 0; axis < rank; ++axis) {
    if (window.filter[axis] < 1 || window.strides[axis] < 1 || window.dilations[axis] < 1) {
      fail("kernel sizes, strides and dilations must be positive");
    }
    g.require(window.size[axis] >= 0, "the input is smaller than the window, which leaves size {}",
              {window.size[axis]});
  }
}

Val addConv(OpName op, Val x, Val weight, const Window& window, int64_t groups) {
  GraphBuilder& g = x.builder();
  requireSameDType({x, weight});
  if (x.rank() < 3 || x.rank() != weight.rank()) {
    fail("input {} and weight {} must have the same rank, of at least 3", toString(x.shape()),
         toString(weight.shape()));
  }
  if (groups < 1) fail("group must be positive, not {}", groups);
  checkWindow(g, window, x.rank() - 2);
  const Expr expected = op == "conv" ? weight.dim(1) * groups : weight.dim(0);
  if (eq(x.dim(1), expected) == false) {
    fail("input has {} channels, but weight '{}' expects {}", toString(x.dim(1)), weight->name,
         toString(expected));
  }
  g.require(eq(x.dim(1), expected), "input has {} channels, but the weight expects {}", {x.dim(1), expected});
  g.require(eq(weight.dim(0) % groups, 0), "{} channels do not split into {} groups",
            {weight.dim(0), groups});
  for (int axis = 0; axis < window.rank(); ++axis) {
    g.require(eq(weight.dim(axis + 2), window.filter[axis]), "the kernel size is {}, but the weight's is {}",
              {window.filter[axis], weight.dim(axis + 2)});
  }
  Attrs attrs = window.toAttrs();
  attrs["groups"] = groups;
  return g.add(op, {ops::sliceAxis(x, 1, 0, expected), weight}, std::move(attrs));
}

void checkWindowOver(const Node& node, int64_t axes) {
  for (const char* name : {"kernel", "strides", "dilations"}) {
    const bool positive = std::ranges::all_of(node.get<Ints>(name), [](int64_t each) { return each >= 1; });
    requireOf(node, lengthOf<Ints>(node, name) == axes && positive,
              fmt::format("positive {} for each axis of its window", name));
  }
  requireOf(node, lengthOf<Exprs>(node, "pads") == axes && lengthOf<Exprs>(node, "size") == axes,
            "pads and a size for each axis of its window");
}

void checkConv(const Node& node) {
  checkConvWindow(node);
  requireOf(node, node.inputs[1]->rank() == node.inputs[0]->rank(), "a weight of its input's rank");
}

double transposedConvFlops(const Node& node) {
  return 2 * typical(node.inputs[0]->type.size()) * typical(node.inputs[1]->shape()[1]) *
         Window::of(node).taps();
}

OpDef convOp(OpName name, int operands, double (*flops)(const Node&),
             decltype(OpDef::inputBox) inputBox = {}) {
  return {.name = name,
          .pattern = Pattern::Anchor,
          .operands = operands,
          .infer = inferConv,
          .element = convElement,
          .rules = checkConv,
          .flops = flops,
          .weight = 1,
          .outliers = always(Outliers::PassesOn),
          .inputBox = std::move(inputBox)};
}

OpDef matmulOp(OpName name, int operands) {
  return {.name = name,
          .pattern = Pattern::Anchor,
          .operands = operands,
          .infer = inferMatmul,
          .element = matmulElement,
          .rules = [](const Node& node) { checkFactors(node, 2); },
          .flops = matmulFlops,
          .weight = 1,
          .outliers = always(Outliers::MayDrop)};
}

}  // namespace

Expr accumulate(const Node& node, Operands& in, const Exprs& index, Reducer reducer, const Shape& extents,
                const std::function<Expr(const Exprs&)>& term) {
  const Register total =
      in.code.declare("total", identityOf(reducer, computeType(node.output()->dtype())), lanesOf(index));
  in.code.loops("k", extents, [&](const Exprs& k) {
    const Expr value = term(k);
    in.code.assign(total, combine(reducer, in.code.read(total), value));
  });
  return in.code.read(total);
}

DType sumTypeOf(const Node& node) { return isIntegerProduct(node) ? DType::I32 : node.inputs[0]->dtype(); }

void checkConvWindow(const Node& node) {
  checkWindowOver(node, node.inputs[0]->rank() - 2);
  requireOf(node, node.integer("groups") >= 1, "a positive number of groups");
}

void checkFactors(const Node& node, int factors) {
  for (int i = 0; i < factors; ++i) {
    requireOf(node, node.inputs[i]->rank() == std::max(node.inputs[0]->rank(), 2),
              "operands of one rank, of at least 2");
  }
}

// At an edge the box slides inward, so that it keeps its size.
Box boxUnderWindow(const Node& node, const Box& box) {
  const Window window = Window::of(node);
  const Shape& whole = node.inputs[0]->shape();
  const size_t first = whole.size() - window.rank();
  Box input = box;
  if (first > 0) input.start[1] = 0, input.size[1] = whole[1];  // A conv sums over its channels.
  for (int axis = 0; axis < window.rank(); ++axis) {
    const size_t own = first + axis;
    const Expr reach =
        (box.size[own] - 1) * window.strides[axis] + (window.filter[axis] - 1) * window.dilations[axis];
    input.size[own] = min(reach + 1, whole[own]);
    input.start[own] = clamp(window.source(axis, box.start[own], 0), 0, whole[own] - input.size[own]);
  }
  return input;
}

double convFlops(const Node& node) {
  // Where bytes come packed into words, the input no longer shows how many channels there are.
  const Expr channels =
      node.attrs.contains("channels") ? node.integer("channels") : node.inputs[0]->shape()[1];
  return 2 * typical(node.output()->type.size()) * typical(channels / node.integer("groups")) *
         Window::of(node).taps();
}

double matmulFlops(const Node& node) {
  return 2 * typical(node.output()->type.size()) * typical(node.inputs[0]->shape().back());
}

OpDefs contractionOps() {
  return {
      convOp("conv", 2, convFlops, boxUnderWindow),
      convOp("conv_transpose", 2, transposedConvFlops),
      convOp("integer_conv", 3, convFlops, boxUnderWindow),
      matmulOp("matmul", 2),
      matmulOp("integer_matmul", 3),
      {.name = "pool",
       .pattern = Pattern::Anchor,
       .operands = 1,
       .infer = inferPool,
       .element = poolElement,
       .rules = [](const Node& node) { checkWindowOver(node, node.inputs[0]->rank()); },
       .flops =
           [](const Node& node) { return typical(node.output()->type.size()) * Window::of(node).taps(); },
       .outliers = always(Outliers::PassesOn),
       .readsOnce = always(true),
       .inputBox = boxUnderWindow},
  };
}

namespace ops {

Val conv(Val x, Val weight, const Window& window, int64_t groups) {
  return addConv("conv", x, weight, window, groups);
}

Val convTranspose(Val x, Val weight, const Window& window, int64_t groups) {
  return addConv("conv_transpose", x, weight, window, groups);
}

Val pool(Val x, const Window& window, Reducer reducer) {
  checkWindow(x.builder(), window, x.rank());
  Attrs attrs = window.toAttrs();
  attrs["reducer"] = std::string(nameOf(reducer));
  return x.builder().add("pool", {x}, std::move(attrs));
}

Val cropped(GraphBuilder& g, const Node& node, const Box& box) {
  KILN_CHECK(node.op->inputBox != nullptr);
  const Box input = inputBoxOf(node, box);
  Window window = Window::of(node);
  for (size_t axis = 0, own = box.size.size() - window.rank(); own < box.size.size(); ++axis, ++own) {
    window.pads[axis] = input.start[own] - window.source(static_cast<int>(axis), box.start[own], 0);
    window.size[axis] = box.size[own];
  }
  Attrs attrs = window.toAttrs();
  attrs["shape"] = box.size;
  attrs.insert(node.attrs.begin(), node.attrs.end());
  Vals inputs = g.wrap(node.inputs);
  inputs[0] = slice(inputs[0], input.start, Exprs(box.size.size(), 1), input.size);
  return g.addLike(node, node.op->name, inputs, std::move(attrs));
}

Val matmul(Val a, Val b) {
  GraphBuilder& g = a.builder();
  requireSameDType({a, b});
  KILN_CHECK(a.rank() >= 2 && b.rank() >= 2);
  if (kiln::eq(a.dim(-1), b.dim(-2)) == false)
    fail("cannot multiply {} by {}", toString(a.shape()), toString(b.shape()));
  g.require(kiln::eq(a.dim(-1), b.dim(-2)), "cannot multiply a matrix of {} columns by one of {} rows",
            {a.dim(-1), b.dim(-2)});
  a = sliceAxis(a, a.rank() - 1, 0, b.dim(-2));
  const Shape batch =
      broadcastShapes(g, {a.shape().begin(), a.shape().end() - 2}, {b.shape().begin(), b.shape().end() - 2});
  const auto aligned = [&](Val x) {
    Shape shape = joined(Shape(batch.size() + 2 - x.rank(), 1), x.shape());
    x = reshape(x, shape);
    for (size_t axis = 0; axis < batch.size(); ++axis) {
      if (shape[axis] != 1) shape[axis] = batch[axis];
    }
    return broadcast(x, shape);
  };
  return g.add("matmul", {aligned(a), aligned(b)});
}

}  // namespace ops
}  // namespace kiln
