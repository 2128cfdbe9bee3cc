// Gives each tensor its storage: its own, a part of a concat's, or that of the tensor which it updates.
#include <numeric>

#include "lib/graph/ops.h"
#include "lib/ir/conversion.h"
#include "lib/reference/evaluator.h"
#include "passes/plan/plan_builder.h"
#include "passes/plan/updates_in_place.h"

namespace kiln {
namespace {

using Kind = Storage::Kind;

Tensor inMemoryOrder(const Value* constant) {
  if (constant->type.isPlain()) return *constant->constant();
  Graph scratch;
  const Val moved =
      ops::transpose(GraphBuilder(scratch).constant(*constant->constant()), constant->type.layout.order);
  return evaluateNode(*moved->producer, {*constant->constant()})[0];
}

// From a tensor's first element to just past its last.
Expr spanOf(const TensorType& type) {
  if (type.layout.enclosing.empty()) return type.size();
  Expr span = 1;
  const Exprs strides = type.strides();
  for (int axis = 0; axis < type.rank(); ++axis) span = span + (type.shape[axis] - 1) * strides[axis];
  return span;
}

}  // namespace

int PlanBuilder::addStorage(Kind kind, std::string name, Expr bytes) {
  plan.storages.push_back({kind, std::move(name), bytes});
  reserved_.push_back(false);
  return static_cast<int>(plan.storages.size()) - 1;
}

Address PlanBuilder::addressOf(const Value* value) {
  if (const auto found = addresses_.find(value); found != addresses_.end()) return found->second;
  if (value->constant() == nullptr) {
    // The parts of a concat have their addresses by now, so any other room around a tensor is its own.
    if (!value->type.layout.enclosing.empty()) padded_.insert(value);
    const int storage =
        addStorage(Kind::Temporary, value->name, product(value->type.room()) * bytesOf(value->dtype()));
    plan.storages[storage].rowElements = rowElementsOf(value->type, 2);
    return addresses_[value] = {storage};
  }
  const Tensor data = inMemoryOrder(value);
  const auto [entry, isNew] =
      constantsByData_.try_emplace(data.bytes(), static_cast<int>(plan.storages.size()));
  if (isNew) {
    addStorage(Kind::Constant, value->name, data.byteSize());
    plan.storages.back().constant = data;
  }
  return addresses_[value] = {entry->second};
}

void PlanBuilder::reserve(int storage, bool keep) {
  reserved_[storage] = true;
  if (plan.storages[storage].kind == Kind::Output || !plan.storages[storage].bytes.isConst())
    emit(step::Reserve{storage, keep});
}

void PlanBuilder::copy(const Value* to, const Value* from) {
  const Address address = addressOf(to), source = addressOf(from);
  if (address.storage == source.storage) return;
  reserve(address.storage);
  emit(step::Copy{address, source, to->type.byteSize()});
}

void PlanBuilder::placeParts(const Graph& graph) {
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!(*node)->marks.isInPlace) continue;
    const Value* whole = (*node)->output();
    const int64_t axis = (*node)->integer("axis");
    Address next = addressOf(whole);
    for (const Value* part : (*node)->inputs) {
      setAddress(part, next);
      next.offset = abbreviated(next.offset +
                                part->shape()[axis] * whole->type.strides()[axis] * bytesOf(whole->dtype()));
    }
  }
}

// Backwards, so that a chain of updates begins where its last one must end, such as in an output.
void PlanBuilder::placeUpdates(const Graph& graph) {
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    for (const auto& output : (*node)->outputs) {
      const Value* earlier = updatedInPlace(graph, output.get());
      if (earlier == nullptr || addresses_.contains(earlier)) continue;
      if (earlier->producedBy("fused") != nullptr || updatedInPlace(graph, earlier) != nullptr)
        setAddress(earlier, addressOf(output.get()));
    }
  }
}

Buffer PlanBuilder::bufferFor(const Value* value) {
  const Address address = addressOf(value);
  const Kind kind = plan.storages[address.storage].kind;
  const bool callersOwn = !backend.traits.alignsEndpoints && (kind == Kind::Input || kind == Kind::Output);
  const int alignment =
      callersOwn ? bytesOf(value->dtype()) : static_cast<int>(std::gcd(knownDivisor(address.offset), 16));
  const Expr size = padded_.contains(value) ? product(value->type.room()) : spanOf(value->type);
  return std::make_shared<BufferDecl>(
      BufferDecl{value->name, storageType(value->dtype()), Scope::Global, size, alignment});
}

}  // namespace kiln
