// The importer reads the file into plain data (source.h), declares the inputs (model_inputs.h), and walks the
// nodes (scope.h), handing each to its row of the table (op_table.h). It infers every type itself, so stale
// or missing value_info does not matter.
#include "lib/onnx/importer.h"

#include <algorithm>

#include "lib/graph/rewrite.h"
#include "lib/onnx/forms.h"
#include "lib/onnx/limits.h"
#include "lib/onnx/model_inputs.h"
#include "lib/onnx/op_table.h"
#include "lib/onnx/tied_dims.h"
#include "lib/support/text.h"

namespace kiln {
namespace frontend {
namespace {

void requireSupported(const SourceModel& source) {
  if (const auto opset = source.opsets.find("");
      opset != source.opsets.end() && opset->second > kNewestOpset) {
    fail("the model uses opset {}, but the newest that Kiln knows is {}; export it for that one",
         opset->second, kNewestOpset);
  }
  std::string list;
  for (const auto& [op, nodes] : unsupportedNodes(source)) {
    list += fmt::format("\n  {}: {} '{}'", op, nodes.size() == 1 ? "node" : "nodes", join(nodes, "', '"));
  }
  if (!list.empty()) fail("the model uses ops that are not supported (see docs/operators.md):{}", list);
}

Val declareSeed(const SourceGraph& graph, const std::string& name, GraphBuilder& g) {
  if (name.empty()) return {};
  if (std::ranges::count(graph.inputs, name, &SourceValue::name) > 0)
    fail("the model has an input '{}' already; give --seed-input another name", name);
  return g.param({DType::I64, {}}, name);
}

Model importOnce(const SourceModel& source, const ImportOptions& options, const DimGroups& groups,
                 ImportState& state) {
  Region region;
  const Items inputs = declareInputs(source.graph, options, groups, region.g);
  state.seed = declareSeed(source.graph, options.seedInput, region.g);
  state.repeatsDraws = options.repeatsDraws;
  const Items results = Scope(source, region, state).run(source.graph, inputs);
  Model model;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = model.outputNames.emplace_back(source.graph.outputs[i].name);
    if (!results[i].tensor.defined()) {
      fail("output '{}' is {}, but a module returns only tensors", name,
           results[i].sequence ? "a sequence" : "an empty optional");
    }
    region.graph.results.push_back(results[i].tensor.value());
  }
  model.graph = std::move(region.graph);
  rewrite(model.graph, [](GraphBuilder&, Node&) { return Vals(); });  // Drops the shape arithmetic.
  return model;
}

// Where a tensor's forms never come back to one rank, a Squeeze is instead guarded to keep its dynamic sizes,
// and then an If is refused.
Model importWithForms(const SourceModel& source, const ImportOptions& options, const DimGroups& groups) {
  for (ImportState state : {ImportState{.squeezeHasForms = true, .ifHasForms = true}, {.ifHasForms = true}}) {
    try {
      return importOnce(source, options, groups, state);
    } catch (const UserError& error) {
      const bool isAboutForms = std::string_view(error.what()).find(kRankVaries) != std::string_view::npos;
      if (!state.madeForms || (!isAboutForms && !state.squeezeHasForms)) throw;
    }
  }
  ImportState state;
  return importOnce(source, options, groups, state);
}

DimGroups dimGroupsOf(const SourceModel& source, const ImportOptions& options) {
  const DimGroups apart = repeatedDims(source.graph, options);
  if (apart.empty()) return {};
  try {
    // The shapes that the user gives would hide the guards.
    ImportOptions unpinned = options;
    std::erase_if(unpinned.inputShapes, [&](const auto& given) {
      const auto input = std::ranges::find(source.graph.inputs, given.first, &SourceValue::name);
      return input != source.graph.inputs.end() && input->shape.has_value();
    });
    return mergeTiedDims(apart, importWithForms(source, unpinned, apart).graph);
  } catch (const UserError&) {
    return {};  // It may need to know that they are equal.
  }
}

Model importSource(const SourceModel& source, const ImportOptions& options) {
  requireSupported(source);
  if (source.graph.outputs.empty()) fail("the model has no outputs");
  return importWithForms(source, options, dimGroupsOf(source, options));
}

}  // namespace
}  // namespace frontend

Model importModel(const std::string& path, const ImportOptions& options) {
  const frontend::SourceModel source = frontend::readSource(path);
  return withContext(path, [&] { return frontend::importSource(source, options); });
}

}  // namespace kiln
