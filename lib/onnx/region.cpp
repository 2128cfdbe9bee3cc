#include "lib/onnx/region.h"

#include <algorithm>

#include "lib/graph/ops.h"
#include "lib/onnx/limits.h"

namespace kiln::frontend {
namespace {

constexpr int64_t kTypicalRunTimeSize = 32;

}  // namespace

Region::Region(Region* outer) : outer_(outer) {
  if (outer == nullptr) return;
  g.origins = outer->g.origins;
  loopSteps = outer->loopSteps;
}

Val Region::bring(Val x) {
  if (!x.defined() || &x.builder() == &g) return x;
  x = outer_->bring(x);
  if (const auto found = brought_.find(x.value()); found != brought_.end()) return g.wrap(found->second);
  Val inner;
  if (outer_->facts.isConstant(x.value())) {
    inner = remake(x);
  } else if (const auto sizes = outer_->facts.symbolicSizesIn(x.value())) {
    inner = ops::cast(g.dims(*sizes, toInts(x.shape())), x.dtype());
  } else {
    inner = g.param({x.dtype(), x.shape()}, x->name);
    captures_.push_back(x);
  }
  brought_[x.value()] = inner.value();
  return inner;
}

Val Region::remake(Val constant) {
  for (const Node* node :
       Facts::nodesBehind(constant.value(), [&](const Value* v) { return brought_.contains(v); })) {
    Vals inputs;
    for (const Value* input : node->inputs) inputs.push_back(g.wrap(brought_.at(input)));
    const Node& copy = *g.addLike(*node, inputs)->producer;
    for (int i = 0; i < std::ssize(copy.outputs); ++i) {
      copy.output(i)->name = node->output(i)->name;
      brought_[node->output(i)] = copy.output(i);
    }
  }
  return g.wrap(brought_.at(constant.value()));
}

Val Region::simplified(Val x) {
  const auto sizes = facts.symbolicSizesIn(x.value());
  if (!sizes || x->producedBy("dims") != nullptr) return x;
  return ops::cast(g.dims(*sizes, toInts(x.shape())), x.dtype());
}

Exprs Region::sizesIn(Val x, bool counts) {
  const auto [entry, isNew] = sizesRead_.try_emplace({x.value(), counts});
  Exprs& sizes = entry->second;
  if (!isNew) return sizes;
  sizes = facts.sizesIn(x.value());
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    if (sizes[i].defined()) continue;
    Val element = ops::cast(ops::sliceAxis(ops::reshape(x, {std::ssize(sizes)}), 0, i, 1), DType::I64);
    if (!counts) element = ops::min(ops::max(element, -kMaxSize), kMaxSize);
    const std::string name = x->name.empty() ? "size" : x->name;
    sizes[i] = ops::readDim(element, sizes.size() == 1 ? name : name + "_" + std::to_string(i),
                            {counts ? 0 : -kMaxSize, kMaxSize}, kTypicalRunTimeSize);
  }
  return sizes;
}

std::vector<std::string> Region::inputsBehind(Val x) const {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  Facts::nodesBehind(x.value(), [&](const Value* value) {
    if (value->producer != nullptr) return false;
    if (outer_ == nullptr) add(value->name);
    for (const Val& capture : captures_) {
      if (brought_.at(capture.value()) == value) std::ranges::for_each(outer_->inputsBehind(capture), add);
    }
    return true;
  });
  return names;
}

}  // namespace kiln::frontend
