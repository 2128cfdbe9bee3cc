#include "lib/kernel/sparse.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "lib/graph/window.h"
#include "lib/kernel/knobs.h"

namespace kiln {
namespace {

enum Input : uint8_t { kLeft, kBlocks, kChannels, kStarts };

int64_t weightDim(const Node& node, int ofConv, int ofMatmul) {
  const Shape& shape = node.inputs[1]->shape();
  return (node.is("conv") ? shape[ofConv] : shape.end()[ofMatmul]).value();
}

}  // namespace

std::string SparseWeight::refusal(const Node& node) {
  constexpr double kMostDensity = 2.0 / 3;
  if (node.inputs[1]->constant() == nullptr || node.output()->dtype() != DType::F32)
    return "the weight is not an f32 constant";
  if (node.is("conv") &&
      (node.integer("groups") != 1 || !Window::of(node).isPointwiseOn(node.inputs[0]->shape())))
    return "the conv is not a plain 1x1";
  const SparseWeight weight(node);
  const int64_t size = weight.inputs * weight.outputs;
  if (size != std::ssize(weight.values_)) return "the weight is a batch of matrices";
  return weight.blockCount(1) < kMostDensity * static_cast<double>(size) ? "" : "the weight has few zeros";
}

SparseWeight::SparseWeight(const Node& node)
    : inputs(weightDim(node, 1, -2)),
      outputs(weightDim(node, 0, -1)),
      node_(node),
      values_(node.inputs[1]->constant()->as<float>()),
      isConv_(node.is("conv")) {}

float SparseWeight::at(int64_t input, int64_t output) const {
  return output < outputs ? values_[isConv_ ? output * inputs + input : input * outputs + output] : 0;
}

bool SparseWeight::hasBlock(int64_t input, int64_t panel, int64_t width) const {
  for (int64_t i = 0; i < width; ++i) {
    if (at(input, panel * width + i) != 0) return true;
  }
  return false;
}

double SparseWeight::blockCount(int64_t width) const {
  constexpr int64_t kMostSamples = 2048;
  const int64_t places = inputs * divideUp(outputs, width), samples = std::min(places, kMostSamples);
  int64_t found = 0;
  for (int64_t i = 0; i < samples; ++i) {
    // Steps of the golden ratio cover any length evenly, and fall in with no period of the pattern.
    const double fraction = std::fmod(static_cast<double>(i) * std::numbers::phi, 1);
    const int64_t place =
        samples == places ? i : static_cast<int64_t>(fraction * static_cast<double>(places));
    found += hasBlock(place % inputs, place / inputs, width) ? 1 : 0;
  }
  return static_cast<double>(found * places) / static_cast<double>(samples);
}

Val SparseWeight::pack(GraphBuilder& g, int64_t width) const {
  std::vector<float> blocks;
  Ints channels;
  Ints starts = {0};
  for (int64_t panel = 0; panel < divideUp(outputs, width); ++panel) {
    for (int64_t input = 0; input < inputs; ++input) {
      if (!hasBlock(input, panel, width)) continue;
      for (int64_t i = 0; i < width; ++i) blocks.push_back(at(input, panel * width + i));
      channels.push_back(input);
    }
    starts.push_back(std::ssize(channels));
  }
  const Tensor values(DType::F32, {std::ssize(channels), width});
  std::ranges::copy(blocks, values.as<float>().begin());
  const auto table = [&](const Ints& entries) {
    return g.constant(Tensor::ofInts(DType::I32, {std::ssize(entries)}, entries));
  };
  const Attrs attrs = {{"shape", node_.output()->shape()},
                       {"channel_axis", int64_t{isConv_ ? 1 : node_.output()->rank() - 1}}};
  return g.addLike(node_, "sparse_product",
                   {g.wrap(node_.inputs[0]), g.constant(values), table(channels), table(starts)}, attrs);
}

SparseProduct::SparseProduct(Kernel& kernel)
    : ports_(kernel.ports),
      axis_(kernel.node.integer("channel_axis")),
      positions_(kernel.node.output()->shape()) {
  channels = kernel.node.inputs[kLeft]->shape()[axis_];
  columns = std::exchange(positions_[axis_], 1);
  rows = product(positions_);
}

Exprs SparseProduct::indexAt(Expr row, Expr channel) const {
  Exprs index = unflatten(row, positions_);
  index[axis_] = channel;
  return index;
}

Expr SparseProduct::firstBlock(LoopBuilder& code, Expr panel) const {
  return cast(DType::Index, ports_.load(code, kStarts, {panel}));
}

Expr SparseProduct::channelOf(LoopBuilder& code, Expr block) const {
  return cast(DType::Index, ports_.load(code, kChannels, {block}));
}

Expr SparseProduct::weightsOf(LoopBuilder& code, Expr block, Expr column) const {
  return ports_.load(code, kBlocks, {block, column});
}

}  // namespace kiln
