// kiln inspect
#include <nlohmann/json.hpp>

#include <algorithm>

#include "lib/debug/model_facts.h"
#include "lib/module/module_file.h"
#include "lib/module/module_info.h"
#include "lib/support/text.h"
#include "lib/target/gpu_spec.h"
#include "tools/cli/commands.h"
#include "tools/cli/display.h"
#include "tools/cli/launch_table.h"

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

void printSummary(const ModuleInfo& info, Checked checked) {
  std::vector<Row> rows = {
      {"target", fmt::format("{} in {}, by Kiln {}", info.target, info.precision, info.kilnVersion)},
      {"system", info.os},
      {"processor", fmt::format("{} {}", info.triple, join(info.cpuFeatures, " "))},
      {"libraries", join(info.libraries, " ")}};
  if (info.cudaDriver > 0) {
    rows.push_back(
        {"driver", fmt::format("NVIDIA's for CUDA {}.0 or later, with code for {}", info.cudaDriver / 1000,
                               join(info.cudaArchitectures, " ", smName))});
  }
  if (info.variants.size() > 1) rows.push_back({"variants", join(info.variants, " ")});
  addPorts(rows, "input", info.inputs);
  addPorts(rows, "output", info.outputs);
  addSymbols(rows, info.inputs);
  rows.push_back(
      {"weights", displayBytes(info.weightBytes) + (info.hasWeightsFile ? ", in a separate file" : "")});
  rows.push_back({"checked", std::string(toString(checked))});
  rows.push_back({"activations", displayBytes(info.arenaBytes)});
  if (info.imageBytes > 0) rows.back()[1] += fmt::format(", and {} in images", displayBytes(info.imageBytes));
  if (info.growingBuffers > 0)
    rows.back()[1] += fmt::format(", and {} buffers sized at run time", info.growingBuffers);
  for (const auto& [name, value] : info.buildOptions)
    rows.push_back({"option", displayName(name + " " + value)});
  printTable(rows, "ll");
}

// For each launch, the share of the threads' time that equal tasks keep them busy.
std::string balanceOf(const std::vector<int64_t>& tasks, int64_t threads) {
  return join(tasks, " ", [&](int64_t count) {
    return fmt::format("{}%", 100 * count / std::max(threads, (count + threads - 1) / threads * threads));
  });
}

void printKernels(const ModuleInfo& info) {
  std::vector<Row> rows = {{"kernel", "impl", "MFLOP", "nodes"}};
  const auto planned =
      std::ranges::find_if(info.kernels, [](const KernelInfo& kernel) { return !kernel.tasks.empty(); });
  const Row threadCounts = planned != info.kernels.end() ? Row{"16", "64"} : Row{};
  for (const std::string& threads : threadCounts) rows[0].insert(rows[0].end() - 1, "busy on " + threads);
  for (const KernelInfo& kernel : info.kernels) {
    Row& row = rows.emplace_back(
        Row{displayName(kernel.name), kernel.impl, fmt::format("{:.1f}", kernel.flops / 1e6)});
    for (const std::string& threads : threadCounts)
      row.push_back(kernel.tasks.contains(threads) ? balanceOf(kernel.tasks.at(threads), std::stoi(threads))
                                                   : "");
    row.push_back(join(kernel.nodes, ", ", displayName));
  }
  printTable(rows, "llrlll");
}

void printModel(const ModelFacts& facts) {
  const ModelSummary& summary = facts.summary;
  std::vector<Row> rows = {{"producer", displayName(summary.producer)}};
  for (const auto& [domain, version] : summary.opsets)
    rows.push_back({"opset", fmt::format("{} {}", displayName(domain), version)});
  for (const auto& [name, type] : summary.inputs)
    rows.push_back({"input", displayName(name) + " " + displayName(type)});
  for (const auto& [name, type] : summary.outputs)
    rows.push_back({"output", displayName(name) + " " + displayName(type)});
  for (const std::string& symbol : summary.symbols) rows.push_back({"symbol", displayName(symbol)});
  for (const std::string& file : summary.externalFiles) rows.push_back({"external data", displayName(file)});
  for (const auto& [op, nodes] : summary.unsupported)
    rows.push_back({"unsupported", displayName(op) + ": " + join(nodes, ", ", displayName)});
  if (facts.obstacle.empty()) {
    const std::string sizes = join(facts.typicalSizes, "", [](const auto& size) {
      return fmt::format(", with {}={}", displayName(size.first), size.second);
    });
    rows.push_back({"weights", displayBytes(facts.weightBytes)});
    rows.push_back({"MFLOP", fmt::format("{:.1f}{}", facts.flops / 1e6, sizes)});
  } else if (summary.unsupported.empty()) {
    rows.push_back({"cannot import", displayName(facts.obstacle)});
  }
  printTable(rows, "ll");

  rows = {{"op", "count"}};
  for (const auto& [op, count] : summary.opCounts) rows.push_back({displayName(op), std::to_string(count)});
  fmt::print("\n");
  printTable(rows, "lr");
}

void printModelJson(const ModelFacts& facts) {
  using Json = nlohmann::ordered_json;
  const auto listOf = [](const std::vector<ModelSummary::Port>& ports) {
    Json list = Json::array();
    for (const auto& [name, type] : ports) list.push_back({{"name", name}, {"type", type}});
    return list;
  };
  const ModelSummary& summary = facts.summary;
  Json report = {{"producer", summary.producer},       {"opsets", summary.opsets},
                 {"inputs", listOf(summary.inputs)},   {"outputs", listOf(summary.outputs)},
                 {"symbols", summary.symbols},         {"op_counts", summary.opCounts},
                 {"unsupported", summary.unsupported}, {"external_files", summary.externalFiles}};
  report.update(facts.obstacle.empty() ? Json{{"weight_bytes", facts.weightBytes},
                                              {"flops", facts.flops},
                                              {"typical_sizes", facts.typicalSizes}}
                                       : Json{{"import_error", facts.obstacle}});
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

int inspect(const InspectArguments& arguments) {
  if (!looksLikeModule(arguments.path)) {
    const ModelFacts facts = gatherFacts(arguments.path);
    arguments.json ? printModelJson(facts) : printModel(facts);
    return kSuccess;
  }
  const Checked checked = verifyChecksums(arguments.path);
  const ModuleInfo info = readModuleInfo(arguments.path);
  if (arguments.json) {
    fmt::print("{}\n", info.json);
    return kSuccess;
  }
  printSummary(info, checked);
  fmt::print("\n");
  printKernels(info);
  printLaunches(info);
  return kSuccess;
}

}  // namespace kiln::cli
