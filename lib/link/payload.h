// Encodes a plan as the payload of lib/runtime/format.h: tables, and then weights.
#pragma once

#include <unordered_map>

#include "lib/kernel/device_code.h"
#include "lib/kernel/plan.h"
#include "lib/link/library.h"
#include "lib/link/table_writer.h"
#include "lib/target/target.h"

namespace kiln {

struct Weights {
  std::vector<Tensor> tensors;  ///< In order, each padded by `alignStorage`.
  std::unordered_map<const std::byte*, int64_t> offsets;
  int64_t bytes = 0;
};

/// Constants that share their memory share their place.
Weights layOutWeights(const Plan& plan);

std::string encodeTables(const Plan& plan, const DeviceCode& code, const Target& target,
                         const Weights& weights, const FunctionPositions& functions,
                         const std::string& metadata);

}  // namespace kiln
