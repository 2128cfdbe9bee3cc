// The folder that --dump-dir fills. Each file is written as soon as it is known, so it outlives a failure.
#pragma once

#include "lib/dump/report.h"
#include "lib/graph/text.h"
#include "passes/plan/passes.h"

namespace kiln {

class DumpFolder {
 public:
  /// `profilePath` may be empty.
  DumpFolder(std::string path, const std::string& profilePath);

  void addGraph(size_t number, const std::string& pass, const Model& model);
  void addPlan(const Plan& plan, const Graph& graph, const std::vector<KernelSite>& sites);
  void addSource(const std::string& name, std::string_view text);
  void writeReport(const std::string& failure = "");

 private:
  void write(const std::string& name, std::string_view bytes) const;
  std::string storeConstant(const Tensor& tensor);

  std::string path_;
  size_t nextNumber_ = 0;
  /// By the address of their data, which the tensor keeps from being used again.
  std::map<const std::byte*, std::pair<Tensor, std::string>> constants_, earlierConstants_;
  Report report_;
};

/// Reads a graph's text, with the constants that lie beside it.
ParsedModel readDumpedModel(const std::string& path);

}  // namespace kiln
