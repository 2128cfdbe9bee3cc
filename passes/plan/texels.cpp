// What lowering does for a device with images, so that its backend can later move tensors into them.
#include <utility>

#include "passes/plan/plan_builder.h"

namespace kiln {
namespace {

/// Takes the test for the last channel out of an access's mask, and returns it.
Expr liftChannelTest(Access& access, Expr channels) {
  if (access.lanes != kTexelLanes || !access.isContiguous() || knownDivisor(access.offset) % kTexelLanes != 0)
    return true;
  const Expr exists = access.offset % roundUp(channels, kTexelLanes) + laneIndex(kTexelLanes) < channels;
  const Expr rest = substitute(access.mask, {{exists, true}});
  if (rest == access.mask || rest->lanes > 1) return true;
  access.mask = rest;
  return exists;
}

// Makes the accesses to a tensor whose channels are padded move whole texels.
void widenToTexels(Block& block, const Buffer& padded, Expr channels) {
  for (size_t i = 0; i < block.size(); ++i) {
    for (Block* nested : nestedBlocksOf(block[i])) widenToTexels(*nested, padded, channels);
    if (auto* store = std::get_if<stmt::Store>(&block[i]); store != nullptr && store->to.buffer == padded)
      liftChannelTest(store->to, channels);
    auto* load = std::get_if<stmt::Load>(&block[i]);
    const Expr exists =
        load != nullptr && load->from.buffer == padded ? liftChannelTest(load->from, channels) : true;
    if (exists == true) continue;
    // The padding may hold anything, and a masked lane must be zero.
    const Expr texel = makeVar("texel", DType::F32, kTexelLanes);
    const stmt::Let masked{std::exchange(load->var, texel), select(exists, texel, 0)};
    block.insert(block.begin() + static_cast<ptrdiff_t>(++i), masked);
  }
}

}  // namespace

int64_t rowElementsOf(const TensorType& type, int axes) {
  const Shape inMemory = permuted(type.room(), type.axisOrder());
  return product({inMemory.end() - std::min(axes, type.rank()), inMemory.end()})->range.max;
}

// An image may hold halves, which suit a schedule's weights but not other constants or a reduction's sums.
void PlanBuilder::prepareForImages(const Node& group, Kernel& kernel, const std::vector<Buffer>& buffers) {
  const Node& anchor = kernel.node;
  Values values = group.inputs;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool isWeight = !anchor.choice.impl.empty() && anchor.inputs[1] == group.regions[0].params[i].get();
    if (isWeight && values[i]->constant() != nullptr)
      plan.storages[addressOf(values[i]).storage].rowElements = rowElementsOf(values[i]->type, 1);
  }
  const bool reduces = summarizesRows(anchor);
  for (const auto& output : group.outputs) {
    if (reduces) plan.storages[addressOf(output.get()).storage].rowElements = 0;
    values.push_back(output.get());
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (!padded_.contains(values[i])) continue;
    for (Kernel::Stage& stage : kernel.stages)
      widenToTexels(stage.function.body, buffers[i], values[i]->shape()[texelAxis(values[i]->type)]);
  }
}

}  // namespace kiln
