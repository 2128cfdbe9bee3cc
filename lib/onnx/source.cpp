#include "lib/onnx/source.h"

#include <array>
#include <unordered_map>
#include <unordered_set>

#include "lib/support/error.h"

namespace kiln::frontend {
namespace {

// By TensorProto.DataType. The enum in the installed headers may be older than the file.
constexpr std::array<std::string_view, 27> kElementTypes = {
    "undefined",  "f32",    "u8",         "i8",  "u16", "i16",       "i32",        "i64",  "string",
    "bool",       "f16",    "f64",        "u32", "u64", "complex64", "complex128", "bf16", "f8e4m3fn",
    "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "u4",  "i4",  "f4e2m1",    "f8e8m0",     "u2",   "i2"};

constexpr size_t kGiven = SIZE_MAX;

// For each name, the node that defines it, or kGiven for an input or an initializer.
std::unordered_map<std::string_view, size_t> definitionsIn(const SourceGraph& graph) {
  std::unordered_map<std::string_view, size_t> definitions;
  for (const SourceValue& input : graph.inputs) {
    if (!definitions.emplace(input.name, kGiven).second) fail("there are two inputs named '{}'", input.name);
  }
  for (const auto& [name, load] : graph.initializers) definitions.emplace(name, kGiven);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& name : graph.nodes[i].outputs) {
      if (!name.empty() && !definitions.emplace(name, i).second) {
        fail("node '{}' defines '{}', which is already defined", graph.nodes[i].name, name);
      }
    }
  }
  return definitions;
}

// For each node, the nodes that it reads from. Notes the graph's free names on the way.
std::vector<std::vector<size_t>> findProducers(SourceGraph& graph) {
  const auto definitions = definitionsIn(graph);
  std::vector<std::vector<size_t>> producers(graph.nodes.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    Names reads = graph.nodes[i].inputs;
    for (const SourceGraph* inner : graph.nodes[i].subgraphs()) {
      reads.insert(reads.end(), inner->freeNames.begin(), inner->freeNames.end());
    }
    std::erase(reads, "");
    for (const std::string& name : reads) {
      const auto found = definitions.find(name);
      if (found == definitions.end()) {
        graph.freeNames.insert(name);
      } else if (found->second != kGiven) {
        producers[i].push_back(found->second);
      }
    }
  }
  for (const SourceValue& output : graph.outputs) {
    if (!definitions.contains(output.name)) graph.freeNames.insert(output.name);
  }
  return producers;
}

}  // namespace

std::vector<const SourceGraph*> SourceNode::subgraphs() const {
  std::vector<const SourceGraph*> graphs;
  for (const auto& [key, attribute] : attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<SourceGraph>>(&attribute))
      graphs.push_back(graph->get());
  }
  return graphs;
}

const SourceFunction* SourceModel::functionFor(const SourceNode& node) const {
  const auto found = functions.find({node.domain, node.op, node.overload});
  return found == functions.end() ? nullptr : &found->second;
}

// A depth-first search on a stack of its own, which leaves a sorted graph as it is.
void sortNodes(SourceGraph& graph) {
  enum class State : uint8_t { Unseen, Open, Placed };
  std::vector<std::vector<size_t>> producers = findProducers(graph);
  std::vector<State> states(graph.nodes.size(), State::Unseen);
  std::vector<SourceNode> sorted;
  for (size_t root = 0; root < states.size(); ++root) {
    if (states[root] == State::Placed) continue;
    for (std::vector<size_t> path = {root}; !path.empty();) {
      const size_t node = path.back();
      states[node] = State::Open;
      if (producers[node].empty()) {
        states[node] = State::Placed;
        sorted.push_back(std::move(graph.nodes[node]));
        path.pop_back();
        continue;
      }
      const size_t next = producers[node].back();
      producers[node].pop_back();
      if (states[next] == State::Unseen) path.push_back(next);
      if (states[next] == State::Open) {
        fail("the graph has a cycle: node '{}' reads from node '{}', which depends on it",
             graph.nodes[node].name, graph.nodes[next].name);
      }
    }
  }
  graph.nodes = std::move(sorted);
}

void forEachNode(const SourceModel& model,
                 const std::function<void(const SourceNode&, const Opsets&)>& visit) {
  std::vector<std::pair<const SourceGraph*, const Opsets*>> pending = {{&model.graph, &model.opsets}};
  std::unordered_set<const SourceFunction*> called;
  while (!pending.empty()) {
    const auto [graph, opsets] = pending.back();
    pending.pop_back();
    for (const SourceNode& node : graph->nodes) {
      visit(node, *opsets);
      for (const SourceGraph* inner : node.subgraphs()) pending.emplace_back(inner, opsets);
      const SourceFunction* function = model.functionFor(node);
      if (function != nullptr && called.insert(function).second) {
        pending.emplace_back(&function->body, &function->opsets);
      }
    }
  }
}

std::string elementTypeName(int64_t elementType) {
  const bool known = elementType >= 0 && elementType < std::ssize(kElementTypes);
  return known ? std::string(kElementTypes[elementType]) : fmt::format("number {}", elementType);
}

DType dtypeOf(int64_t elementType) {
  const std::optional<DType> dtype = parseDType(elementTypeName(elementType));
  if (!dtype)
    fail("element type {} is not supported; Kiln takes real numbers and bool", elementTypeName(elementType));
  return *dtype;
}

}  // namespace kiln::frontend
