#include "lib/graph/text.h"

#include <unordered_map>

#include "lib/graph/op.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

struct AttrText {
  std::string operator()(int64_t value) const { return std::to_string(value); }
  std::string operator()(double value) const { return fmt::format("{:#}", value); }
  std::string operator()(const std::string& value) const { return quote(value); }
  std::string operator()(DType value) const { return std::string(nameOf(value)); }
  std::string operator()(const Ints& values) const { return "[" + join(values, ", ") + "]"; }
  std::string operator()(Expr value) const { return toString(value); }
  std::string operator()(const Exprs& values) const { return toString(values); }
  std::string operator()(const Tensor& tensor) const {
    constexpr int64_t kShown = 6;
    const std::string first = join(firstAxes(std::min(tensor.size(), kShown)), ", ", [&](int64_t i) {
      return isFloat(tensor.dtype()) ? fmt::format("{:.6g}", tensor.getDouble(i))
                                     : std::to_string(tensor.getInt(i));
    });
    return "{" + first + (tensor.size() > kShown ? ", ...}" : "}");
  }
};

class Printer {
 public:
  std::string print(const Graph& graph, const std::string& indent) {
    std::string text = "(" + declarations(graph.params) + ") {\n";
    for (const auto& node : graph.nodes) text += indent + "  " + print(*node, indent + "  ") + "\n";
    return text + indent + "  return " + uses(graph.results) + "\n" + indent + "}";
  }

 private:
  std::string declarations(const std::vector<std::unique_ptr<Value>>& values) {
    return join(values, ", ", [&](const auto& value) {
      const std::string stem = toIdentifier(value->name);
      const int earlier = timesUsed_[stem]++;
      names_[value.get()] = earlier == 0 ? "%" + stem : fmt::format("%{}.{}", stem, earlier);
      return names_[value.get()] + ": " + toString(value->type);
    });
  }

  std::string uses(const Values& values) const {
    return join(values, ", ", [&](const Value* value) { return names_.at(value); });
  }

  std::string print(const Node& node, const std::string& indent) {
    std::string text = node.outputs.empty() ? "" : declarations(node.outputs) + " = ";
    text += fmt::format("{}({})", node.op->name, uses(node.inputs));
    for (const auto& [name, value] : node.attrs)
      text += fmt::format(" {}={}", name, std::visit(AttrText{}, value));
    if (!node.choice.impl.empty())
      text += fmt::format(" using {}({})", node.choice.impl, toString(node.choice.config));
    for (const Graph& region : node.regions) text += " " + print(region, indent);
    return node.origins.empty() ? text : text + " from " + join(node.origins, ", ", quote);
  }

  std::unordered_map<const Value*, std::string> names_;
  std::unordered_map<std::string, int> timesUsed_;
};

}  // namespace

std::string toString(const Graph& graph) { return "graph" + Printer().print(graph, "") + "\n"; }

}  // namespace kiln
