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

  /// `node` as `op` on a prepared weight. Where precision is lowered, the input is converted beforehand if
  /// its producer can do that or if the GEMM reads it several times; it then goes by `cp.async`.
  Val withWeight(OpName op, const Node& node, Val weight, int64_t readsPerPanel, const Target& target) const {
    constexpr int64_t kReadsThatRepayAKernel = 4;
    const GemmProblem problem = problemOf(node, target);
    const Val x = weight.builder().wrap(node.inputs[0]);
    if (isIntegerProduct(node))
      return ops::withoutZeroPoint(ops::withPreparedWeight(op, node, weight), node, x.dtype());
    const int64_t reads = readsPerPanel * ceilDiv(problem.n, node.choice.config.at("tile_n")).value();
    const bool isFree = x->uses == 1 && x->producer != nullptr;
    const bool converts =
        problem.runA % problem.arithmetic.chunk() == 0 && (isFree || reads >= kReadsThatRepayAKernel);
    const Val result =
        ops::withPreparedWeight(op, node, weight, {}, converts ? problem.arithmetic.narrow(x) : x);
    return ops::cast(result, x.dtype());  // Fused, this keeps the F32 sums from being rounded.
  }

  const Engine engine_;
};

}  // namespace kiln::gpu
