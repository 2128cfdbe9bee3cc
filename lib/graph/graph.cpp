#include "lib/graph/graph.h"

#include <unordered_map>
#include <unordered_set>

#include "lib/graph/op.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {

const Tensor* Value::constant() const {
  return producedBy("constant") != nullptr ? &producer->get<Tensor>("value") : nullptr;
}

Node* Value::producedBy(OpName op) const {
  return producer != nullptr && producer->is(op) ? producer : nullptr;
}

Value* Graph::addParam(TensorType type, std::string name) {
  return params.emplace_back(new Value{.type = std::move(type), .name = std::move(name)}).get();
}

bool Node::is(OpName name) const { return op->name == name; }

const Attr& Node::attr(std::string_view name) const {
  const auto found = attrs.find(name);
  if (found == attrs.end()) bug("{} has no attribute '{}'", op->name, name);
  return found->second;
}

std::unique_ptr<Node> clone(const Node& node, Values inputs) {
  std::unique_ptr<Node> copy(new Node{.op = node.op,
                                      .inputs = std::move(inputs),
                                      .attrs = node.attrs,
                                      .origins = node.origins,
                                      .choice = node.choice,
                                      .marks = node.marks});
  for (const Graph& region : node.regions) copy->regions.push_back(clone(region));
  for (const auto& output : node.outputs)
    copy->outputs.emplace_back(new Value{output->type, copy.get(), output->name});
  return copy;
}

Graph clone(const Graph& graph) {
  Graph copy;
  std::unordered_map<const Value*, Value*> twin;
  const auto twinsOf = [&](Values values) {
    for (Value*& value : values) value = twin.at(value);
    return values;
  };
  for (const auto& param : graph.params) twin[param.get()] = copy.addParam(param->type, param->name);
  for (const auto& node : graph.nodes) {
    const Node& added = *copy.nodes.emplace_back(clone(*node, twinsOf(node->inputs)));
    for (int i = 0; i < std::ssize(node->outputs); ++i) twin[node->output(i)] = added.output(i);
  }
  copy.results = twinsOf(graph.results);
  return copy;
}

void addOrigins(std::vector<std::string>& origins, const std::vector<std::string>& more) {
  for (const std::string& origin : more) {
    if (std::ranges::count(origins, origin) == 0) origins.push_back(origin);
  }
}

void verify(const Graph& graph) {
  std::unordered_set<const Value*> defined;
  for (const auto& param : graph.params) defined.insert(param.get());
  for (const auto& node : graph.nodes) {
    const auto where = [&] { return fmt::format("{} from [{}]", node->op->name, join(node->origins, ", ")); };
    for (const Value* input : node->inputs) {
      if (!defined.contains(input)) bug("{} reads a value before its definition", where());
    }
    for (const Graph& region : node->regions) verify(region);
    checkRules(*node);
    const std::vector<TensorType> inferred = node->op->infer(*node);
    if (inferred.size() != node->outputs.size()) {
      bug("{} has {} outputs, not {}", where(), node->outputs.size(), inferred.size());
    }
    for (int i = 0; i < std::ssize(inferred); ++i) {
      const Value* output = node->output(i);
      if (output->dtype() != inferred[i].dtype || output->shape() != inferred[i].shape ||
          output->producer != node.get()) {
        bug("{} gives {}, but its inputs make it {}", where(), toString(output->type), toString(inferred[i]));
      }
      defined.insert(output);
    }
  }
  for (const Value* result : graph.results) {
    if (!defined.contains(result)) bug("a graph returns a value that it does not define");
  }
}

std::string toString(const Config& config) {
  return join(config, ",", [](const auto& knob) { return fmt::format("{}={}", knob.first, knob.second); });
}

}  // namespace kiln
