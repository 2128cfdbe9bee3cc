#include "lib/kernel/chain.h"

#include <algorithm>

#include "lib/ir/conversion.h"
#include "lib/support/error.h"

namespace kiln {

bool isChained(const Value* value) { return value->producer != nullptr && value->producer->marks.isChained; }

Chain chainEndingIn(const Node& group) {
  const auto link = std::ranges::find_if(group.inputs, isChained);
  Chain chain = link == group.inputs.end() ? Chain{} : chainEndingIn(*(*link)->producer);
  chain.push_back(&group);
  return chain;
}

std::vector<Box> boxesOf(const Chain& chain, const Box& last) {
  std::vector<Box> boxes(chain.size(), last);
  for (size_t i = chain.size() - 1; i > 0; --i) boxes[i - 1] = inputBoxOf(anchorOf(*chain[i]), boxes[i]);
  return boxes;
}

void scheduleChain(const Backend& backend, Kernel& kernel, const Chain& chain, std::vector<Ports>& ports) {
  const Shape size = toShape(chain.back()->marks.taskBox);
  Shape grid = kernel.node.output()->shape();
  KILN_CHECK(size.size() == grid.size());
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    KILN_CHECK((size[axis] > 0) == true && grid[axis] % size[axis] == 0);
    grid[axis] = grid[axis] / size[axis];
  }
  kernel.stage("chain", product(grid), 1, [&](LoopBuilder& code, Expr task, Expr) {
    Box last{unflatten(task, grid), size};
    for (size_t axis = 0; axis < grid.size(); ++axis)
      last.start[axis] = code.let("box", last.start[axis]) * size[axis];
    const std::vector<Box> boxes = boxesOf(chain, last);
    for (size_t i = 0; i + 1 < chain.size(); ++i) {
      const Value* link = chain[i]->output();
      const Node& reader = *chain[i + 1];
      const Buffer scratch =
          code.allocate("box", storageType(link->dtype()), Scope::Shared, product(boxes[i].size));
      const size_t input = std::ranges::find(reader.inputs, link) - reader.inputs.begin();
      ports[i].holdInScratch(chain[i]->regions[0].results[0], scratch, boxes[i]);
      ports[i + 1].holdInScratch(reader.regions[0].params[input].get(), scratch, boxes[i]);
    }
    for (size_t i = 0; i < chain.size(); ++i) backend.scheduleBox(kernel, code, ports[i], boxes[i]);
  });
}

}  // namespace kiln
