// The inputs that a model is verified on.
#pragma once

#include "lib/graph/graph.h"
#include "lib/module/inputs.h"

namespace kiln {

struct DataSet {
  std::string name;
  std::vector<Tensor> inputs;
  std::vector<Tensor> expected;  ///< Empty: the reference evaluator's.
};

/// The test_data_set_N of an ONNX test folder, in order, for a module with these ports.
std::vector<DataSet> readDataSets(const std::string& folder, const ModuleInfo& module);

/// Makes up the inputs that are not given. One that indexes a tensor covers that tensor's extent.
DataSet seededDataSet(const Graph& graph, const std::vector<PortInfo>& ports, const GivenInputs& given,
                      uint64_t seed, const Sizes& guessed = {});

}  // namespace kiln
