// kiln inspect
#include <algorithm>

#include "lib/module/module_info.h"
#include "lib/support/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/display.h"

namespace kiln::cli {
namespace {

std::string dimText(const DimInfo& dim) {
  return dim.name.empty() ? std::to_string(dim.min) : displayName(dim.name);
}

void addPorts(std::vector<Row>& rows, const char* role, const std::vector<PortInfo>& ports) {
  for (const PortInfo& port : ports) {
    rows.push_back({role, fmt::format("{} {}[{}]{}", displayName(port.name), nameOf(port.dtype),
                                      join(port.dims, ", ", dimText),
                                      port.dependsOnData ? " (shape depends on data)" : "")});
  }
}

void addSymbols(std::vector<Row>& rows, const std::vector<PortInfo>& inputs) {
  for (const PortInfo& port : inputs) {
    for (const DimInfo& dim : port.dims) {
      const Row row = {"symbol", fmt::format("{} from {} to {}, typically {}", dimText(dim), dim.min, dim.max,
                                             dim.typical)};
      if (!dim.name.empty() && std::ranges::count(rows, row) == 0) rows.push_back(row);
    }
  }
}

void printSummary(const ModuleInfo& info) {
  std::vector<Row> rows = {
      {"target", fmt::format("{} in {}, by Kiln {}", info.target, info.precision, info.kilnVersion)},
      {"processor", fmt::format("{} {}", info.triple, join(info.cpuFeatures, " "))},
      {"libraries", join(info.libraries, " ")}};
  addPorts(rows, "input", info.inputs);
  addPorts(rows, "output", info.outputs);
  addSymbols(rows, info.inputs);
  rows.push_back({"weights", displayBytes(info.weightBytes)});
  rows.push_back({"activations", displayBytes(info.arenaBytes)});
  if (info.growingBuffers > 0)
    rows.back()[1] += fmt::format(", and {} buffers sized at run time", info.growingBuffers);
  for (const auto& [name, value] : info.buildOptions)
    rows.push_back({"option", displayName(name + " " + value)});
  printTable(rows, "ll");
}

void printKernels(const ModuleInfo& info) {
  std::vector<Row> rows = {{"kernel", "impl", "MFLOP", "nodes"}};
  for (const KernelInfo& kernel : info.kernels) {
    rows.push_back({displayName(kernel.name), kernel.impl, fmt::format("{:.1f}", kernel.flops / 1e6),
                    join(kernel.nodes, ", ", displayName)});
  }
  printTable(rows, "llrl");
}

}  // namespace

int inspect(const InspectArguments& arguments) {
  const ModuleInfo info = readModuleInfo(arguments.path);
  if (arguments.json) {
    fmt::print("{}\n", info.json);
    return kSuccess;
  }
  printSummary(info);
  fmt::print("\n");
  printKernels(info);
  return kSuccess;
}

}  // namespace kiln::cli
