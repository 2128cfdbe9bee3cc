// A chain saves the traffic of the tensors inside it. It pays with the halos that neighbouring tasks both
// compute, and with threads that idle if the tasks are few.
#include "backends/cpu/chain_kernels.h"

#include <algorithm>

#include "backends/cpu/dot_product.h"
#include "backends/cpu/schedules/costs.h"
#include "backends/cpu/schedules/tiling.h"
#include "lib/graph/ops.h"
#include "lib/graph/rewrite.h"
#include "lib/kernel/chain.h"

namespace kiln::cpu {
namespace {

// An inverted bottleneck and its neighbour. Longer chains are mostly halo.
constexpr size_t kLongestChain = 4;
// The share of the peak that the schedules reach on data in cache, by `kiln bench --profile`.
constexpr double kUsualEfficiency = 0.7;
// To start a schedule on a box, with its code cold, and to finish its last, short tiles.
constexpr double kBoxCycles = 1500;
// A chain must save this share of its time, since estimates are rough.
constexpr double kClearGain = 0.05;

bool computesBoxes(const Node& group, const Backend& backend) {
  if (!group.is("fused") || group.outputs.size() != 1) return false;
  const Node& anchor = anchorOf(group);
  const Implementation* impl = backend.implementationOf(anchor);
  return impl != nullptr && anchor.op->inputBox && !impl->needsWorkspace(anchor) &&
         isStatic(anchor.output()->shape()) && isStatic(anchor.inputs[0]->shape());
}

// Whether `value`, in a group's body, is read only on its way to the anchor's first operand, in its own
// place.
bool feedsOnlyTheAnchor(const Node& group, const Value* value) {
  const Node& anchor = anchorOf(group);
  return std::ranges::all_of(group.regions[0].nodes, [&](const auto& member) {
    const auto reads = std::ranges::count(member->inputs, value);
    if (reads == 0) return true;
    if (member.get() == &anchor) return reads == 1 && anchor.inputs[0] == value;
    return member->op->pattern == Pattern::Elementwise && member->output()->shape() == value->shape() &&
           member->output() != group.regions[0].results[0] && feedsOnlyTheAnchor(group, member->output());
  });
}

bool canLink(const Node& first, const Node& second) {
  const Value* link = first.output();
  const auto input = std::ranges::find(second.inputs, link);
  const auto movesResults = [](const Node* member) { return member->op->pattern != Pattern::Elementwise; };
  return input != second.inputs.end() && link->uses == 1 && link->type.layout.enclosing.empty() &&
         std::ranges::none_of(membersAfter(first.regions[0], anchorOf(first)), movesResults) &&
         feedsOnlyTheAnchor(second, second.regions[0].params[input - second.inputs.begin()].get());
}

class Estimates {
 public:
  explicit Estimates(const Backend& backend) : backend_(backend), cpu_(backend.target.cpu) {}

  double alone(const Node& group) const { return overlapped(arithmeticOf(group), trafficOf({&group})); }

  /// Infinite unless a task's boxes and the weights stay in L2.
  double chained(const Chain& chain, const Ints& size) const {
    const std::vector<Box> boxes = boxesOf(chain, {Exprs(size.size(), 0), toShape(size)});
    const double tasks = typical(anchorOf(*chain.back()).output()->type.size()) / elementCount(size);
    double cycles = 0, held = 0;
    for (size_t i = 0; i < chain.size(); ++i) {
      held += typical(anchorOf(*chain[i]).inputs[1]->type.byteSize()) +
              typical(product(boxes[i].size)) * bytesOf(chain[i]->output()->dtype());
    }
    if (2 * held > static_cast<double>(cpu_.l2BytesPerThread())) return INFINITY;
    for (size_t i = 0; i < chain.size(); ++i) {
      const Node& anchor = anchorOf(*chain[i]);
      const double share = typical(product(boxes[i].size)) / typical(anchor.output()->type.size());
      cycles += arithmeticOf(*chain[i]) * share * wasteIn(anchor, boxes[i]) + kBoxCycles;
    }
    return imbalance(tasks, cpu_) * overlapped(tasks * cycles, trafficOf(chain));
  }

 private:
  double arithmeticOf(const Node& group) const {
    const double flopsPerCycle = 2 * floatDot().perCycle(cpu_) * floatLanes(backend_.target);
    return backend_.peakFlopsOf(group) / (kUsualEfficiency * flopsPerCycle);
  }

  // By how much a box takes longer than its share, as where it cuts through Winograd's tiles.
  double wasteIn(const Node& anchor, const Box& box) const {
    Graph nodes;
    GraphBuilder g(nodes);
    const Implementation& impl = *backend_.implementationOf(anchor);
    Graph operands;
    Values inputs;
    for (const Value* input : anchor.inputs) inputs.push_back(operands.addParam(input->type, ""));
    const Node& cropped = *ops::cropped(g, *clone(anchor, inputs), box)->producer;
    return impl.arithmeticShare(cropped, backend_.target) / impl.arithmeticShare(anchor, backend_.target);
  }

  // A line that is written is read first.
  double trafficOf(const Chain& chain) const {
    double cycles = 2 * trafficCycles(typical(chain.back()->output()->type.byteSize()), cpu_);
    for (const Node* group : chain) {
      for (const Value* input : group->inputs) {
        if (std::ranges::count(chain, input->producer) == 0)
          cycles += trafficCycles(typical(input->type.byteSize()), cpu_);
      }
    }
    return cycles;
  }

  const Backend& backend_;
  const CpuSpec& cpu_;
};

// Whole lines of one sample with all their channels, in sizes that divide the result.
std::vector<Ints> boxSizesFor(const Node& group) {
  std::vector<Ints> sizes = {toInts(anchorOf(group).output()->shape())};
  sizes[0][0] = 1;
  for (size_t axis = 2; axis + 1 < sizes[0].size(); ++axis) {
    for (Ints size : std::vector(sizes)) {
      for (const int64_t whole = size[axis]; --size[axis] > 0;) {
        if (whole % size[axis] == 0) sizes.push_back(size);
      }
    }
  }
  return sizes;
}

// Cuts a run of groups, each of which can be linked to the next, into the chains that take the least time.
void chainRun(const std::vector<Node*>& run, const Estimates& estimates) {
  struct Cut {
    double cycles = 0;  ///< Of all the groups up to here.
    size_t length = 1;
    Ints size;
  };
  std::vector<Cut> best(1);
  for (size_t end = 1; end <= run.size(); ++end) {
    Cut cut{best.back().cycles + estimates.alone(*run[end - 1])};
    for (size_t length = 2; length <= std::min(end, kLongestChain); ++length) {
      const Chain chain(&run[end - length], &run[end - 1] + 1);
      for (const Ints& size : boxSizesFor(*chain.back())) {
        const double cycles = best[end - length].cycles + (1 + kClearGain) * estimates.chained(chain, size);
        if (cycles < cut.cycles) cut = {cycles, length, size};
      }
    }
    best.push_back(cut);
  }
  for (size_t end = run.size(); end > 0; end -= best[end].length) {
    run[end - 1]->marks.taskBox = best[end].size;
    for (size_t i = end - best[end].length; i + 1 < end; ++i) run[i]->marks.isChained = true;
  }
}

}  // namespace

void chainKernels(Graph& graph, const Backend& backend) {
  const Estimates estimates(backend);
  forEachGraph(graph, [&](Graph& each) {
    countUses(each);
    std::vector<std::vector<Node*>> runs(1);
    for (const auto& node : each.nodes) {
      if (node->is("constant")) continue;
      const bool joins = computesBoxes(*node, backend);
      if (!runs.back().empty() && !(joins && canLink(*runs.back().back(), *node))) runs.emplace_back();
      if (joins) runs.back().push_back(node.get());
    }
    for (const std::vector<Node*>& run : runs) chainRun(run, estimates);
  });
}

}  // namespace kiln::cpu
