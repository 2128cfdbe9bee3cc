// What the implementations that are one GEMM have in common.
#pragma once

#include <algorithm>
#include <cmath>

#include "backends/gpu/schedules/gemm_costs.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"
#include "lib/kernel/conv_shape.h"

namespace kiln::gpu {

class GemmImplementation : public Implementation {
 public:
  GemmImplementation(std::string name, OpName op, Engine engine)
      : Implementation(std::move(name), op), engine_(engine) {}

  std::string refusal(const Node& node, const Target& target) const override {
    return Arithmetic::refusal(engine_, node, target);
  }
  std::vector<Config> configs(const Node& node, const Target& target) const override {
    return gemmConfigs(problemOf(node, target), target);
  }
  double seconds(const Node& node, const Config& config, const Target& target) const override {
    return gemmSeconds(problemOf(node, target), config, target);
  }
  std::vector<Config> neighbors(const Node& node, const Config& config, const Target& target) const override {
    return gemmNeighbors(problemOf(node, target), config, target);
  }
  bool roundsOperands(const Node& node) const override { return gpu::roundsOperands(engine_, node); }

 protected:
  virtual GemmProblem problemOf(const Node& node, const Target& target) const = 0;
  Arithmetic arithmeticOf(const Node& node, const Target& target) const {
    return Arithmetic::of(engine_, node, target);
  }

  /// `node` as `op` on its weight in panels.
  Val withPanels(OpName op, const Node& node, Val panels, const Target& target) const {
    const Val weight = preparedPanels(panels, node.choice.config, arithmeticOf(node, target));
    const Val product = ops::withPreparedWeight(op, node, weight);
    return isIntegerProduct(node) ? ops::withoutZeroPoint(product, node, node.inputs[0]->dtype()) : product;
  }

  const Engine engine_;
};

/// A conv that stages each input several times, once for each tile of columns or each patch around it. Where
/// computing a prologue that often takes longer than storing its result, it is a kernel of its own.
class GemmConv : public GemmImplementation {
 public:
  GemmConv(std::string name, OpName op, Engine engine, const Target& target)
      : GemmImplementation(std::move(name), op, engine), target_(target) {}

  std::string refusal(const Node& node, const Target& target) const override {
    return ConvShape::isKnown(node) ? GemmImplementation::refusal(node, target)
                                    : "the number of channels is not fixed";
  }
  std::vector<Config> configs(const Node& node, const Target& target) const override {
    const GemmProblem problem = problemOf(node, target);
    std::vector<Config> all = gemmConfigs(problem, target);
    for (Config& config : gemmConfigs(withoutPrologue(problem), target)) {
      if (std::ranges::count(all, config) == 0) all.push_back(std::move(config));
    }
    return all;
  }
  double seconds(const Node& node, const Config& config, const Target& target) const override {
    const auto [fused, apart] = secondsOfBoth(node, config, target);
    return std::min(fused, apart);
  }

  Layout outputLayout(const Node& node) const override { return channelsLast(node); }

 protected:
  bool gainsByPrologue(const Node& node) const {
    const auto [fused, apart] = secondsOfBoth(node, node.choice.config, target_);
    return fused <= apart;
  }

 private:
  static GemmProblem withoutPrologue(GemmProblem problem) {
    problem.prologueInstructions = 0;
    return problem;
  }

  std::pair<double, double> secondsOfBoth(const Node& node, const Config& config,
                                          const Target& target) const {
    const GemmProblem problem = problemOf(node, target);
    const double fused = gemmSeconds(problem, config, target), bytes = storedBytes(node.inputs[0], target);
    if (problem.prologueInstructions == 0) return {fused, fused};
    const double apart = streamSeconds({bytes, bytes, 2 * bytes}, target) +
                         gemmSeconds(withoutPrologue(problem), config, target);
    return {fitsInRegisters(problem, config, target) ? fused : INFINITY, apart};
  }

  const Target& target_;
};

}  // namespace kiln::gpu
