// Walks over loop IR.
#include "lib/ir/loop.h"

#include <algorithm>

namespace kiln {
namespace {

// The one place that knows which fields of each statement are operands. `Statement` is Stmt or const Stmt.
template <typename Statement, typename Visit>
void forEachOperand(Statement& statement, Visit visit) {
  const auto access = [&](auto& a) {
    visit(a.offset);
    visit(a.mask);
  };
  if (auto* s = std::get_if<stmt::Let>(&statement)) visit(s->value);
  if (auto* s = std::get_if<stmt::Load>(&statement)) access(s->from);
  if (auto* s = std::get_if<stmt::Declare>(&statement)) visit(s->value);
  if (auto* s = std::get_if<stmt::Assign>(&statement)) visit(s->value);
  if (auto* s = std::get_if<stmt::If>(&statement)) visit(s->condition);
  if (auto* s = std::get_if<stmt::Store>(&statement)) {
    access(s->to);
    visit(s->value);
  }
  if (auto* s = std::get_if<stmt::For>(&statement)) {
    visit(s->begin);
    visit(s->end);
  }
  if (auto* s = std::get_if<stmt::Intrinsic>(&statement)) {
    std::ranges::for_each(s->args, visit);
    std::ranges::for_each(s->reads, access);
    std::ranges::for_each(s->writes, access);
  }
}

template <typename Statement, typename Visit>
void forEachNestedBlock(Statement& statement, Visit visit) {
  if (auto* s = std::get_if<stmt::For>(&statement)) visit(s->body);
  if (auto* s = std::get_if<stmt::While>(&statement)) visit(s->body);
  if (auto* s = std::get_if<stmt::If>(&statement)) {
    visit(s->then);
    visit(s->otherwise);
  }
}

}  // namespace

void walk(const Block& block, const std::function<void(const Stmt&)>& visit) {
  for (const Stmt& statement : block) {
    visit(statement);
    forEachNestedBlock(statement, [&](const Block& nested) { walk(nested, visit); });
  }
}

std::vector<Block*> nestedBlocksOf(Stmt& statement) {
  std::vector<Block*> blocks;
  forEachNestedBlock(statement, [&](Block& nested) { blocks.push_back(&nested); });
  return blocks;
}

std::vector<Access> accessesOf(const Stmt& statement) {
  if (const auto* load = std::get_if<stmt::Load>(&statement)) return {load->from};
  if (const auto* store = std::get_if<stmt::Store>(&statement)) return {store->to};
  const auto* intrinsic = std::get_if<stmt::Intrinsic>(&statement);
  if (intrinsic == nullptr) return {};
  std::vector<Access> accesses = intrinsic->reads;
  accesses.insert(accesses.end(), intrinsic->writes.begin(), intrinsic->writes.end());
  return accesses;
}

Exprs operandsOf(const Stmt& statement) {
  if (const auto* allocate = std::get_if<stmt::Allocate>(&statement)) return {allocate->buffer->size};
  Exprs operands;
  forEachOperand(statement, [&](Expr operand) { operands.push_back(operand); });
  return operands;
}

Exprs bindingsOf(const Stmt& statement) {
  if (const auto* s = std::get_if<stmt::Let>(&statement)) return {s->var};
  if (const auto* s = std::get_if<stmt::Load>(&statement)) return {s->var};
  if (const auto* s = std::get_if<stmt::Declare>(&statement)) return {s->reg};
  if (const auto* s = std::get_if<stmt::Read>(&statement)) return {s->var};
  if (const auto* s = std::get_if<stmt::For>(&statement)) return {s->var};
  if (const auto* s = std::get_if<stmt::Intrinsic>(&statement)) return s->results;
  return {};
}

void rewriteOwnOperands(Stmt& statement, const std::function<Expr(Expr)>& rewrite) {
  forEachOperand(statement, [&](Expr& operand) { operand = rewrite(operand); });
}

void rewriteOperands(Block& block, const std::function<Expr(Expr)>& rewrite) {
  for (Stmt& statement : block) {
    rewriteOwnOperands(statement, rewrite);
    forEachNestedBlock(statement, [&](Block& nested) { rewriteOperands(nested, rewrite); });
  }
}

bool writesTo(const Function& function, const Buffer& buffer) {
  bool writes = false;
  walk(function.body, [&](const Stmt& statement) {
    if (const auto* store = std::get_if<stmt::Store>(&statement)) writes |= store->to.buffer == buffer;
    if (const auto* intrinsic = std::get_if<stmt::Intrinsic>(&statement)) {
      writes |= std::ranges::count(intrinsic->writes, buffer, &Access::buffer) > 0;
    }
  });
  return writes;
}

std::vector<Buffer> sharedBuffersOf(const Function& function) {
  std::vector<Buffer> buffers;
  walk(function.body, [&](const Stmt& statement) {
    const auto* allocate = std::get_if<stmt::Allocate>(&statement);
    if (allocate != nullptr && allocate->buffer->scope == Scope::Shared) buffers.push_back(allocate->buffer);
  });
  return buffers;
}

SharedMemory sharedMemoryOf(const Function& function) {
  SharedMemory memory;
  for (const Buffer& buffer : sharedBuffersOf(function)) {
    memory.offsets[buffer.get()] = memory.bytes;
    memory.bytes = memory.bytes + roundUp(buffer->size * bytesOf(buffer->dtype), 64);
  }
  return memory;
}

}  // namespace kiln
