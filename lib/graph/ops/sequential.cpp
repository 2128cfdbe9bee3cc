// Ops that walk along an axis, each step depending on those before.
#include "lib/graph/ops/families.h"

namespace kiln {
namespace {

using Task = Procedure::Task;

void cumulateProcedure(const Node& node, Procedure& procedure) {
  const Shape& shape = node.output()->shape();
  const int64_t axis = node.integer("axis");
  procedure.forEach(withDim(shape, axis, 1), [&](Task& task, const Exprs& line) {
    LoopBuilder& code = task.code;
    const Register running =
        code.declare("running", identityOf(reducerOf(node), computeType(node.output()->dtype())));
    code.loop("step", shape[axis], [&](Expr step) {
      const Exprs index = withDim(line, axis, node.flag("reverse") ? shape[axis] - 1 - step : step);
      const Expr before = code.read(running);
      const Expr after = combine(reducerOf(node), before, task.load(0, index));
      task.writeOutput(index, node.flag("exclusive") ? before : after);
      code.assign(running, after);
    });
  });
}

// Heapsort in the output itself, with the element that sorts last at the root: O(n log count) and no scratch.
class HeapSort {
 public:
  HeapSort(const Node& node, Task& task, Exprs line)
      : node_(node), task_(task), code_(task.code), line_(std::move(line)), axis_(node.integer("axis")) {}

  void emit() {
    const Expr count = node_.get<Expr>("count");
    code_.loop("slot", count, [&](Expr slot) { put(slot, slot); });
    code_.loop("parent", count / 2, [&](Expr i) { sink(count / 2 - 1 - i, count / 2 - 1 - i, count); });
    code_.loop("candidate", count, node_.inputs[0]->shape()[axis_], [&](Expr candidate) {
      code_.when(sortsBefore(candidate, get(0)), [&] { sink(candidate, 0, count); });
    });
    code_.loop("sorted", count - 1, [&](Expr sorted) {
      const Expr last = count - 1 - sorted;
      const Expr displaced = get(last);
      put(last, get(0));
      sink(displaced, 0, last);
    });
  }

 private:
  Expr get(Expr slot) { return cast(DType::Index, task_.readOutput(withDim(line_, axis_, slot))); }
  void put(Expr slot, Expr position) {
    task_.writeOutput(withDim(line_, axis_, slot), cast(DType::I64, position));
  }

  Expr sortsBefore(Expr i, Expr j) {
    Expr a = task_.load(0, withDim(line_, axis_, i));
    Expr b = task_.load(0, withDim(line_, axis_, j));
    if (node_.flag("descending")) std::swap(a, b);
    const auto less = [](Expr x, Expr y) { return x < y || (isNan(y) && !isNan(x)); };
    return less(a, b) || (!less(b, a) && i < j);
  }

  // Puts `position` into the subtree at `root` of a heap of `size`.
  void sink(Expr position, Expr root, Expr size) {
    const Register hole = code_.declare("hole", root);
    const Register sinking = code_.declare("sinking", 2 * root + 1 < size);
    code_.whileTrue(sinking, [&] {
      const Expr at = code_.read(hole);
      const Expr left = 2 * at + 1;
      const Expr right = min(left + 1, size - 1);
      const Expr leftPosition = get(left);
      const Expr child = select(sortsBefore(leftPosition, get(right)), right, left);
      const Expr childPosition = get(child);
      const Expr descends = sortsBefore(position, childPosition);
      code_.when(descends, [&] {
        put(at, childPosition);
        code_.assign(hole, child);
      });
      code_.assign(sinking, descends && 2 * child + 1 < size);
    });
    put(code_.read(hole), position);
  }

  const Node& node_;
  Task& task_;
  LoopBuilder& code_;
  Exprs line_;
  int64_t axis_;
};

Types inferArgSort(const Node& node) {
  return {{DType::I64, withDim(node.inputs[0]->shape(), node.integer("axis"), node.get<Expr>("count"))}};
}

void argSortProcedure(const Node& node, Procedure& procedure) {
  procedure.forEach(withDim(node.output()->shape(), node.integer("axis"), 1),
                    [&](Task& task, const Exprs& line) {
                      task.code.when(node.get<Expr>("count") > 0, [&] { HeapSort(node, task, line).emit(); });
                    });
}

Exprs loadBox(Task& task, Exprs index) {
  index.emplace_back();
  Exprs box;
  for (int corner = 0; corner < 4; ++corner)
    box.push_back(task.load(0, withDim(index, std::ssize(index) - 1, corner)));
  return box;
}

Expr intersectionOverUnion(const Exprs& a, const Exprs& b) {
  const auto overlap = [&](int axis) {
    return max(0, min(a[axis + 2], b[axis + 2]) - max(a[axis], b[axis]));
  };
  const auto area = [](const Exprs& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const Expr shared = overlap(0) * overlap(1);
  return select(shared > 0, shared / (area(a) + area(b) - shared), 0);
}

Types inferSuppress(const Node& node) { return {{DType::Bool, node.inputs[1]->shape()}}; }

void suppressProcedure(const Node& node, Procedure& procedure) {
  const Shape& shape = node.output()->shape();
  const int64_t axis = std::ssize(shape) - 1;
  procedure.fill([](Operands& in, const Exprs& index) { return in.load(1, index); });
  procedure.forEach(withDim(shape, axis, 1), [&](Task& task, const Exprs& line) {
    const Expr threshold = task.load(2, {});
    task.code.loop("box", shape[axis], [&](Expr box) {
      task.code.when(task.readOutput(withDim(line, axis, box)), [&] {
        const Exprs kept = loadBox(task, withDim(line, axis, box));
        task.code.loop("later", box + 1, shape[axis], [&](Expr later) {
          const Exprs index = withDim(line, axis, later);
          task.code.when(intersectionOverUnion(kept, loadBox(task, index)) > threshold,
                         [&] { task.writeOutput(index, false); });
        });
      });
    });
  });
}

}  // namespace

OpDefs sequentialOps() {
  return {
      {.name = "cumulate",
       .pattern = Pattern::Procedure,
       .operands = 1,
       .infer = inferLikeInput,
       .procedure = cumulateProcedure,
       .rules = checkAxis},
      {.name = "arg_sort",
       .pattern = Pattern::Procedure,
       .operands = 1,
       .infer = inferArgSort,
       .procedure = argSortProcedure,
       .rules = checkAxis,
       .response = always(Response::Ranks)},
      {.name = "suppress",
       .pattern = Pattern::Procedure,
       .operands = 3,
       .infer = inferSuppress,
       .procedure = suppressProcedure},
  };
}

namespace ops {

Val cumulate(Val x, int64_t axis, Reducer reducer, bool exclusive, bool reverse) {
  return x.builder().add("cumulate", {x},
                         {{"axis", axis},
                          {"reducer", std::string(nameOf(reducer))},
                          {"exclusive", int64_t{exclusive}},
                          {"reverse", int64_t{reverse}}});
}

Val argSort(Val x, int64_t axis, Expr count, bool descending) {
  x.builder().require(count >= 0 && count <= x.dim(axis), "cannot take {} of {} elements",
                      {count, x.dim(axis)});
  if (x.dtype() == DType::Bool) x = cast(x, DType::U8);
  return x.builder().add("arg_sort", {x},
                         {{"axis", axis}, {"count", count}, {"descending", int64_t{descending}}});
}

Val suppress(Val boxes, Val candidates, Val threshold) {
  requireSameDType({boxes, threshold});
  Shape shape = candidates.shape();
  shape.emplace_back(4);
  return boxes.builder().add("suppress", {broadcast(boxes, shape), candidates, reshape(threshold, {})});
}

}  // namespace ops
}  // namespace kiln
