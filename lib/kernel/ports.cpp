#include "lib/kernel/ports.h"

#include <fmt/core.h>

#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/ir/conversion.h"

namespace kiln {
namespace {

Expr zeroOf(const Value* value) { return constant(computeType(value->dtype()), 0); }

Expr firstElement(const Tensor& tensor) {
  const DType dtype = computeType(tensor.dtype());
  return isFloat(dtype) ? Expr::floatConst(dtype, tensor.getDouble(0))
                        : Expr::intConst(dtype, tensor.getInt(0));
}

// Those whose address can be worked out without running any of `trial`.
std::vector<Access> independentAccesses(const Block& trial) {
  std::vector<Access> accesses;
  Exprs bound;
  for (const Stmt& statement : trial) {
    for (const Access& access : accessesOf(statement)) {
      if (std::ranges::none_of(bound, [&](Expr var) { return dependsOn(access.offset, var); }))
        accesses.push_back(access);
    }
    for (const Expr var : bindingsOf(statement)) bound.push_back(var);
  }
  return accesses;
}

}  // namespace

/// Evaluates the group's values at indices, each once. It must not outlive the block that it began in.
class Ports::Evaluation {
 public:
  Evaluation(Ports& ports, LoopBuilder& code) : ports_(ports), code_(code) {}

  Expr valueAt(const Value* value, const Exprs& index, Expr mask);

  void bind(const Value* value, Expr element) { bound_[value] = element; }

 private:
  struct Known {
    const Value* value;
    Exprs index;
    Expr mask, element;
  };

  Ports& ports_;
  LoopBuilder& code_;
  std::vector<Known> known_;
  std::unordered_map<const Value*, Expr> bound_;
};

class Ports::NodeOperands : public Operands {
 public:
  /// Without a `shared` evaluation each load stands alone, as it must when the node has loops of its own.
  NodeOperands(Ports& ports, LoopBuilder& code, const Node& node, Expr mask, Evaluation* shared)
      : Operands(code), ports_(ports), node_(node), mask_(mask), shared_(shared) {}

  Expr load(int input, const Exprs& index, Expr mask) override {
    Evaluation own(ports_, code);
    const Value* value = node_.inputs[input];
    return (shared_ != nullptr ? *shared_ : own)
        .valueAt(value, index, needsMask(value, index) ? mask_ && mask : true);
  }

  void faultIf(Expr condition, std::string message) override {
    condition = condition && mask_;
    if (condition == false) return;
    if (!node_.origins.empty()) message = fmt::format("node '{}': {}", node_.origins[0], message);
    if (ports_.faultMessage_.find(message) == std::string::npos) {
      ports_.faultMessage_ += (ports_.faultMessage_.empty() ? "" : ", or ") + message;
    }
    code.when(anyLane(condition), [&] { code.store(ports_.faultBuffer_, 0, 1); });
  }

 private:
  /// Nothing uses an elementwise result whose mask is false. So a broadcast operand, such as a norm's scale,
  /// is masked only where it might lie outside its tensor, and its loads can be shared and hoisted.
  bool needsMask(const Value* value, const Exprs& index) const {
    if (node_.op->pattern != Pattern::Elementwise || value->producer != nullptr ||
        value->shape() == node_.output()->shape())
      return true;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      if ((index[axis] >= 0 && index[axis] < value->shape()[axis]) != true) return true;
    }
    return false;
  }

  Ports& ports_;
  const Node& node_;
  Expr mask_;
  Evaluation* shared_;
};

Expr Ports::Evaluation::valueAt(const Value* value, const Exprs& index, Expr mask) {
  if (const auto found = bound_.find(value); found != bound_.end()) return found->second;
  if (mask == false || value->type.size() == 0) return zeroOf(value);
  if (const Tensor* tensor = value->constant()) return firstElement(*tensor);
  for (const Known& known : known_) {
    if (known.value == value && known.index == index && known.mask == mask) return known.element;
  }
  Expr element;
  if (value->producer == nullptr) {
    element = ports_.loadTensor(code_, value, index, mask);
  } else {
    NodeOperands operands(ports_, code_, *value->producer, mask, this);
    element = value->producer->op->element(*value->producer, operands, index);
  }
  known_.push_back({value, index, mask, element});
  return element;
}

Ports::Ports(const Node& group, std::vector<Buffer> inputs, std::vector<Buffer> outputs)
    : body_(group.regions[0]),
      anchor_(&anchorOf(group)),
      epilogue_(membersAfter(body_, *anchor_)),
      faultBuffer_(std::make_shared<BufferDecl>(BufferDecl{"fault", DType::I32, Scope::Global, 1, 4})) {
  for (size_t i = 0; i < inputs.size(); ++i) buffers_[body_.params[i].get()] = std::move(inputs[i]);
  for (size_t i = 0; i < outputs.size(); ++i) buffers_[body_.results[i]] = std::move(outputs[i]);
  for (const auto& member : body_.nodes) {
    if (member->is("moments")) moments_ = member.get();
  }
  std::erase_if(epilogue_, [&](const Node* member) {
    return moments_ != nullptr && isStatistic(body_, member->output());
  });
}

void Ports::holdInScratch(const Value* tensor, Buffer scratch, const Box& box) {
  buffers_.at(tensor) = std::move(scratch);
  held_[tensor] = box;
}

void Ports::crop(const Box& box) {
  GraphBuilder g(cropped_);
  anchor_ = ops::cropped(g, *uncropped_, box)->producer;
  anchor_->output()->type.layout.order = uncropped_->output()->type.layout.order;
  corner_ = box.start;
}

Expr Ports::offsetOf(const Value* tensor, Exprs index) const {
  TensorType type = tensor->type;
  if (const auto held = held_.find(tensor); held != held_.end()) {
    type = {type.dtype, held->second.size, {type.layout.order}};
    std::ranges::transform(index, held->second.start, index.begin(), std::minus());
  }
  const Exprs strides = type.strides();
  const Ints order = type.extendedAxes();
  Expr offset = 0;
  // Innermost first, which is how quotients and remainders pair up again.
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis)
    offset = offset + index[*axis] * strides[*axis];
  return offset;
}

Expr Ports::loadTensor(LoopBuilder& code, const Value* tensor, const Exprs& index, Expr mask) const {
  return fromStorage(code.load(buffers_.at(tensor), offsetOf(tensor, index), mask), tensor->dtype());
}

void Ports::storeTensor(LoopBuilder& code, const Value* tensor, const Place& place, Expr value) const {
  code.store(buffers_.at(tensor), offsetOf(tensor, place.index), toStorage(value, tensor->dtype()),
             place.exists);
}

Expr Ports::load(LoopBuilder& code, int input, const Exprs& index, Expr mask) {
  const Value* value = anchor_->inputs[input];
  const Expr element = Evaluation(*this, code).valueAt(value, index, mask);
  const Expr loaded =
      element->op == Op::Cast && isNarrowFloat(element->args[0]->dtype) ? element->args[0] : element;
  const bool isZeroWhereMasked =
      loaded->op == Op::Var && locate(input, index).has_value() && element->lanes >= mask->lanes;
  return isZeroWhereMasked ? element : select(mask, element, zeroOf(value));
}

Expr Ports::store(LoopBuilder& code, const Exprs& index, Expr value, Expr mask, int output) {
  Evaluation evaluation(*this, code);
  const Value* last = uncropped_->output(output);
  Place at{index, mask};
  std::ranges::transform(corner_, index, at.index.begin(), std::plus());
  if (anchor_->op->updates) at = anchor_->op->destination(*anchor_, at).value();
  evaluation.bind(last, value);
  for (const Node* node : epilogue_) {
    if (node->op->destination) {
      at = node->op->destination(*node, at).value();
    } else {
      value = evaluation.valueAt(node->output(), at.index, at.exists);
    }
    last = node->output();
    evaluation.bind(last, value);
  }
  storeTensor(code, last, at, value);
  return value;
}

void Ports::emitElement(LoopBuilder& code, const Exprs& index, Expr mask) {
  Evaluation evaluation(*this, code);
  NodeOperands in(*this, code, *anchor_, mask, hasLoops(*anchor_) ? nullptr : &evaluation);
  const Expr value =
      anchor_->op->updates ? in.load(1, index, true) : anchor_->op->element(*anchor_, in, index);
  store(code, index, value, mask);
}

std::unique_ptr<Operands> Ports::operands(LoopBuilder& code, Expr mask) {
  return std::make_unique<NodeOperands>(*this, code, *anchor_, mask, nullptr);
}

Expr Ports::loadOutput(LoopBuilder& code, const Exprs& index) {
  return loadTensor(code, anchor_->output(), index, true);
}

Expr Ports::loadMeasured(LoopBuilder& code, const Exprs& index, Expr mask) {
  return moments_ == anchor_ ? load(code, 0, index, mask)
                             : loadTensor(code, moments_->inputs[0], index, mask);
}

void Ports::storeMoments(LoopBuilder& code, const Exprs& index, Expr mean, Expr variance, Expr mask) {
  Evaluation evaluation(*this, code);
  evaluation.bind(moments_->output(0), mean);
  evaluation.bind(moments_->output(1), variance);
  for (const Value* result : body_.results) {
    if (isStatistic(body_, result))
      storeTensor(code, result, {index, mask}, evaluation.valueAt(result, index, mask));
  }
}

std::optional<Access> Ports::locate(int input, const Exprs& index) {
  if (behindViews(anchor_->inputs[input])->producer != nullptr) return std::nullopt;
  const std::vector<Access> loads = loadsBehind(input, index);
  return loads.empty() ? std::nullopt : std::optional(loads[0]);
}

std::vector<Access> Ports::loadsBehind(int input, const Exprs& index) {
  LoopBuilder trial;
  Evaluation(*this, trial).valueAt(anchor_->inputs[input], index, true);
  return independentAccesses(trial.finish());
}

std::vector<Access> Ports::accessesAfter(const Exprs& index) {
  LoopBuilder trial;
  store(trial, index, zeroOf(anchor_->output()));
  return independentAccesses(trial.finish());
}

}  // namespace kiln
