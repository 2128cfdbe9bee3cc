#include "lib/kernel/backend.h"

#include <algorithm>

#include "lib/kernel/fallback.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

class PortTask : public Procedure::Task {
 public:
  PortTask(Ports& ports, LoopBuilder& code, Expr mask = true)
      : Task(code), ports_(ports), mask_(mask), operands_(ports.operands(code, mask)) {}

  Expr load(int input, const Exprs& index, Expr mask) override { return operands_->load(input, index, mask); }
  void faultIf(Expr condition, std::string message) override {
    operands_->faultIf(condition, std::move(message));
  }
  Expr readOutput(const Exprs& index) override { return ports_.loadOutput(code, index); }
  void writeOutput(const Exprs& index, Expr value) override { ports_.store(code, index, value, mask_); }

 private:
  Ports& ports_;
  const Expr mask_;
  std::unique_ptr<Operands> operands_;
};

// Each step of a procedure is a stage of the map emitter.
class MappedProcedure : public Procedure {
 public:
  MappedProcedure(const Backend& backend, Kernel& kernel) : backend_(backend), kernel_(kernel) {}

  void fill(const std::function<Expr(Operands&, const Exprs&)>& element) override {
    backend_.emitMap(
        kernel_, kernel_.node.output()->type, true, [&](LoopBuilder& code, const Exprs& index, Expr mask) {
          kernel_.ports.store(code, index, element(*kernel_.ports.operands(code, mask), index), mask);
        });
  }

  void forEach(const Shape& extents, const std::function<void(Task&, const Exprs&)>& body) override {
    if (product(extents) == 0) return;
    backend_.emitMap(kernel_, {.shape = extents}, false,
                     [&](LoopBuilder& code, const Exprs& index, Expr mask) {
                       PortTask task(kernel_.ports, code);
                       code.when(mask, [&] { body(task, index); });
                     });
  }

  void forEachVector(const Shape& extents, const std::function<void(Task&, const Exprs&)>& body) override {
    backend_.emitMap(kernel_, {.shape = extents}, true,
                     [&](LoopBuilder& code, const Exprs& index, Expr mask) {
                       PortTask task(kernel_.ports, code, mask);
                       body(task, index);
                     });
  }

 private:
  const Backend& backend_;
  Kernel& kernel_;
};

}  // namespace

const Implementation* Backend::implementationOf(const Node& node) const {
  if (node.choice.impl.empty()) return nullptr;
  const auto found = std::ranges::find(implementations(), node.choice.impl, &Implementation::name);
  if (found == implementations().end())
    fail("target {} has no implementation '{}'", target.name, node.choice.impl);
  return *found;
}

std::string Backend::describe(const Node& anchor) const {
  if (const Implementation* impl = implementationOf(anchor))
    return impl->name + impl->variant(anchor.choice.config);

  return fmt::format("{}.generic.{}", target.name, hasLoops(anchor) ? anchor.op->name.text() : "map");
}

double Backend::peakFlopsOf(const Node& group) const {
  const Node& anchor = anchorOf(group);
  const Implementation* impl = implementationOf(anchor);
  const double flops = flopsOf(anchor);
  if (flops == 0 || impl == nullptr) return flopsOf(group);
  return flopsOf(group) - flops * (1 - impl->arithmeticShare(anchor, target));
}

void Backend::schedule(Kernel& kernel) const {
  const OpDef& op = *kernel.node.op;
  if (const Implementation* impl = implementationOf(kernel.node)) {
    impl->schedule(kernel);
  } else if (op.row) {
    emitRows(kernel);
  } else if (op.procedure) {
    MappedProcedure procedure(*this, kernel);
    op.procedure(kernel.node, procedure);
  } else {
    KILN_CHECK(op.element || op.updates);
    TensorType domain = kernel.node.output()->type;
    if (op.updates) domain.shape = kernel.node.inputs[1]->shape();
    emitMap(kernel, domain, true, [&](LoopBuilder& code, const Exprs& index, Expr mask) {
      kernel.ports.emitElement(code, index, mask);
    });
  }
}

void Backend::scheduleBox(Kernel& host, LoopBuilder& task, Ports& ports, const Box& box) const {
  ports.crop(box);
  Kernel kernel(ports, target, traits);
  kernel.threads = 1;
  schedule(kernel);
  addFallback(kernel);
  KILN_CHECK(kernel.workspaces.empty() && ports.moments() == nullptr);
  host.parameters.merge(kernel.parameters);
  for (Kernel::Stage& stage : kernel.stages) {
    KILN_CHECK(stage.function.threadsPerBlock == 1);
    task.loop(stage.function.name, stage.blocks, [&](Expr block) {
      task.emit(stmt::Let{stage.function.block, block});
      task.emit(stmt::Let{stage.function.thread, 0});
      for (const Stmt& statement : stage.function.body) task.emit(statement);
    });
  }
}

}  // namespace kiln
