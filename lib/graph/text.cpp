#include "lib/graph/text.h"

#include <algorithm>

#include "lib/graph/op.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

std::string bareOrQuoted(const std::string& name) {
  return toIdentifier(name) == name && name != "true" && name != "false" ? name : quote(name);
}

// The shortest text that reads back as the same number.
std::string spellElement(const Tensor& tensor, int64_t i) {
  if (!isFloat(tensor.dtype())) return std::to_string(tensor.getInt(i));
  const double value = tensor.getDouble(i);
  return tensor.dtype() == DType::F64 ? fmt::format("{}", value)
                                      : fmt::format("{}", static_cast<float>(value));
}

std::string spellReal(double value) {
  const std::string text = fmt::format("{}", value);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

std::string spellBound(int64_t bound) {
  if (std::abs(bound) < Range::kUnbounded) return std::to_string(bound);
  return bound < 0 ? "-inf" : "inf";
}

void forEachMark(auto& marks, const auto& visit) {
  visit("at_load", marks.runsAtLoad);
  visit("chained", marks.isChained);
  visit("continuous", marks.isContinuous);
  visit("exact", marks.isExact);
  visit("fallback", marks.firstFallback);
  visit("in_place", marks.isInPlace);
  visit("norm_scaling", marks.isNormScaling);
  visit("real_taps", marks.realTaps);
  visit("spare", marks.spare);
  visit("task_box", marks.taskBox);
  visit("watched", marks.reportsProgress);
}

template <typename Mark>
using AsAttr = std::conditional_t<std::is_integral_v<Mark>, int64_t, Mark>;

}  // namespace

Attrs attrsAndMarksOf(const Node& node) {
  Attrs all = node.attrs;
  forEachMark(node.marks, [&]<typename Mark>(const char* name, const Mark& mark) {
    if (mark != Mark{}) all.emplace(name, AsAttr<Mark>(mark));
  });
  return all;
}

void takeMarksFromAttrs(Node& node) {
  forEachMark(node.marks, [&]<typename Mark>(const char* name, Mark& mark) {
    if (const auto attr = node.attrs.extract(name)) mark = Mark(std::get<AsAttr<Mark>>(attr.mapped()));
  });
}

GraphText::GraphText(const Graph& graph, StoreConstant store) : graph_(graph), store_(std::move(store)) {
  nameAll(graph);
}

void GraphText::nameAll(const Graph& graph) {
  nameValues(graph.params);
  for (const auto& node : graph.nodes) {
    numbers_.emplace(node.get(), static_cast<int>(numbers_.size()));
    nameValues(node->outputs);
    for (const auto& [name, attr] : attrsAndMarksOf(*node)) {
      if (const auto* one = std::get_if<Expr>(&attr)) nameSymbols({*one});
      if (const auto* list = std::get_if<Exprs>(&attr)) nameSymbols(*list);
    }
    for (const Graph& region : node->regions) nameAll(region);
  }
}

void GraphText::nameValues(const std::vector<std::unique_ptr<Value>>& values) {
  for (const auto& value : values) {
    valueNames_[value.get()] =
        unique("%" + (value->name.empty() ? std::to_string(unnamedValues_++) : bareOrQuoted(value->name)));
    nameSymbols(value->shape());
    nameSymbols(value->type.layout.enclosing);
  }
}

void GraphText::nameSymbols(const Exprs& list) {
  for (const Expr e : list) {
    for (const Expr symbol : variablesOf(e)) {
      if (symbolNames_.contains(symbol)) continue;
      symbolNames_[symbol] = unique(bareOrQuoted(symbol->name));
      if (symbol->bound.defined()) nameSymbols({symbol->bound});
      if (symbol->definition.defined()) nameSymbols({symbol->definition});
    }
  }
}

std::string GraphText::unique(const std::string& spelling) {
  const int earlier = timesUsed_[spelling]++;
  return earlier == 0 ? spelling : fmt::format("{}'{}", spelling, earlier);
}

std::string GraphText::spellAll(const Exprs& list) const {
  return join(list, ", ",
              [&](Expr e) { return toString(e, [&](Expr symbol) { return symbolNames_.at(symbol); }); });
}

std::string GraphText::spell(const TensorType& type) const {
  return toString(type, [&](Expr symbol) { return symbolNames_.at(symbol); });
}

std::string GraphText::spell(const Attr& attr) const {
  if (const auto* value = std::get_if<int64_t>(&attr)) return std::to_string(*value);
  if (const auto* value = std::get_if<double>(&attr)) return spellReal(*value);
  if (const auto* value = std::get_if<std::string>(&attr)) return quote(*value);
  if (const auto* value = std::get_if<DType>(&attr)) return std::string(nameOf(*value));
  if (const auto* value = std::get_if<Ints>(&attr)) return "[" + join(*value, ", ") + "]";
  if (const auto* value = std::get_if<Expr>(&attr)) return "dim(" + spellAll({*value}) + ")";
  if (const auto* value = std::get_if<Exprs>(&attr)) return "dims[" + spellAll(*value) + "]";
  return spellTensor(std::get<Tensor>(attr));
}

std::string GraphText::spellTensor(const Tensor& tensor) const {
  constexpr int64_t kLargestWhole = 16;
  constexpr int64_t kSummary = 4;
  const bool isWhole = tensor.size() <= kLargestWhole;
  const std::string elements = join(firstAxes(isWhole ? tensor.size() : kSummary), ", ",
                                    [&](int64_t i) { return spellElement(tensor, i); });
  if (isWhole) return "{" + elements + "}";
  return "{" + elements + ", ...}" + (store_ ? " in " + quote(store_(tensor)) : "");
}

std::string GraphText::declare(const std::vector<std::unique_ptr<Value>>& values) const {
  return join(values, ", ", [&](const auto& value) { return spell(*value) + ": " + spell(value->type); });
}

std::string GraphText::print(const Graph& graph, const std::string& indent) const {
  std::string text = "(" + declare(graph.params) + ") {\n";
  for (const auto& node : graph.nodes) text += indent + "  " + print(*node, indent + "  ") + "\n";
  const std::string results = join(graph.results, ", ", [&](const Value* value) { return spell(*value); });
  return text + indent + "  return " + results + "\n" + indent + "}";
}

std::string GraphText::print(const Node& node, const std::string& indent) const {
  std::string text = node.outputs.empty() ? "" : declare(node.outputs) + " = ";
  text += fmt::format("{}({})", node.op->name,
                      join(node.inputs, ", ", [&](const Value* value) { return spell(*value); }));
  for (const auto& [name, attr] : attrsAndMarksOf(node)) text += fmt::format(" {}={}", name, spell(attr));
  if (!node.choice.impl.empty())
    text += fmt::format(" using {}({})", node.choice.impl, toString(node.choice.config));
  for (const Graph& region : node.regions) text += " " + print(region, indent);
  return node.origins.empty() ? text : text + " from " + join(node.origins, ", ", quote);
}

std::string GraphText::text() const {
  // Sums are ordered by the age of their symbols, so these are declared oldest first.
  std::vector<std::pair<Expr, std::string>> symbols(symbolNames_.begin(), symbolNames_.end());
  std::ranges::sort(symbols, {}, [](const auto& entry) { return entry.first->id; });
  std::string text;
  for (const auto& [symbol, name] : symbols) {
    if (symbol->definition.defined()) {
      text += fmt::format("symbol {} = {}\n", name, spellAll({symbol->definition}));
      continue;
    }
    text += symbol->bound.defined()
                ? fmt::format("symbol {} below {}\n", name, spellAll({symbol->bound}))
                : fmt::format("symbol {} from {} to {} typically {}\n", name, spellBound(symbol->range.min),
                              spellBound(symbol->range.max), symbol->typical);
  }
  return text + "graph" + print(graph_, "") + "\n";
}

std::string GraphText::file(const std::vector<std::string>& outputNames, const std::string& lastPass) const {
  return fmt::format("after {}\n{}outputs {}\n", quote(lastPass), text(), join(outputNames, ", ", quote));
}

}  // namespace kiln
