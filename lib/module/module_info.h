// What a module says about itself, read from its file without running its code.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "lib/support/tensor.h"

namespace kiln {

struct DimInfo {
  std::string name;  ///< Empty for a fixed size.
  int64_t min = 0, typical = 0, max = 0;
};

struct PortInfo {
  std::string name;
  DType dtype = DType::F32;
  std::vector<DimInfo> dims;
  bool dependsOnData = false;
};

struct KernelInfo {
  std::string name, impl, config;
  std::vector<std::string> nodes;
  double flops = 0, bytes = 0;
  /// On a CPU: for some numbers of threads, the tasks of each launch at typical sizes.
  std::map<std::string, std::vector<int64_t>> tasks;
  double peakFlops = 0;  ///< See KernelSummary. 0 if the module does not say.
};

struct ModuleInfo {
  std::string json;
  std::string kilnVersion, target, precision, triple, os;
  std::vector<std::string> cpuFeatures, libraries;
  std::vector<PortInfo> inputs, outputs;
  std::vector<KernelInfo> kernels;
  int64_t weightBytes = 0, arenaBytes = 0, growingBuffers = 0, imageBytes = 0;
  std::vector<std::pair<std::string, std::string>> buildOptions;
  std::vector<std::string> variants;  ///< The targets that it holds code for. The rest is about `target`.
  bool hasWeightsFile = false;
  std::vector<int> cudaArchitectures;
  int cudaDriver =
      0;  ///< The oldest that loads its cubins: 12000 for that of CUDA 12.0; 0 if it does not say.
  std::string weightsChecksum;  ///< Empty if it was written before modules had checksums.
};

/// Refuses a file that is cut short or is not a module.
ModuleInfo readModuleInfo(const std::string& path);
ModuleInfo parseModuleInfo(std::string json);

}  // namespace kiln
