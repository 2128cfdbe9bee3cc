#include <map>
#include <tuple>

#include "lib/ir/substituter.h"
#include "passes/loop/passes.h"

namespace kiln {
namespace {

class Reuse {
 public:
  explicit Reuse(const Function& function) {
    for (const Buffer& buffer : function.buffers) {
      if (!writesTo(function, buffer)) readOnly_.insert(buffer.get());
    }
  }

  void sweep(Block& block) {
    std::map<std::tuple<const BufferDecl*, uint32_t, int, uint32_t>, Expr> loaded;
    Block kept;
    for (Stmt& statement : block) {
      rewriteOwnOperands(statement, [&](Expr e) { return twins_.into(e); });
      const std::vector<Block*> nested = nestedBlocksOf(statement);
      for (Block* inner : nested) sweep(*inner);
      // Across these, a value would hold a register for long.
      if (!nested.empty() || std::holds_alternative<stmt::Barrier>(statement)) loaded.clear();
      const auto* load = std::get_if<stmt::Load>(&statement);
      if (load != nullptr && readOnly_.contains(load->from.buffer.get())) {
        const auto& [buffer, offset, lanes, mask] = load->from;
        const auto [first, isNew] =
            loaded.try_emplace({buffer.get(), offset->id, lanes, mask->id}, load->var);
        if (!isNew) {
          twins_.replace(load->var, first->second);
          continue;
        }
      }
      kept.push_back(std::move(statement));
    }
    block = std::move(kept);
  }

 private:
  std::unordered_set<const BufferDecl*> readOnly_;
  Substituter twins_;  ///< Of the dropped loads.
};

}  // namespace

void reuseLoads(Function& function) { Reuse(function).sweep(function.body); }

}  // namespace kiln
