#include "lib/onnx/facts.h"

#include <algorithm>

#include "lib/graph/op.h"
#include "lib/onnx/limits.h"
#include "lib/reference/evaluator.h"
#include "lib/reference/strided.h"
#include "lib/support/error.h"

namespace kiln::frontend {
namespace {

constexpr int64_t kMaxFollowedElements = 4 * kMaxRank;
constexpr int64_t kMaxRememberedBytes = 1 << 16;
constexpr int64_t kMaxEvaluatedGrowth = 1 << 28;

int64_t sizeOf(const Value* value) { return elementCount(toInts(value->shape())); }
bool isSmall(const Value* value) { return isStatic(value->shape()) && sizeOf(value) <= kMaxFollowedElements; }
bool isKnown(const Element& element) { return element.numerator.defined(); }

bool hasStaticAttributes(const Node& node) {
  return std::ranges::all_of(node.attrs, [](const auto& attribute) {
    const auto* list = std::get_if<Exprs>(&attribute.second);
    return list == nullptr || isStatic(*list);
  });
}

// Whether a node of constants is one that the importer could evaluate itself.
bool staysSmallEnough(const Node& node) {
  const int64_t size = sizeOf(node.output());
  const auto isAsLarge = [&](const Value* input) { return sizeOf(input) >= size; };
  if (node.is("constant") || node.is("concat") || std::ranges::any_of(node.inputs, isAsLarge)) return true;
  if (size > kMaxFoldedBytes / bytesOf(node.output()->dtype())) {
    fail("it computes a constant {}, which passes Kiln's limit of {} GiB", toString(node.output()->type),
         kMaxFoldedBytes >> 30);
  }
  return size * bytesOf(node.output()->dtype()) <= kMaxEvaluatedGrowth;
}

// How many of a node's first inputs it only moves about. Any others are indices.
size_t movedInputsOf(const Node& node) {
  if (node.is("gather")) return 1;
  if (node.is("scatter")) return node.get<std::string>("reducer") == "none" ? 2 : 0;
  return node.op->pattern == Pattern::View || node.op->pattern == Pattern::Movement ? node.inputs.size() : 0;
}

Tensor numbered(const Value* value, int64_t first) {
  Ints numbers = firstAxes(sizeOf(value));
  for (int64_t& number : numbers) number += first;
  return Tensor::ofInts(DType::I64, toInts(value->shape()), numbers);
}

}  // namespace

bool Facts::isConstant(const Value* value) {
  catchUp();
  return constants_.contains(value);
}

std::vector<const Node*> Facts::nodesBehind(const Value* value,
                                            const std::function<bool(const Value*)>& have) {
  std::vector<const Node*> order;
  std::unordered_set<const Node*> seen;
  std::vector<std::pair<const Node*, size_t>> path;
  const auto enter = [&](const Value* next) {
    if (!have(next) && seen.insert(next->producer).second) path.emplace_back(next->producer, 0);
  };
  for (enter(value); !path.empty();) {
    auto& [node, input] = path.back();
    if (input < node->inputs.size()) {
      enter(node->inputs[input++]);
    } else {
      order.push_back(node);
      path.pop_back();
    }
  }
  return order;
}

Tensor Facts::valueOf(const Value* value) {
  std::unordered_map<const Value*, Tensor> large;
  const auto find = [&](const Value* wanted) {
    return (evaluated_.contains(wanted) ? evaluated_ : large).at(wanted);
  };
  for (const Node* node : nodesBehind(value, [&](const Value* next) { return evaluated_.contains(next); })) {
    std::vector<Tensor> inputs;
    std::ranges::transform(node->inputs, std::back_inserter(inputs), find);
    const std::vector<Tensor> outputs = evaluateNode(*node, inputs);
    for (int i = 0; i < std::ssize(outputs); ++i) {
      (outputs[i].byteSize() <= kMaxRememberedBytes ? evaluated_ : large)[node->output(i)] = outputs[i];
    }
  }
  return find(value);
}

Exprs Facts::sizesIn(const Value* value) {
  if (isConstant(value)) return toShape(valueOf(value).toInts());
  Exprs sizes;
  for (const Element& element : elementsOf(value)) sizes.push_back(element.numerator);
  return sizes;
}

std::optional<Exprs> Facts::symbolicSizesIn(const Value* value) {
  catchUp();
  const auto found = symbolic_.find(value);
  const bool known = found != symbolic_.end() && std::ranges::all_of(found->second, isKnown);
  return known && !isFloat(value->dtype()) ? std::optional(sizesIn(value)) : std::nullopt;
}

void Facts::catchUp() {
  while (nodesSeen_ < graph_.nodes.size()) learn(*graph_.nodes[nodesSeen_++]);
}

void Facts::learn(const Node& node) {
  if (node.outputs.empty() || !node.regions.empty() || !isStatic(node.output()->shape())) return;
  const Value* output = node.output();
  if (node.is("dims")) {
    for (const Expr size : node.get<Exprs>("values")) symbolic_[output].push_back({abbreviated(size)});
    return;
  }
  if (!hasStaticAttributes(node)) return;
  const auto constant = [&](const Value* input) { return constants_.contains(input); };
  if (std::ranges::all_of(node.inputs, constant)) {
    if (!staysSmallEnough(node)) return;
    for (const auto& each : node.outputs) constants_.insert(each.get());
    return;
  }
  if (!isSmall(output) || !std::ranges::all_of(node.inputs, isSmall)) return;
  // A list of sizes may be only partly known. Floats are followed only from where a size became one.
  const auto symbolic = [&](const Value* input) { return symbolic_.contains(input); };
  if (std::ranges::none_of(node.inputs, symbolic) && !(node.is("concat") && isInteger(output->dtype())))
    return;
  Elements elements = movedInputsOf(node) > 0 ? rearranged(node) : computed(node);
  if (std::ranges::any_of(elements, isKnown)) symbolic_[output] = std::move(elements);
}

Elements Facts::elementsOf(const Value* value) {
  if (const auto found = symbolic_.find(value); found != symbolic_.end()) return found->second;
  Elements elements(sizeOf(value));
  if (!constants_.contains(value)) return elements;
  const Tensor tensor = valueOf(value);
  for (int64_t i = 0; i < tensor.size(); ++i) elements[i] = elementAt(tensor, i);
  return elements;
}

// Numbers the elements, and lets the evaluator move the numbers.
Elements Facts::rearranged(const Node& node) {
  Elements pool;
  std::vector<Tensor> inputs;
  for (const Value* input : node.inputs) {
    if (inputs.size() < movedInputsOf(node)) {
      inputs.push_back(numbered(input, std::ssize(pool)));
      std::ranges::copy(elementsOf(input), std::back_inserter(pool));
    } else if (constants_.contains(input)) {
      inputs.push_back(valueOf(input));
    } else {
      return {};
    }
  }
  const std::unique_ptr<Node> onNumbers = clone(node, node.inputs);
  onNumbers->output()->type.dtype = DType::I64;
  return permuted(pool, evaluateNode(*onNumbers, inputs)[0].toInts());
}

Elements Facts::computed(const Node& node) {
  const Ints shape = toInts(node.output()->shape());
  const auto spread = [](const Value* value, const Ints& to) {
    const Ints strides = reference::broadcastStrides(toInts(value->shape()), to.size());
    return reference::collect(to, {numbered(value, 0), strides}).toInts();
  };
  std::vector<Elements> operands(elementCount(shape));
  if (node.is("reduce")) {
    const Elements terms = elementsOf(node.inputs[0]);
    const Ints targets = spread(node.output(), toInts(node.inputs[0]->shape()));
    for (size_t i = 0; i < terms.size(); ++i) operands[targets[i]].push_back(terms[i]);
  } else if (node.op->pattern == Pattern::Elementwise) {
    for (const Value* input : node.inputs) {
      const Elements elements = permuted(elementsOf(input), spread(input, shape));
      for (size_t i = 0; i < elements.size(); ++i) operands[i].push_back(elements[i]);
    }
  }
  Elements results;
  for (const Elements& each : operands) {
    Element& result = results.emplace_back(applyToElements(node, each));
    if (isKnown(result)) result.numerator = abbreviated(result.numerator);
  }
  return results;
}

}  // namespace kiln::frontend
