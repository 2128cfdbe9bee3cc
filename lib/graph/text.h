// The graph as text, and back. docs/debugging.md describes the format.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "lib/graph/graph.h"

namespace kiln {

/// Keeps a constant that is too large to spell out, and returns the name of its file.
using StoreConstant = std::function<std::string(const Tensor&)>;
/// The bytes of such a file.
using LoadConstant = std::function<std::string(const std::string& file)>;

/// A dump spells a node's marks as further attributes. The second function undoes that.
Attrs attrsAndMarksOf(const Node& node);
void takeMarksFromAttrs(Node& node);

/// Spells a graph's values and symbols uniquely and numbers its nodes, alike for all forms of a dump.
class GraphText {
 public:
  explicit GraphText(const Graph& graph, StoreConstant store = {});

  /// The symbols, and then one line a node. Large constants are summarised.
  std::string text() const;
  /// What `parseModel` reads.
  std::string file(const std::vector<std::string>& outputNames, const std::string& lastPass) const;

  /// In the order of the text, counting from 0.
  int numberOf(const Node& node) const { return numbers_.at(&node); }
  const std::string& spell(const Value& value) const { return valueNames_.at(&value); }
  std::string spell(const TensorType& type) const;
  std::string spell(const Attr& attr) const;

 private:
  void nameAll(const Graph& graph);
  void nameValues(const std::vector<std::unique_ptr<Value>>& values);
  void nameSymbols(const Exprs& list);
  std::string unique(const std::string& spelling);
  std::string spellAll(const Exprs& list) const;
  std::string spellTensor(const Tensor& tensor) const;
  std::string declare(const std::vector<std::unique_ptr<Value>>& values) const;
  std::string print(const Graph& graph, const std::string& indent) const;
  std::string print(const Node& node, const std::string& indent) const;

  const Graph& graph_;
  StoreConstant store_;
  std::unordered_map<const Node*, int> numbers_;
  std::unordered_map<const Value*, std::string> valueNames_;
  std::unordered_map<Expr, std::string> symbolNames_;
  std::unordered_map<std::string, int> timesUsed_;
  int unnamedValues_ = 0;
};

inline std::string toString(const Graph& graph) { return GraphText(graph).text(); }

struct ParsedModel {
  Model model;
  std::string lastPass = "import";
};

/// Errors start with the number of the line.
ParsedModel parseModel(std::string_view text, const LoadConstant& load = {});

}  // namespace kiln
