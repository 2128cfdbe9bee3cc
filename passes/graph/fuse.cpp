// Groups nodes into kernels, in two sweeps.
//
// Forward, each anchor claims its epilogue: the elementwise nodes after it, up to the furthest one through
// which all paths from the anchor pass (its post-dominator), so diamonds fuse and no cycle can form.
// Backward, any other node joins its consumers if they are in one group and read it at one index; otherwise
// its result is stored, and it starts a group of its own. Views are copied into every group that reads them.
#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// Bounds a kernel's size and the depth of recursion in building it.
constexpr int kMostMembers = 48;

// OpenCL promises 1,024 bytes of arguments, of which a tensor takes 16, and Adreno silently drops any beyond.
// CUDA has 4,096 bytes and a tensor takes 8. The rest is left for outputs, workspaces and sizes.
size_t mostInputsOf(const Target& target) {
  return target.device == Device::OpenCl ? 48 : target.device == Device::Cuda ? 448 : SIZE_MAX;
}

Pattern patternOf(const Node& node) { return node.op->pattern; }
bool isPlaced(const Value* value) { return !value->type.layout.enclosing.empty(); }

// A slice that only cuts off the edges, which an epilogue does by not storing them.
bool isCrop(const Node& node) {
  return node.is("slice") && node.get<Exprs>("steps") == Exprs(node.output()->rank(), 1) &&
         2 * typical(node.output()->type.size()) > typical(node.inputs[0]->type.size());
}
// A slice that keeps every element can only reverse axes.
bool isFlip(const Node& node) {
  return node.is("slice") && node.output()->shape() == node.inputs[0]->shape();
}
bool isReordering(const Node& node) {
  return node.is("reshape") || node.is("transpose") || isCrop(node) || isFlip(node);
}

// A gather that reads each element about once, as padding by reflection or repetition does.
bool isPadding(const Node& gather) {
  const double growth = typical(gather.output()->type.size()) / typical(gather.inputs[0]->type.size());
  return growth > 1 && growth < 2 && gather.output()->rank() == gather.inputs[0]->rank();
}

// Whether a copy puts each of many neighbouring elements on a page of its own. In a CPU's epilogue those
// stores take longer than a transposition afterwards.
bool scattersWidely(const Node& node) {
  constexpr int64_t kFew = 4, kPage = 1024;
  if (!node.is("copy") || node.output()->rank() == 0) return false;
  const int64_t innermost = node.inputs[0]->type.axisOrder().back();
  const TensorType& result = node.output()->type;
  return typicalValue(result.shape[innermost]) > kFew && typicalValue(result.strides()[innermost]) >= kPage;
}

bool computes(const Node& node) {
  const Pattern pattern = patternOf(node);
  return (pattern == Pattern::Elementwise || pattern == Pattern::Movement || pattern == Pattern::Anchor ||
          pattern == Pattern::Procedure) &&
         !node.marks.isInPlace;
}

bool isScalarConstant(const Value* value) {
  return value->constant() != nullptr && value->constant()->size() == 1;
}

using Inputs = std::unordered_set<const Value*>;

/// The tensor behind any views of it, or null if none is.
const Value* sourceOf(const Value* value) {
  while (value->producer != nullptr && patternOf(*value->producer) == Pattern::View) {
    if (value->producer->inputs.empty()) return nullptr;
    value = value->producer->inputs[0];
  }
  return isScalarConstant(value) ? nullptr : value;
}

/// What a group reads from memory, once it also computes `node`, which comes before its other members.
Inputs withMember(Inputs inputs, const Node& node) {
  for (const auto& output : node.outputs) inputs.erase(output.get());
  for (const Value* input : node.inputs) inputs.insert(sourceOf(input));
  inputs.erase(nullptr);
  return inputs;
}

Inputs inputsOf(const std::vector<const Node*>& members) {
  Inputs inputs;
  for (auto node = members.rbegin(); node != members.rend(); ++node)
    inputs = withMember(std::move(inputs), **node);
  return inputs;
}

/// Where in a kernel a value is wanted. Two reads with the same site are at the same index.
struct Site {
  const Node* root = nullptr;     ///< The last node of the group; null if the value must be in memory.
  const Node* through = nullptr;  ///< The nearest consumer that changes the index, and its input.
  int input = 0;
  bool operator==(const Site&) const = default;
};

class Partition {
 public:
  Partition(const Graph& graph, const Backend& backend, bool merge)
      : backend_(backend), mostInputs_(mostInputsOf(backend.target)) {
    for (const auto& node : graph.nodes) {
      position_[node.get()] = static_cast<int>(position_.size());
      for (const Value* input : node->inputs) users_[input].push_back(node.get());
    }
    results_.insert(graph.results.begin(), graph.results.end());
    for (const auto& node : graph.nodes) {
      if (merge && patternOf(*node) == Pattern::Anchor && node->outputs.size() == 1) claimEpilogue(*node);
    }
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) place(**node, merge);
  }

  /// The last node of the group that `node` is in, if it is in one.
  const Node* rootOf(const Node& node) const {
    const auto found = roots_.find(&node);
    return found == roots_.end() ? nullptr : found->second;
  }

 private:
  bool hasCaches() const {
    return backend_.target.device == Device::Cpu && !backend_.target.cpu.isBareMetal();
  }

  bool mustBeStored(const Value* value) const {
    const auto isOverlaid = [&](const Node* user) { return user->is("overlay") && user->inputs[0] == value; };
    return results_.contains(value) || isPlaced(value) || value->producedBy("overlay") != nullptr ||
           (users_.contains(value) && std::ranges::any_of(users_.at(value), isOverlaid));
  }

  void claimEpilogue(const Node& anchor) {
    std::vector<const Node*> chain = {&anchor};
    size_t closed = 1;
    std::map<int, const Node*> pending;
    while (std::ssize(chain) < kMostMembers && !mustBeStored(chain.back()->output())) {
      const Value* last = chain.back()->output();
      for (const Node* user : users_[last]) pending[position_.at(user)] = user;
      if (pending.empty()) break;
      const Node& next = *pending.extract(pending.begin()).mapped();
      const bool elementwise =
          patternOf(next) == Pattern::Elementwise && next.output()->shape() == last->shape();
      const bool reorders = isReordering(next) && pending.empty() && next.inputs[0] == last;
      const bool overlays = next.is("overlay") && pending.empty();
      if (roots_.contains(&next) || !(elementwise || reorders || overlays)) break;
      if (hasCaches() && scattersWidely(next)) break;
      chain.push_back(&next);
      if (inputsOf(chain).size() > mostInputs_) break;
      // Bytes are cheaper to store than their real values, which the consumer can work out.
      const bool widens = next.is("dequantize") && !mustBeStored(next.output());
      if ((elementwise || overlays) && pending.empty() && !widens) closed = chain.size();
    }
    chain.resize(closed);
    for (const Node* member : chain) roots_[member] = chain.back();
    members_[chain.back()] = static_cast<int>(closed);
    inputs_[chain.back()] = inputsOf(chain);
  }

  bool hasRoomFor(const Node& node, const Node* root) {
    return members_[root] < kMostMembers && withMember(inputs_[root], node).size() <= mostInputs_;
  }

  Prologue prologueOf(const Node& anchor, int input) const {
    if (const Implementation* impl = backend_.implementationOf(anchor)) return impl->prologue(anchor, input);
    return anchor.op->row || anchor.is("pool") ? Prologue::Elementwise : Prologue::Views;
  }

  // Where `node`, itself wanted at `site`, wants its input. No site means that computing the input there
  // would repeat work.
  Site siteOfInput(const Node& node, int input, Site site) const {
    if (site.root == nullptr) return {};
    const Site moved{site.root, &node, input};
    switch (patternOf(node)) {
      case Pattern::Elementwise: {
        const Expr size = node.inputs[input]->type.size();
        // A scalar is hoisted out of loops.
        return size == node.output()->type.size() || size == 1 ? site : Site{};
      }
      case Pattern::View: return node.is("broadcast") || node.is("repeat") ? Site{} : moved;
      case Pattern::Movement: return node.is("gather") && input == 0 && !isPadding(node) ? Site{} : moved;
      case Pattern::Anchor: return prologueOf(node, input) != Prologue::Views ? moved : Site{};
      default: return {};
    }
  }

  // A copy is there to be stored, and most schedules load too often to repeat a pad's or a gather's tests.
  static bool mayJoin(const Node& node, bool plainOnly) {
    if (node.is("copy")) return false;
    return patternOf(node) == Pattern::Elementwise || (patternOf(node) == Pattern::Movement && !plainOnly);
  }

  void place(const Node& node, bool merge) {
    Site site;
    if (node.outputs.size() == 1 && !mustBeStored(node.output()))
      site = wanted_[node.output()].value_or(Site{});
    bool plainOnly = node.outputs.size() == 1 && plainOnly_.contains(node.output());
    if (const Node* root = rootOf(node)) {
      site = {root, site.root == root ? site.through : nullptr};
      plainOnly = false;
    } else if (computes(node)) {
      if (!merge || site.root == nullptr || !mayJoin(node, plainOnly) || !hasRoomFor(node, site.root)) {
        site = {&node};
        plainOnly = false;
      }
      roots_[&node] = site.root;
      ++members_[site.root];
      inputs_[site.root] = withMember(std::move(inputs_[site.root]), node);
    } else if (patternOf(node) != Pattern::View) {
      site = {};
    }
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Site own = siteOfInput(node, i, site);
      std::optional<Site>& all = wanted_[node.inputs[i]];
      all = !all || *all == own ? own : Site{};
      if (plainOnly || (patternOf(node) == Pattern::Anchor && prologueOf(node, i) != Prologue::Movement))
        plainOnly_.insert(node.inputs[i]);
    }
  }

  const Backend& backend_;
  const size_t mostInputs_;
  std::unordered_map<const Node*, int> position_;
  std::unordered_map<const Value*, std::vector<const Node*>> users_;
  std::unordered_set<const Value*> results_, plainOnly_;
  std::unordered_map<const Value*, std::optional<Site>> wanted_;
  std::unordered_map<const Node*, const Node*> roots_;
  std::unordered_map<const Node*, int> members_;
  std::unordered_map<const Node*, Inputs> inputs_;
};

/// Copies the nodes of one group into a graph of their own.
class GroupBody {
 public:
  GroupBody(const Partition& partition, const Node& root) : partition_(partition), root_(root) {
    for (const auto& output : add(root).outputs) graph.results.push_back(output.get());
  }

  Graph graph;
  Values inputs;
  std::vector<std::string> origins;

 private:
  const Node& add(const Node& node) {
    Values own;
    for (Value* input : node.inputs) own.push_back(twinOf(input));
    if (!node.is("constant")) addOrigins(origins, node.origins);
    return *graph.nodes.emplace_back(clone(node, own));
  }

  Value* twinOf(Value* value) {
    if (const auto found = twins_.find(value); found != twins_.end()) return found->second;
    const Node* producer = value->producer;
    const bool inside =
        producer != nullptr && (isScalarConstant(value) || patternOf(*producer) == Pattern::View ||
                                partition_.rootOf(*producer) == &root_);
    if (!inside) inputs.push_back(value);
    Value* twin = inside ? add(*producer).output() : graph.addParam(value->type, value->name);
    return twins_[value] = twin;
  }

  const Partition& partition_;
  const Node& root_;
  std::unordered_map<const Value*, Value*> twins_;
};

/// A concat that is not done in place may have more parts than one kernel can take.
void splitWideConcats(Graph& graph, size_t mostParts) {
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    if (!node.is("concat") || !computes(node) || node.inputs.size() <= mostParts) return Vals{};
    Vals parts = g.wrap(node.inputs);
    while (parts.size() > 1) {
      Vals joined;
      for (auto first = parts.begin(); first != parts.end();) {
        const auto end = first + std::min<ptrdiff_t>(static_cast<ptrdiff_t>(mostParts), parts.end() - first);
        joined.push_back(g.addLike(node, {std::exchange(first, end), end}));
        joined.back()->type.layout.order = node.output()->type.layout.order;
      }
      parts = std::move(joined);
    }
    parts[0]->type = node.output()->type;
    return parts;
  });
}

}  // namespace

void fuse(Graph& graph, const Backend& backend, bool merge) {
  splitWideConcats(graph, mostInputsOf(backend.target));
  std::unordered_map<const Graph*, Partition> partitions;
  forEachGraph(graph, [&](Graph& each) { partitions.try_emplace(&each, each, backend, merge); });
  rewrite(graph, [&](GraphBuilder& g, Node& node) {
    const Partition& partition = partitions.at(&g.graph());
    if (partition.rootOf(node) != &node) return Vals{};
    GroupBody body(partition, node);
    std::vector<Graph> regions;
    regions.push_back(std::move(body.graph));
    g.origins = body.origins;
    return g.outputsOf(g.addNode("fused", g.wrap(body.inputs), {}, std::move(regions)));
  });
}

}  // namespace kiln
