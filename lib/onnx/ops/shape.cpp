// Ops that read or change a shape, and keep every element.
#include "lib/onnx/forms.h"
#include "lib/onnx/ops/families.h"

namespace kiln::frontend {
namespace {

Outputs shape(Call& call) {
  const Val x = call.input(0);
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + x.rank() : axis, 0, x.rank());
  };
  const Shape dims = dimsOf(x, bound(call.integer("start", 0)), bound(call.integer("end", x.rank())));
  return call.g.dims(dims, {std::ssize(dims)});
}

// A 0 in a Reshape's target means the input's dim. A computed size is taken at its word, under a guard, since
// a choice here would spread to every dim that follows.
Expr resolveZero(GraphBuilder& g, Expr target, Expr own) {
  if (target.isConst() || target->range.min < 0) return select(eq(target, 0), own, target);
  if (target != own) {
    g.require(!eq(target, 0) || eq(own, 0),
              "a computed size of 0 would copy the input's size {}; set allowzero", {own});
  }
  return target;
}

Outputs reshapeOp(Call& call) {
  const Val x = call.input(0);
  Shape target = call.integersIn(call.input(1));
  const bool allowsZero = call.flag("allowzero");
  if (std::ranges::count(target, Expr(-1)) > 1) fail("the shape {} has more than one -1", toString(target));
  Shape given;
  for (int axis = 0; axis < std::ssize(target); ++axis) {
    Expr& dim = target[axis];
    call.g.require(dim >= -1, "a shape cannot hold {}", {dim});
    if (!allowsZero && axis < x.rank()) dim = resolveZero(call.g, dim, x.dim(axis));
    given.push_back(select(dim < 0, 1, max(dim, 0)));
  }
  const Expr rest = exactDiv(x->type.size(), product(given)).value_or(x->type.size() / product(given));
  for (Expr& dim : target) dim = abbreviated(select(dim < 0, rest, max(dim, 0)));
  return reshape(x, target);
}

Outputs flattenOp(Call& call) {
  const Val x = call.input(0);
  const int64_t axis = call.integer("axis", 1) == x.rank() ? x.rank() : call.axis(x.rank(), 1);
  return reshape(x, {product(dimsOf(x, 0, axis)), product(dimsOf(x, axis))});
}

// One for each set of the dynamic sizes that may be 1. The last keeps them all.
std::vector<Form> squeezedForms(const Shape& shape) {
  constexpr size_t kMostForms = 64;  // Spares the work on what `inOneOf` would refuse.
  std::vector<Form> forms = {{true, shape}};
  for (const Expr dim : shape) {
    if (eq(dim, 1) == false || std::ranges::count(forms[0].shape, dim) == 0 || forms.size() > kMostForms)
      continue;
    std::vector<Form> without = forms;
    for (Form& form : without) {
      form.when = form.when && eq(dim, 1);
      std::erase(form.shape, dim);
    }
    for (Form& form : forms) form.when = form.when && !eq(dim, 1);
    forms = joined(without, forms);
  }
  return forms;
}

Outputs squeezeOp(Call& call) {
  const Val x = call.input(0);
  if (const auto axes = call.movedInts("axes", 1, 13); axes && !axes->empty()) {
    return squeeze(x, normalizedAxes(*axes, x.rank()));
  }
  Shape kept = x.shape();
  std::erase(kept, Expr(1));
  if (call.scope.state().squeezeHasForms) return inOneOf(call.scope, x, squeezedForms(kept));
  for (const Expr dim : kept) {
    call.g.require(
        !eq(dim, 1),
        "a Squeeze with no axes met a dynamic size of 1, which would change the rank; pin it with --dim");
  }
  return reshape(x, kept);
}

Outputs unsqueezeOp(Call& call) {
  Shape shape = call.input(0).shape();
  const std::optional<Ints> given = call.movedInts("axes", 1, 13);
  if (!given) fail("the axes are missing");
  Ints axes = normalizedAxes(*given, std::ssize(shape) + std::ssize(*given));
  std::ranges::sort(axes);
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return reshape(call.input(0), shape);
}

Outputs transposeOp(Call& call) {
  const Val x = call.input(0);
  Ints backwards = firstAxes(x.rank());
  std::ranges::reverse(backwards);
  return transpose(x, normalizedAxes(call.ints("perm", backwards), x.rank()));
}

Outputs expand(Call& call) {
  const Val x = call.input(0);
  return broadcast(x, broadcastShapes(call.g, x.shape(), call.countsIn(call.input(1))));
}

Outputs tile(Call& call) {
  Val x = call.input(0);
  const Exprs repeats = call.countsIn(call.input(1));
  if (std::ssize(repeats) != x.rank()) fail("there are {} repeats for {} axes", repeats.size(), x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    const Val spaced = unsqueeze(x, axis);
    x = mergeAxes(broadcast(spaced, withDim(spaced.shape(), axis, repeats[axis])), axis, axis + 2);
  }
  return x;
}

Outputs depthToSpace(Call& call) {
  const Val x = call.input(0, 4);
  const Expr block = call.positive("blocksize");
  const Expr channels = x.dim(1) / (block * block);
  const Val moved = call.choice("mode", {"DCR", "CRD"}) == "DCR"
                        ? transpose(splitAxis(x, 1, {block, block, channels}), {0, 3, 4, 1, 5, 2})
                        : transpose(splitAxis(x, 1, {channels, block, block}), {0, 1, 4, 2, 5, 3});
  return reshape(moved, {x.dim(0), channels, x.dim(2) * block, x.dim(3) * block});
}

Outputs spaceToDepth(Call& call) {
  const Val x = call.input(0, 4);
  const Expr block = call.positive("blocksize");
  const Val blocks = reshape(x, {x.dim(0), x.dim(1), x.dim(2) / block, block, x.dim(3) / block, block});
  const bool depthFirst = call.choice("mode", {"DCR", "CRD"}) == "DCR";
  return mergeAxes(transpose(blocks, depthFirst ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4}), 1, 4);
}

}  // namespace

OnnxOps shapeOps() {
  return {
      {"DepthToSpace", 1, depthToSpace},
      {"Expand", 8, expand},
      {"Flatten", 1, flattenOp},
      {"Identity", 1, [](Call& call) { return call.item(0); }},
      {"Reshape", 5, reshapeOp,
       "Without `allowzero`, a size computed from shapes may be 0 only where the input's is."},
      {"Shape", 1, shape},
      {"Size", 1, [](Call& call) { return call.g.dim(call.input(0)->type.size()); }},
      {"SpaceToDepth", 1, spaceToDepth},
      {"Squeeze", 1, squeezeOp,
       "Constant axes. With none, a dynamic size may be 1 only if later nodes restore one rank."},
      {"Tile", 6, tile},
      {"Transpose", 1, transposeOp},
      {"Unsqueeze", 1, unsqueezeOp, "Constant axes."},
  };
}

}  // namespace kiln::frontend
