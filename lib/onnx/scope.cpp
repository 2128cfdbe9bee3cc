#include "lib/onnx/scope.h"

#include <algorithm>

#include "lib/onnx/forms.h"
#include "lib/onnx/limits.h"
#include "lib/onnx/op_table.h"
#include "lib/support/error.h"

namespace kiln::frontend {

Item Item::sequenceOf(Vals elements) {
  Item item;
  item.sequence = std::move(elements);
  return item;
}

Scope::Scope(const SourceModel& model, Region& region, ImportState& state)
    : model_(model), region_(region), opsets_(&model.opsets), state_(state) {}

Scope::Scope(Scope& parent, Region& region)
    : model_(parent.model_),
      region_(region),
      parent_(&parent),
      opsets_(parent.opsets_),
      callAttributes_(parent.callAttributes_),
      prefix_(parent.prefix_),
      depth_(parent.depth_ + 1),
      state_(parent.state_) {
  if (depth_ > kMaxNesting) fail("subgraphs and functions nest deeper than Kiln's limit of {}", kMaxNesting);
}

Items Scope::run(const SourceGraph& graph, const Items& arguments) {
  graph_ = &graph;
  if (arguments.size() != graph.inputs.size()) {
    fail("the subgraph takes {} inputs, but is given {}", graph.inputs.size(), arguments.size());
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = graph.inputs[i].name;
    if (arguments[i].present() || !graph.initializers.contains(name)) items_[name] = bring(arguments[i]);
  }
  const Names origins = region_.g.origins;
  for (const SourceNode& node : graph.nodes) {
    region_.g.origins = {prefix_ + node.name};
    withContext(fmt::format("node '{}' ({})", node.name, node.op), [&] { importNode(node); });
  }
  region_.g.origins = origins;
  Items results;
  for (const SourceValue& output : graph.outputs) {
    if (!results.emplace_back(bring(find(output.name))).forms.empty())
      fail("{} '{}'", kRankVaries, output.name);
  }
  return results;
}

Attributes Scope::attributesOf(const SourceNode& node) const {
  Attributes resolved;
  for (const auto& [name, attribute] : node.attributes) {
    const auto* reference = std::get_if<AttributeReference>(&attribute);
    if (reference == nullptr) {
      resolved[name] = attribute;
    } else if (callAttributes_ == nullptr) {
      fail("attribute '{}' refers to a function's attribute, but the node is in no function", name);
    } else if (const auto given = callAttributes_->find(reference->name); given != callAttributes_->end()) {
      resolved[name] = given->second;
    }
  }
  return resolved;
}

Item Scope::find(const std::string& name) {
  if (const auto found = items_.find(name); found != items_.end()) return found->second;
  if (graph_ != nullptr && graph_->initializers.contains(name)) {
    define(name, region_.g.constant(graph_->initializers.at(name)()));
    return items_.at(name);
  }
  if (parent_ == nullptr) fail("'{}' is not defined by any node, input or initializer", name);
  return parent_->find(name);
}

Item Scope::bring(Item item) const {
  item.tensor = region_.bring(item.tensor);
  item.stacked = region_.bring(item.stacked);
  if (item.sequence) {
    for (Val& element : *item.sequence) element = region_.bring(element);
  }
  return item;
}

Items Scope::outputsOf(const SourceNode& node, Items inputs) {
  if (++state_.nodesImported > kMaxNodes)
    fail("the model expands to more than Kiln's limit of {} nodes", kMaxNodes);
  const auto varying = std::ranges::find_if(inputs, [](const Item& item) { return !item.forms.empty(); });
  if (varying != inputs.end()) {
    const std::string& name = node.inputs[varying - inputs.begin()];
    return forEachForm(*this, *varying, [&](Scope& scope, Val settled) {
      Items own;
      for (size_t i = 0; i < inputs.size(); ++i)
        own.push_back(node.inputs[i] == name ? settled : scope.bring(inputs[i]));
      Items outputs = scope.outputsOf(node, own);
      outputs.resize(std::min(outputs.size(), node.outputs.size()));
      return outputs;
    });
  }
  if (const SourceFunction* function = model_.functionFor(node))
    return callFunction(node, *function, std::move(inputs));
  Call call(*this, node, opsets_->at(node.domain), std::move(inputs));
  Items outputs = findOnnxOp(node.fullOp())->import(call).items;
  call.checkEverythingWasRead();
  return outputs;
}

void Scope::importNode(const SourceNode& node) {
  Items inputs;
  for (const std::string& name : node.inputs) inputs.push_back(name.empty() ? Item() : bring(find(name)));
  const Items outputs = outputsOf(node, std::move(inputs));
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i].empty()) continue;
    if (i >= outputs.size())
      fail("it lists {} outputs, but has only {}", node.outputs.size(), outputs.size());
    define(node.outputs[i], outputs[i]);
  }
}

Items Scope::callFunction(const SourceNode& node, const SourceFunction& function, Items arguments) {
  Attributes attributes = attributesOf(node);
  for (const auto& [name, given] : attributes) {
    if (!function.defaults.contains(name)) fail("the function has no attribute '{}'", name);
  }
  for (const auto& [name, fallback] : function.defaults) {
    if (!std::holds_alternative<std::monostate>(fallback)) attributes.emplace(name, fallback);
  }
  Scope body(*this, region_);
  body.parent_ = nullptr;
  body.opsets_ = &function.opsets;
  body.callAttributes_ = &attributes;
  body.prefix_ += node.name + "/";
  arguments.resize(std::max(arguments.size(), function.body.inputs.size()));
  return body.run(function.body, arguments);
}

void Scope::define(const std::string& name, Item item) {
  if (Val& tensor = item.tensor; tensor.defined() && item.forms.empty()) {
    if (tensor.rank() > kMaxRank)
      fail("'{}' has rank {}, and Kiln's limit is {}", name, tensor.rank(), kMaxRank);
    tensor = region_.simplified(tensor);
    if (tensor->name.empty()) tensor->name = prefix_ + name;
  }
  items_[name] = std::move(item);
}

}  // namespace kiln::frontend
