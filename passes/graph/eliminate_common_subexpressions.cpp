#include <algorithm>
#include <unordered_map>

#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

struct AttrHash {
  size_t operator()(const Tensor& tensor) const {
    // Its ends tell weights apart well enough, and are quick to read.
    const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes()), tensor.byteSize());
    const size_t sample = std::min<size_t>(bytes.size(), 256);
    const std::hash<std::string_view> hash;
    return hash(bytes.substr(0, sample)) * 31 + hash(bytes.substr(bytes.size() - sample)) +
           (*this)(tensor.shape());
  }
  template <typename T>
  size_t operator()(const std::vector<T>& items) const {
    size_t hash = 0;
    for (const T& item : items) hash = hash * 1000003 + (*this)(item);
    return hash;
  }
  template <typename T>
  size_t operator()(const T& value) const {
    return std::hash<T>()(value);
  }
};

size_t hashOf(const Node& node) {
  size_t hash = AttrHash()(node.op) + AttrHash()(node.inputs);
  for (const auto& [name, attr] : node.attrs) hash = hash * 31 + std::visit(AttrHash(), attr);
  return hash;
}

bool computeTheSame(const Node& a, const Node& b) {
  return a.op == b.op && a.inputs == b.inputs && a.attrs == b.attrs && a.marks == b.marks &&
         a.output()->type == b.output()->type && a.choice.impl == b.choice.impl &&
         a.choice.config == b.choice.config;
}

}  // namespace

void eliminateCommonSubexpressions(Graph& graph) {
  std::unordered_map<const Graph*, std::unordered_multimap<size_t, const Node*>> seenIn;
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    if (node.outputs.empty() || !node.regions.empty()) return Vals{};
    auto& seen = seenIn[&g.graph()];
    const size_t hash = hashOf(node);
    const auto [begin, end] = seen.equal_range(hash);
    const auto twin =
        std::find_if(begin, end, [&](const auto& entry) { return computeTheSame(*entry.second, node); });
    if (twin != end) return g.outputsOf(*twin->second);
    seen.emplace(hash, &node);
    return Vals{};
  });
}

}  // namespace kiln
