// Groups nodes into kernels, in two sweeps.
//
// Forward, each anchor claims its epilogue: the elementwise nodes after it, up to the furthest one through
// which all paths from the anchor pass (its post-dominator), so diamonds fuse and no cycle can form.
// Backward, any other node joins its consumers if they are in one group and read it at one index; otherwise
// its result is stored, and it starts a group of its own. Views are copied into every group that reads them.
#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "lib/graph/rewrite.h"
#include "passes/graph/passes.h"

namespace kiln {
namespace {

// Bounds a kernel's size and the depth of recursion in building it.
constexpr int kMostMembers = 48;

Pattern patternOf(const Node& node) { return node.op->pattern; }
bool isPlaced(const Value* value) { return !value->type.layout.enclosing.empty(); }

// Whether an epilogue can do the node's work by storing elsewhere. It would still compute what a crop drops,
// so that must be the lesser part.
bool isReordering(const Node& node) {
  if (patternOf(node) != Pattern::View || !node.op->destination) return false;
  const std::optional<Place> to =
      node.op->destination(node, {Exprs(node.inputs[0]->rank(), makeVar("i", DType::Index))});
  return to && (to->exists == true ||
                2 * typical(node.output()->type.size()) > typical(node.inputs[0]->type.size()));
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

/// The tensor behind any views of it, or null if none is.
const Value* sourceOf(const Value* value) {
  value = behindViews(value);
  return isView(value) || scalarOf(value) ? nullptr : value;
}

/// What a group reads from memory, once it also computes `node`, which comes before its other members.
ValueSet withMember(ValueSet inputs, const Node& node) {
  for (const auto& output : node.outputs) inputs.erase(output.get());
  for (const Value* input : node.inputs) inputs.insert(sourceOf(input));
  inputs.erase(nullptr);
  return inputs;
}

ValueSet inputsOf(const std::vector<const Node*>& members) {
  ValueSet inputs;
  for (auto node = members.rbegin(); node != members.rend(); ++node)
    inputs = withMember(std::move(inputs), **node);
  return inputs;
}

/// Where in a kernel a value is wanted. Two reads with the same site are at the same index.
struct Site {
  const Node* root = nullptr;     ///< The last node of the group; null if the value must be in memory.
  const Node* through = nullptr;  ///< The nearest consumer that changes the index, and its input.
  int input = 0;
  /// Most schedules load too often to repeat a pad's or a gather's tests, and take elementwise ops alone.
  bool takesMovement = true;
  bool operator==(const Site&) const = default;
};

class Partition {
 public:
  Partition(Graph& graph, const Backend& backend, bool merge)
      : backend_(backend),
        merge_(merge),
        mostInputs_(backend.traits.mostKernelInputs),
        stored_(plainOperandsIn(graph)) {
    for (const auto& node : graph.nodes) {
      position_[node.get()] = static_cast<int>(position_.size());
      for (const Value* input : node->inputs) users_[input].push_back(node.get());
    }
    stored_.insert(graph.results.begin(), graph.results.end());
    for (const auto& node : graph.nodes) {
      if (merge && patternOf(*node) == Pattern::Anchor && node->outputs.size() == 1) claimEpilogue(*node);
    }
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) place(**node);
  }

  /// The last node of the group that `node` is in, if it is in one.
  const Node* rootOf(const Node& node) const {
    const auto found = roots_.find(&node);
    return found == roots_.end() ? nullptr : found->second;
  }

 private:
  bool mustBeStored(const Value* value) const {
    return stored_.contains(value) || isPlaced(value) ||
           (value->producer != nullptr && value->producer->op->updates);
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
      const bool updates = next.op->updates && pending.empty();
      if (roots_.contains(&next) || !(elementwise || reorders || updates)) break;
      if (backend_.traits.hasCaches && scattersWidely(next)) break;
      chain.push_back(&next);
      if (inputsOf(chain).size() > mostInputs_) break;
      // Bytes are cheaper to store than their real values, which the consumer can work out.
      const bool widens = next.is("dequantize") && !mustBeStored(next.output());
      if ((elementwise || updates) && pending.empty() && !widens) closed = chain.size();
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
    return readsOnce(anchor, input) ? Prologue::Elementwise : Prologue::Views;
  }

  // Where `node`, itself wanted at `site`, wants its input. No site means that computing the input there
  // would repeat work.
  Site siteOfInput(const Node& node, int input, Site site) const {
    if (site.root == nullptr) return {};
    if (patternOf(node) == Pattern::Anchor) {
      const Prologue prologue = prologueOf(node, input);
      return prologue == Prologue::Views ? Site{}
                                         : Site{site.root, &node, input, prologue == Prologue::Movement};
    }
    if (!readsOnce(node, input)) return {};
    return patternOf(node) == Pattern::Elementwise ? site : Site{site.root, &node, input, site.takesMovement};
  }

  bool mayJoin(const Node& node, const Site& site) {
    // A copy is there to be stored.
    if (!merge_ || site.root == nullptr || node.is("copy")) return false;
    const bool suits = patternOf(node) == Pattern::Elementwise ||
                       (patternOf(node) == Pattern::Movement && site.takesMovement);
    return suits && hasRoomFor(node, site.root);
  }

  // Gives a group to a node whose consumers all have theirs, and returns where it is computed.
  Site assignGroup(const Node& node) {
    const Site wanted =
        node.outputs.size() == 1 && !mustBeStored(node.output()) ? wanted_[node.output()] : Site{};
    // The forward sweep has placed an anchor and its epilogue.
    if (const Node* root = rootOf(node)) return {root, wanted.root == root ? wanted.through : nullptr};
    // A view has no group of its own, and only passes the wish on to its operand.
    if (!computes(node)) return patternOf(node) == Pattern::View ? wanted : Site{};
    const Site site = mayJoin(node, wanted) ? wanted : Site{&node};
    roots_[&node] = site.root;
    ++members_[site.root];
    inputs_[site.root] = withMember(std::move(inputs_[site.root]), node);
    return site;
  }

  void place(const Node& node) {
    const Site site = assignGroup(node);
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Site own = siteOfInput(node, i, site);
      // A value that its consumers want at different sites is stored.
      if (Site& agreed = wanted_.try_emplace(node.inputs[i], own).first->second; agreed != own) agreed = {};
    }
  }

  const Backend& backend_;
  const bool merge_;
  const size_t mostInputs_;
  ValueSet stored_;
  std::unordered_map<const Node*, int> position_;
  std::unordered_map<const Value*, std::vector<const Node*>> users_;
  std::unordered_map<const Value*, Site> wanted_;
  std::unordered_map<const Node*, const Node*> roots_;
  std::unordered_map<const Node*, int> members_;
  std::unordered_map<const Node*, ValueSet> inputs_;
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
    const bool inside = producer != nullptr && (scalarOf(value) || patternOf(*producer) == Pattern::View ||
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
  splitWideConcats(graph, backend.traits.mostKernelInputs);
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
