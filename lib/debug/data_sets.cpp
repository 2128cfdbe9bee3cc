#include "lib/debug/data_sets.h"

#include <algorithm>
#include <filesystem>
#include <random>

#include "lib/graph/ops.h"
#include "lib/module/tensor_files.h"
#include "lib/onnx/summary.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

DataSet readDataSet(const fs::path& folder, const ModelSummary& model, const ModuleInfo& module) {
  const auto file = [&](const char* stem, size_t number) {
    return fmt::format("{}/{}_{}.pb", folder.string(), stem, number);
  };
  DataSet set{folder.filename()};
  for (const PortInfo& port : module.inputs) {
    // The files are numbered as the model's inputs, some of which --const may have taken away.
    const auto declared = std::ranges::find(model.inputs, port.name, &ModelSummary::Port::name);
    if (declared == model.inputs.end()) {  // The seed that --seed-input adds.
      set.inputs.emplace_back(port.dtype, Ints{});
      continue;
    }
    set.inputs.push_back(
        narrowedTo(port.dtype, readTensorFile(file("input", declared - model.inputs.begin()))));
  }
  for (size_t i = 0; i < module.outputs.size() && fs::exists(file("output", 0)); ++i)
    set.expected.push_back(readTensorFile(file("output", i)));
  return set;
}

const Value* beforeViewsAndCasts(const Value* value) {
  const Node* producer = value->producer;
  const bool keepsNumbers =
      producer != nullptr && (producer->op->pattern == Pattern::View || producer->is("cast"));
  return keepsNumbers && !producer->inputs.empty() ? beforeViewsAndCasts(producer->inputs[0]) : value;
}

/// The shortest axis that each value is used to index.
std::unordered_map<const Value*, int64_t> indexLimits(const Graph& graph, const Substitution& sizes) {
  std::unordered_map<const Value*, int64_t> limits;
  for (const auto& node : graph.nodes) {
    if (!node->is("gather") && !node->is("scatter")) continue;
    const Ints& from = node->get<Ints>("from");
    size_t next = node->is("gather") ? 1 : 2;
    for (size_t axis = 0; axis < from.size(); ++axis) {
      if (from[axis] != ops::kIndexed) continue;
      const int64_t extent = substitute(node->inputs[0]->shape()[axis], sizes).asInt().value_or(1);
      int64_t& limit = limits.try_emplace(beforeViewsAndCasts(node->inputs[next++]), extent).first->second;
      limit = std::min(limit, extent);
    }
  }
  return limits;
}

}  // namespace

std::vector<DataSet> readDataSets(const std::string& folder, const ModuleInfo& module) {
  std::vector<std::string> paths;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().filename().string().starts_with("test_data_set_")) paths.push_back(entry.path());
  }
  if (error) fail("cannot list '{}': {}", folder, error.message());
  std::ranges::sort(paths, {}, [](const std::string& path) { return std::pair(path.size(), path); });
  const ModelSummary model = summarizeModel(folder + "/model.onnx");
  std::vector<DataSet> sets;
  for (const std::string& path : paths) sets.push_back(readDataSet(path, model, module));
  return sets;
}

DataSet seededDataSet(const Graph& graph, const std::vector<PortInfo>& ports, const GivenInputs& given,
                      uint64_t seed, const Sizes& guessed) {
  const bool allGiven = !given.empty() && std::ranges::all_of(given, &std::optional<Tensor>::has_value);
  DataSet set{allGiven ? "given inputs" : fmt::format("seed {}", seed),
              completeInputs(ports, given, seed, guessed)};
  Substitution sizes;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Shape& shape = graph.params[i]->shape();
    for (int axis = 0; axis < std::min<int>(std::ssize(shape), set.inputs[i].rank()); ++axis) {
      if (!shape[axis].isConst()) sizes[shape[axis]] = set.inputs[i].shape()[axis];
    }
  }
  const auto limits = indexLimits(graph, sizes);
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < ports.size(); ++i) {
    const auto limit = limits.find(graph.params[i].get());
    Tensor& input = set.inputs[i];
    if (given[i] || limit == limits.end() || limit->second == 0 || !isInteger(input.dtype())) continue;
    const uint64_t count = std::min<uint64_t>(limit->second, uint64_t{1} << (bitsOf(input.dtype()) - 1));
    for (int64_t j = 0; j < input.size(); ++j) input.setInt(j, static_cast<int64_t>(random() % count));
  }
  return set;
}

}  // namespace kiln
