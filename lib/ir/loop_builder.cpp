#include "lib/ir/loop_builder.h"

#include <utility>

#include "lib/support/error.h"

namespace kiln {

Expr LoopBuilder::let(std::string name, Expr value) {
  if (value.isConst() || value->op == Op::Var) return value;
  const Expr var = makeVar(std::move(name), value->dtype, value->lanes, value->range);
  emit(stmt::Let{var, value});
  return var;
}

Access LoopBuilder::access(const Buffer& buffer, Expr offset, Expr mask) {
  const int lanes = std::max(offset->lanes, mask->lanes);
  if (lanes == 1) return {buffer, offset, 1, mask};
  if (const Expr first = offset - laneIndex(lanes); first->lanes == 1) return {buffer, first, lanes, mask};
  return {buffer, offset->lanes == 1 ? pack(Exprs(lanes, offset)) : offset, lanes, mask};
}

Expr LoopBuilder::load(const Buffer& buffer, Expr offset, Expr mask) {
  // The lanes' mask need not stop a load of one element that is in range anyway.
  if (offset->lanes == 1 && mask->lanes > 1 && (offset >= 0 && offset < buffer->size) == true) mask = true;
  const Access from = access(buffer, offset, mask);
  const Expr var = makeVar(buffer->name, buffer->dtype, from.lanes);
  emit(stmt::Load{var, from});
  return var;
}

void LoopBuilder::store(const Buffer& buffer, Expr offset, Expr value, Expr mask) {
  if (mask == false) return;
  emit(stmt::Store{access(buffer, offset, mask), value.isConst() ? cast(buffer->dtype, value) : value});
}

Buffer LoopBuilder::allocate(std::string name, DType dtype, Scope scope, Expr size) {
  const int alignment = scope == Scope::Shared ? 64 : 16;
  Buffer buffer = std::make_shared<BufferDecl>(BufferDecl{std::move(name), dtype, scope, size, alignment});
  emit(stmt::Allocate{buffer});
  return buffer;
}

Register LoopBuilder::declare(std::string name, Expr value, int lanes) {
  const Expr id = makeVar(std::move(name), value->dtype, std::max(lanes, value->lanes));
  emit(stmt::Declare{id, value});
  return {id};
}

Expr LoopBuilder::read(Register reg) {
  const Expr var = makeVar(reg.id->name, reg.id->dtype, reg.id->lanes);
  emit(stmt::Read{var, reg.id});
  return var;
}

void LoopBuilder::assign(Register reg, Expr value) {
  emit(stmt::Assign{reg.id, value.isConst() ? cast(reg.id->dtype, value) : value});
}

void LoopBuilder::loop(std::string name, Expr extent, const LoopBody& body, int unroll) {
  loop(std::move(name), 0, extent, body, unroll);
}

void LoopBuilder::loop(std::string name, Expr begin, Expr end, const LoopBody& body, int unroll) {
  if ((end <= begin) == true) return;
  if (end - begin == 1) return body(begin);
  const Expr var = makeCounter(std::move(name), end);
  KILN_CHECK(begin->range.max >= 0);
  emit(stmt::For{var, begin, end, unroll, collect([&] { body(var); })});
}

void LoopBuilder::loops(const std::string& name, const Exprs& extents,
                        const std::function<void(const Exprs&)>& body) {
  Exprs index;
  const std::function<void()> nest = [&] {
    if (index.size() == extents.size()) return body(index);
    loop(name, extents[index.size()], [&](Expr position) {
      index.push_back(position);
      nest();
      index.pop_back();
    });
  };
  nest();
}

void LoopBuilder::whileTrue(Register condition, const Body& body) {
  emit(stmt::While{condition.id, collect(body)});
}

void LoopBuilder::when(Expr condition, const Body& then, const Body& otherwise) {
  if (condition == true) return then();
  if (condition == false) return otherwise ? otherwise() : void();
  emit(stmt::If{condition, collect(then), otherwise ? collect(otherwise) : Block{}});
}

Block LoopBuilder::collect(const Body& body) {
  Block outer = std::exchange(current_, {});
  body();
  return std::exchange(current_, std::move(outer));
}

Exprs unflatten(Expr flat, const Exprs& extents) {
  Exprs index(extents.size(), 0);
  // The outermost axis with any extent takes what is left, and so needs no remainder.
  size_t outermost = 0;
  while (outermost < extents.size() && extents[outermost] == 1) ++outermost;
  for (size_t axis = extents.size(); axis-- > outermost;) {
    index[axis] = axis == outermost ? flat : flat % extents[axis];
    if (axis > outermost) flat = flat / extents[axis];
  }
  return index;
}

Expr flatten(const Exprs& index, const Exprs& extents) {
  Expr flat = 0;
  Expr stride = 1;
  for (size_t axis = extents.size(); axis-- > 0;) {
    flat = flat + index[axis] * stride;
    stride = stride * extents[axis];
  }
  return flat;
}

Expr product(const Exprs& factors) {
  Expr result = 1;
  for (const Expr factor : factors) result = result * factor;
  return result;
}

}  // namespace kiln
