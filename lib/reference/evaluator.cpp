// Walks a graph: binds its symbols, runs guards and control flow, and hands the other nodes to routines.
#include "lib/reference/evaluator.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "lib/graph/builder.h"
#include "lib/reference/routines.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace reference {

int64_t Symbols::operator()(Expr e) const {
  return evaluate(e, [this](Expr symbol) {
    if (!has(symbol)) bug("the symbol {} has no value", symbol->name);
    return values_.at(symbol);
  });
}

Ints Symbols::operator()(const Exprs& list) const {
  Ints values;
  for (const Expr e : list) values.push_back((*this)(e));
  return values;
}

namespace {

const Routine& routineOf(const Node& node) {
  static const Routines table = [] {
    Routines all;
    for (Routines family :
         {elementwiseRoutines(), movementRoutines(), rowRoutines(), gridRoutines(), contractionRoutines()}) {
      all.merge(family);
    }
    return all;
  }();
  const auto found = table.find(node.op->name);
  if (found == table.end()) bug("the reference evaluator has no routine for {}", node.op->name);
  return found->second;
}

Tensor stack(const Tensors& parts, DType dtype, const Ints& shape) {
  Tensor result(dtype, shape);
  std::byte* next = result.bytes();
  for (const Tensor& part : parts) {
    if (part.shape() != parts[0].shape()) fail("a value stacked by a loop changed its shape between trips");
    std::memcpy(next, part.bytes(), part.byteSize());
    next += part.byteSize();
  }
  return result;
}

class Evaluator {
 public:
  explicit Evaluator(EvaluateOptions options) : options_(std::move(options)) {}

  Tensor acceptInput(const Value& param, const Tensor& input) {
    const auto refuse = [&] {
      fail("input '{}' is {}[{}], but the model takes {}", param.name, nameOf(input.dtype()),
           join(input.shape(), ", "), toString(param.type));
    };
    if (stored(input.dtype()) != stored(param.dtype()) || input.rank() != param.rank()) refuse();
    for (int axis = 0; axis < input.rank(); ++axis) {
      const Expr dim = param.shape()[axis];
      if (dim->op == Op::Var && !symbols_.has(dim)) define(dim, input.shape()[axis]);
    }
    if (symbols_(param.shape()) != input.shape()) refuse();
    return converted(input, stored(param.dtype()));
  }

  Tensors runGraph(const Graph& graph, const Tensors& inputs) {
    std::unordered_map<const Value*, int> readsLeft;
    for (const Value* result : graph.results) ++readsLeft[result];
    for (const auto& node : graph.nodes) {
      for (const Value* input : node->inputs) ++readsLeft[input];
    }
    std::unordered_map<const Value*, Tensor> live;
    const auto read = [&](const Values& values) {
      Tensors tensors;
      for (const Value* value : values) {
        tensors.push_back(live.at(value));
        if (--readsLeft[value] == 0) live.erase(value);
      }
      return tensors;
    };
    for (size_t i = 0; i < inputs.size(); ++i) live[graph.params[i].get()] = inputs[i];
    for (const auto& node : graph.nodes) {
      Tensors outputs = runNode(*node, read(node->inputs));
      for (int i = 0; i < std::ssize(outputs); ++i) {
        if (options_.observer) options_.observer(*node->output(i), outputs[i]);
        if (readsLeft.contains(node->output(i))) live[node->output(i)] = outputs[i];
      }
    }
    return read(graph.results);
  }

  Tensors runNode(const Node& node, const Tensors& inputs) {
    if (node.is("fused")) return runGraph(node.regions[0], inputs);
    if (node.is("if")) return runIf(node, inputs);
    if (node.is("loop")) return runLoop(node, inputs);
    Tensors outputs;
    withContext(node.origins.empty() ? std::string(node.op->name) : "node '" + node.origins[0] + "'", [&] {
      if (node.is("guard")) return checkGuard(node);
      if (node.is("read_dim")) return define(node.get<Expr>("symbol"), inputs[0].getInt(0));
      if (node.is("draw")) return draw(node.get<Expr>("symbol"));
      outputs = routineOf(node)({node, inputs, symbols_});
    });
    for (int i = 0; i < std::ssize(outputs); ++i) {
      outputs[i] = converted(outputs[i], stored(node.output(i)->dtype()));
    }
    return outputs;
  }

 private:
  DType stored(DType declared) const { return options_.wide && isFloat(declared) ? DType::F64 : declared; }

  void define(Expr symbol, int64_t value) {
    const Range range = symbol->range;
    if ((value < range.min && range.min > -Range::kUnbounded) ||
        (value > range.max && range.max < Range::kUnbounded)) {
      fail("'{}' is {}, but must lie in {}..{}", symbol->name, value, range.min, range.max);
    }
    symbols_.set(symbol, value);
  }

  void draw(Expr symbol) {
    std::random_device source;
    define(symbol, std::uniform_int_distribution<int64_t>(0, symbol->range.max)(source));
  }

  void checkGuard(const Node& node) const {
    if (symbols_(node.get<Expr>("condition")) != 0) return;
    throw UserError(
        fillBlanks(node.get<std::string>("message"), toShape(symbols_(node.get<Exprs>("values")))));
  }

  // Those dims of an output that are the node's own symbols take the values in `actual`.
  void defineSizes(const Node& node, size_t output, const Ints& actual) {
    const Shape& shape = node.outputs[output]->shape();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (std::ranges::count(node.get<Exprs>("defines"), shape[axis]) > 0)
        symbols_.set(shape[axis], actual[axis]);
    }
  }

  Tensors runIf(const Node& node, const Tensors& inputs) {
    const Graph& branch = node.regions[inputs[0].getInt(0) != 0 ? 0 : 1];
    Tensors outputs = runGraph(branch, {inputs.begin() + 1, inputs.end()});
    for (size_t i = 0; i < outputs.size(); ++i) defineSizes(node, i, outputs[i].shape());
    return outputs;
  }

  Tensors runLoop(const Node& node, Tensors state) {
    const size_t carried = node.integer("carried");
    const int64_t limit = symbols_(node.get<Expr>("limit"));
    std::vector<Tensors> parts(node.outputs.size());
    int64_t trips = 0;
    for (;; ++trips) {
      symbols_.set(node.get<Expr>("iteration"), trips);
      for (size_t i = 0; i < carried; ++i) defineSizes(node, i, state[i].shape());
      if (trips >= limit || (node.flag("conditional") && state[0].getInt(0) == 0)) break;
      const Tensors results = runGraph(node.regions[0], state);
      std::copy_n(results.begin(), carried, state.begin());
      for (size_t i = carried; i < results.size(); ++i) parts[i].push_back(results[i]);
    }
    state.resize(carried);
    for (size_t i = carried; i < parts.size(); ++i) {
      const Value& output = *node.outputs[i];
      Ints actual = trips > 0 ? parts[i][0].shape() : Ints(output.rank() - 1, 0);
      actual.insert(actual.begin(), trips);
      defineSizes(node, i, actual);
      state.push_back(stack(parts[i], stored(output.dtype()), symbols_(output.shape())));
    }
    return state;
  }

  EvaluateOptions options_;
  Symbols symbols_;
};

}  // namespace
}  // namespace reference

std::vector<Tensor> evaluate(const Graph& graph, const std::vector<Tensor>& inputs,
                             const EvaluateOptions& options) {
  if (inputs.size() != graph.params.size()) {
    fail("the model takes {} inputs, but {} were given", graph.params.size(), inputs.size());
  }
  reference::Evaluator evaluator(options);
  std::vector<Tensor> accepted;
  accepted.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i)
    accepted.push_back(evaluator.acceptInput(*graph.params[i], inputs[i]));
  return evaluator.runGraph(graph, accepted);
}

std::vector<Tensor> evaluateNode(const Node& node, const std::vector<Tensor>& inputs) {
  return reference::Evaluator({.wide = false}).runNode(node, inputs);
}

}  // namespace kiln
