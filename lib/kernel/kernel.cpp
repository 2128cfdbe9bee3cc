#include "lib/kernel/kernel.h"

#include <algorithm>
#include <unordered_set>

#include "lib/support/error.h"

namespace kiln {

int64_t Kernel::knob(std::string_view name) const {
  const auto found = node.choice.config.find(name);
  if (found == node.choice.config.end()) bug("{} has no knob '{}'", node.choice.impl, name);
  return found->second;
}

Expr Kernel::parameter(std::string name, Expr value) {
  if (value.isConst() || value->op == Op::Var) return value;
  const Expr symbol = makeSymbol(std::move(name), value->range, typicalValue(value));
  parameters[symbol] = substitute(value, parameters);
  return symbol;
}

Buffer Kernel::workspace(std::string name, DType dtype, Expr size) {
  return workspaces.emplace_back(std::make_shared<BufferDecl>(
      BufferDecl{std::move(name), dtype, Scope::Global, size, kStorageAlignment}));
}

void Kernel::stage(std::string name, Expr blocks, int threadsPerBlock, const StageBody& body) {
  Function function{.name = std::move(name),
                    .block = makeCounter("block", blocks),
                    .thread = makeCounter("thread", threadsPerBlock),
                    .threadsPerBlock = threadsPerBlock};
  LoopBuilder code;
  body(code, function.block, function.thread);
  function.body = code.finish();
  inferParameters(function);
  stages.push_back({std::move(function), blocks});
}

Expr Kernel::repeat(Expr count) {
  rounds = count;
  return round = count == 1 ? 0 : makeSymbol("round", {0, count->range.max}, 0);
}

void inferParameters(Function& function) {
  function.buffers.clear();
  function.scalars.clear();
  std::unordered_set<Expr> seen = {function.block, function.thread};
  walk(function.body, [&](const Stmt& statement) {
    for (const Expr operand : operandsOf(statement)) collectVariables(operand, seen, function.scalars);
    for (const Expr bound : bindingsOf(statement)) seen.insert(bound);
    for (const Access& access : accessesOf(statement)) {
      if (access.buffer->scope == Scope::Global && std::ranges::count(function.buffers, access.buffer) == 0) {
        function.buffers.push_back(access.buffer);
      }
    }
  });
}

int64_t innermostAxis(const TensorType& type) {
  const Ints order = type.extendedAxes();
  return order.empty() ? -1 : order.back();
}

int64_t texelAxis(const TensorType& type) {
  const int64_t axis = innermostAxis(type);
  return type.rank() > 2 && axis > 0 && type.shape[axis].isConst() ? axis : -1;
}

}  // namespace kiln
