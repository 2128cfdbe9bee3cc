// What the implementations that are one GEMM have in common.
#pragma once

#include "backends/gpu/schedules/costs.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/ops.h"
#include "lib/graph/packed_ops.h"

namespace kiln::gpu {

class GemmImplementation : public Implementation {
 public:
  GemmImplementation(std::string name, OpName op, Engine engine)
      : Implementation(std::move(name), op), engine_(engine) {}

  std::vector<Config> configs(const Node& node, const Target& target) const override {
    return gemmConfigs(problemOf(node, target), target);
  }
  double seconds(const Node& node, const Config& config, const Target& target) const override {
    return gemmSeconds(problemOf(node, target), config, target);
  }
  std::vector<Config> neighbors(const Node& node, const Config& config, const Target& target) const override {
    return gemmNeighbors(problemOf(node, target), config, target);
  }

 protected:
  virtual GemmProblem problemOf(const Node& node, const Target& target) const = 0;
  Arithmetic arithmeticOf(const Node& node, const Target& target) const {
    return Arithmetic::of(engine_, node, target);
  }

  /// `node` as `op` on a prepared weight.
  static Val withWeight(OpName op, const Node& node, Val weight) {
    const Val product = ops::withPreparedWeight(op, node, weight);
    return isIntegerProduct(node) ? ops::withoutZeroPoint(product, node, node.inputs[0]->dtype()) : product;
  }

  const Engine engine_;
};

}  // namespace kiln::gpu
