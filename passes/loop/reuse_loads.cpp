#include <map>
#include <tuple>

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
      if (!twins_.empty()) rewriteOwnOperands(statement, [&](Expr e) { return withTwins(e); });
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
          twins_[load->var] = first->second;
          continue;
        }
      }
      kept.push_back(std::move(statement));
    }
    block = std::move(kept);
  }

 private:
  Expr withTwins(Expr e) {
    if (const auto known = twins_.find(e); known != twins_.end()) return known->second;
    if (e->args.empty()) return e;
    Exprs args = e->args;
    for (Expr& arg : args) arg = withTwins(arg);
    return twins_[e] = args == e->args ? e : withArgs(e, std::move(args));
  }

  std::unordered_set<const BufferDecl*> readOnly_;
  Substitution twins_;  ///< Of the dropped loads, and of what has been rewritten so far.
};

}  // namespace

void reuseLoads(Function& function) { Reuse(function).sweep(function.body); }

}  // namespace kiln
