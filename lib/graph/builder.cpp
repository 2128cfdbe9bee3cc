#include "lib/graph/builder.h"

#include "lib/graph/op.h"
#include "lib/support/error.h"

namespace kiln {

Node& GraphBuilder::addNode(OpName op, const Vals& inputs, Attrs attrs, std::vector<Graph> regions) {
  std::unique_ptr<Node> node(new Node{
      .op = &definitionOf(op), .attrs = std::move(attrs), .regions = std::move(regions), .origins = origins});
  for (const Val& input : inputs) node->inputs.push_back(input.value());
  for (TensorType& type : node->op->infer(*node))
    node->outputs.emplace_back(new Value{std::move(type), node.get()});
  for (Value* input : node->inputs) ++input->uses;
  return *graph_.nodes.emplace_back(std::move(node));
}

Val GraphBuilder::addLike(const Node& node, OpName op, const Vals& inputs, Attrs attrs) {
  const Val result = add(op, inputs, std::move(attrs));
  result->producer->marks = node.marks;
  result->producer->choice = node.choice;
  return result;
}

Val GraphBuilder::addLike(const Node& node, const Vals& inputs) {
  return addLike(node, node.op->name, inputs, node.attrs);
}

Vals GraphBuilder::wrap(const Values& values) {
  Vals wrapped;
  for (Value* value : values) wrapped.push_back(wrap(value));
  return wrapped;
}

Vals GraphBuilder::outputsOf(const Node& node) {
  Vals outputs;
  for (const auto& output : node.outputs) outputs.push_back(wrap(output.get()));
  return outputs;
}

Val GraphBuilder::constant(Tensor value) { return add("constant", {}, {{"value", std::move(value)}}); }

Val GraphBuilder::scalar(DType dtype, double value) {
  return constant(Tensor::ofDoubles(dtype, {}, {value}));
}

Val GraphBuilder::dims(Exprs values, Ints shape) {
  if (isStatic(values)) return constant(Tensor::ofInts(DType::I64, std::move(shape), toInts(values)));
  return add("dims", {}, {{"values", std::move(values)}, {"shape", toShape(shape)}});
}

Val GraphBuilder::iota(Shape shape, int64_t axis) {
  return add("iota", {}, {{"shape", std::move(shape)}, {"axis", axis}});
}

std::string fillBlanks(std::string message, const Exprs& values) {
  size_t at = 0;
  for (const Expr value : values) {
    at = message.find("{}", at);
    KILN_CHECK(at != std::string::npos);
    const std::string shown = toString(value);
    message.replace(at, 2, shown);
    at += shown.size();
  }
  return message;
}

void GraphBuilder::require(Expr condition, std::string_view message, Exprs values) {
  if (condition == true) return;
  if (condition == false) throw UserError(fillBlanks(std::string(message), values));
  if (!guarded_.insert(condition).second) return;
  addNode("guard", {},
          {{"condition", condition}, {"message", std::string(message)}, {"values", std::move(values)}});
}

}  // namespace kiln
