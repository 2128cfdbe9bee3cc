// Where the tiles of a Winograd conv lie in its input and its output.
#pragma once

#include <algorithm>

#include "backends/gpu/schedules/arithmetic.h"
#include "backends/gpu/schedules/moments.h"
#include "lib/kernel/winograd_policy.h"

namespace kiln::gpu {

/// A tile lies `at` an index of `conv.grid`, and a `position` is an index within it.
struct WinogradTiles {
  Kernel& kernel;
  WinogradShape conv{kernel.node, kernel.node.choice.config};

  /// `k` runs over the taps of the axes that are not transformed, and within each over the channels.
  Expr loadInput(LoopBuilder& code, const Exprs& at, Expr k, const Exprs& position, Expr mask) const {
    const Exprs tap = unflatten(k / conv.inPerGroup, toShape(conv.tiling.taps()));
    Exprs index = {at[0], k % conv.inPerGroup};
    for (int axis = 0; axis < conv.window.rank(); ++axis) {
      index.push_back(conv.window.source(axis, at[axis + 1] * conv.tile[axis], tap[axis]) + position[axis]);
      mask = mask && index.back() >= 0 && index.back() < conv.input[axis + 2];
    }
    return kernel.ports.load(code, 0, index, mask);
  }

  Stored storeOutput(LoopBuilder& code, const Exprs& at, Expr channel, const Exprs& position, Expr value,
                     Expr mask) const {
    Exprs index = {at[0], channel};
    for (int axis = 0; axis < conv.window.rank(); ++axis) {
      index.push_back(at[axis + 1] * conv.tile[axis] + position[axis]);
      if (conv.window.size[axis] % conv.tile[axis] != 0) mask = mask && index.back() < conv.window.size[axis];
    }
    return {kernel.ports.store(code, index, value, mask), mask};
  }

  Expr numberOf(const Exprs& point) const { return flatten(point, toShape(conv.tiling.points())); }

  /// One for each axis.
  std::vector<Matrix> matrices(Matrix WinogradMatrices::* which) const {
    std::vector<Matrix> all;
    for (const WinogradAxis& axis : conv.tiling.axes)
      all.push_back(axis.isTransformed() ? axis.matrices(DType::F32).*which : Matrix{{1}});
    return all;
  }
};

/// What the GPU's Winograd convs share.
class WinogradOnEngine : public WinogradImplementation {
 public:
  WinogradOnEngine(std::string name, Engine engine)
      : WinogradImplementation(std::move(name), "conv"), engine_(engine) {}

  std::string refusal(const Node& node, const Target& target) const override {
    const std::string reason = Arithmetic::refusal(engine_, node, target);
    return reason.empty() ? WinogradImplementation::refusal(node, target) : reason;
  }
  bool roundsOperands(const Node& node) const final { return gpu::roundsOperands(engine_, node); }

 protected:
  bool usesTensorCores() const final { return engine_ == Engine::TensorCores; }
  /// Only such tiles are offered, which keeps the search short.
  static bool hasEvenTile(const WinogradShape& conv) {
    return std::ranges::none_of(conv.tile, [](int64_t size) { return size > 1 && size % 2 == 1; });
  }

  const Engine engine_;
};

}  // namespace kiln::gpu
