// A texel holds four channels, so a tensor whose channels are no multiple of four gets room for the next one.
// Its shape stays as it is, and kernels mask the lanes past its last channel. Those masks are then lifted
// from the accesses, which leaves whole texels.
#include <unordered_set>
#include <utility>

#include "lib/graph/rewrite.h"
#include "passes/plan/plan_builder.h"

namespace kiln {
namespace {

bool needsPadding(const TensorType& type) {
  return type.dtype == DType::F32 && texelAxis(type) >= 0 && type.shape[texelAxis(type)] % kTexelLanes != 0 &&
         type.layout.enclosing.empty();
}

void padTensorsOf(Graph& graph) {
  std::unordered_set<const Value*> dense(graph.results.begin(), graph.results.end());
  for (const auto& node : graph.nodes) {
    if (!node->is("fused")) dense.insert(node->inputs.begin(), node->inputs.end());
    if (const auto data = updatedInput(*node)) dense.insert({node->inputs[*data], node->output()});
  }
  for (const auto& node : graph.nodes) {
    if (!node->is("fused")) continue;
    Graph& body = node->regions[0];
    for (size_t i = 0; i < node->inputs.size(); ++i) body.params[i]->type = node->inputs[i]->type;
    for (size_t i = 0; i < node->outputs.size(); ++i) {
      TensorType& type = node->outputs[i]->type;
      if (dense.contains(node->outputs[i].get()) || !needsPadding(type)) continue;
      type.layout.enclosing = type.shape;
      type.layout.enclosing[texelAxis(type)] = roundUp(type.shape[texelAxis(type)], kTexelLanes);
      body.results[i]->type = type;
    }
  }
}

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

}  // namespace

void padChannels(Graph& graph) { forEachGraph(graph, padTensorsOf); }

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

}  // namespace kiln
