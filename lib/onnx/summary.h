// What an ONNX file holds, found without importing it. A model that Kiln cannot compile has a summary too.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kiln {

struct ModelSummary {
  struct Port {
    std::string name;
    std::string type;  ///< As the file declares it, such as "f32[batch, 3, 224, 224]".
  };

  std::string producer;
  std::map<std::string, int64_t> opsets;  ///< By domain; the default one is "ai.onnx".
  std::vector<Port> inputs, outputs;      ///< An input that has an initializer is left out.
  std::vector<std::string> symbols;       ///< The names that `--dim` takes.
  /// Subgraphs count, and each function's body counts once.
  std::map<std::string, int64_t> opCounts;
  /// The names of the nodes that Kiln cannot import, by op.
  std::map<std::string, std::vector<std::string>> unsupported;
  /// The files of external data. With the model file, they are all that importing reads.
  std::vector<std::string> externalFiles;
};

ModelSummary summarizeModel(const std::string& path);

}  // namespace kiln
