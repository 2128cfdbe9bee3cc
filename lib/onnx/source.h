// An ONNX file as plain data, so that only the code that reads it needs Protobuf.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "lib/support/tensor.h"

namespace kiln::frontend {

using Names = std::vector<std::string>;
using Reals = std::vector<double>;
/// Decodes a tensor the first time that it is called.
using LazyTensor = std::function<Tensor()>;

struct SourceGraph;

/// In a function's body: stands for an attribute of the call.
struct AttributeReference {
  std::string name;
};
using Attribute = std::variant<std::monostate, int64_t, double, std::string, Ints, Reals, Names, LazyTensor,
                               std::shared_ptr<SourceGraph>, AttributeReference>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct SourceNode {
  std::string name;  ///< Made up if the file has none.
  std::string domain, op, overload;
  Names inputs, outputs;  ///< An omitted one is empty.
  Attributes attributes;

  /// Such as "Conv" or "com.microsoft.Gelu".
  std::string fullOp() const { return domain.empty() ? op : domain + "." + op; }
  std::vector<const SourceGraph*> subgraphs() const;
};

/// A size, a symbol's name, or an empty name where the file says nothing.
using SourceDim = std::variant<int64_t, std::string>;

struct SourceValue {
  std::string name;
  std::string kind = "tensor";  ///< Or "sequence", "optional", "map"...
  int64_t elementType = 0;
  std::optional<std::vector<SourceDim>> shape;
};

struct SourceGraph {
  std::vector<SourceValue> inputs, outputs;
  std::map<std::string, LazyTensor> initializers;
  std::vector<SourceNode> nodes;    ///< In an order in which they can run.
  std::set<std::string> freeNames;  ///< What it reads from the graphs around it.
};

/// Versions by domain. The default domain's name is empty.
using Opsets = std::map<std::string, int64_t>;

struct SourceFunction {
  SourceGraph body;
  Attributes defaults;  ///< Every attribute that it takes; one with no default is a monostate.
  Opsets opsets;
};

struct SourceModel {
  SourceGraph graph;
  Opsets opsets;
  std::string producer;
  /// By domain, name and overload.
  std::map<std::tuple<std::string, std::string, std::string>, SourceFunction> functions;
  std::set<std::string> externalFiles;

  const SourceFunction* functionFor(const SourceNode& node) const;
};

SourceModel readSource(const std::string& path);

/// Orders the nodes and sets `freeNames`, which subgraphs must have already. Refuses a cycle, and a name that
/// is defined twice.
void sortNodes(SourceGraph& graph);

/// Visits each node of the main graph, of its subgraphs and of the functions that it calls, once.
void forEachNode(const SourceModel& model,
                 const std::function<void(const SourceNode&, const Opsets&)>& visit);

/// The dtype for a TensorProto.DataType. Refuses strings, complex numbers and what it does not know.
DType dtypeOf(int64_t elementType);
/// Kiln's name for a TensorProto.DataType, even one that it refuses.
std::string elementTypeName(int64_t elementType);

}  // namespace kiln::frontend
