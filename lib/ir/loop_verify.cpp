#include <unordered_set>

#include "lib/ir/loop.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

class Verifier {
 public:
  explicit Verifier(const Function& function) : function_(function) {}

  void run() {
    for (const Buffer& buffer : function_.buffers) define(buffer.get());
    for (const Expr var : function_.scalars) define(var.operator->());
    define(function_.block.operator->());
    define(function_.thread.operator->());
    check(function_.body);
  }

 private:
  void define(const void* object) {
    if (visible_.insert(object).second) definitions_.push_back(object);
  }

  void check(Expr e) {
    if (visible_.contains(e.operator->())) return;
    if (e->op == Op::Var) bug("kernel {} uses '{}' out of its scope", function_.name, e->name);
    for (const Expr arg : e->args) check(arg);
    define(e.operator->());
  }

  void checkFits(Expr value, DType dtype, int lanes, std::string_view place) const {
    if (value->dtype == dtype && (value->lanes == 1 || value->lanes == lanes)) return;
    bug("kernel {} puts {}x{} into '{}', which takes {}x{}", function_.name, nameOf(value->dtype),
        value->lanes, place, nameOf(dtype), lanes);
  }

  void check(const Block& block, Expr counter = {}) {
    const size_t outer = definitions_.size();
    if (counter.defined()) define(counter.operator->());
    for (const Stmt& statement : block) check(statement);
    for (; definitions_.size() > outer; definitions_.pop_back()) visible_.erase(definitions_.back());
  }

  void check(const Stmt& statement) {
    for (const Expr operand : operandsOf(statement)) check(operand);
    for (const Access& access : accessesOf(statement)) {
      if (!visible_.contains(access.buffer.get()))
        bug("kernel {} uses '{}' out of its scope", function_.name, access.buffer->name);
      checkFits(access.offset, DType::Index, access.lanes, "an offset");
      checkFits(access.mask, DType::Bool, access.lanes, "a mask");
    }
    statement.match(
        [&](const stmt::Store& s) { checkFits(s.value, s.to.buffer->dtype, s.to.lanes, s.to.buffer->name); },
        [&](const stmt::Allocate& s) { define(s.buffer.get()); }, [&](const stmt::Read& s) { check(s.reg); },
        [&](const stmt::Assign& s) {
          check(s.reg);
          checkFits(s.value, s.reg->dtype, s.reg->lanes, s.reg->name);
        },
        [&](const stmt::For& s) {
          checkFits(s.end, DType::Index, 1, "a loop's end");
          check(s.body, s.var);
        },
        [&](const stmt::While& s) {
          checkFits(s.reg, DType::Bool, 1, "a condition");
          check(s.body);
        },
        [&](const stmt::If& s) {
          checkFits(s.condition, DType::Bool, 1, "a condition");
          check(s.then);
          check(s.otherwise);
        },
        [](const auto&) {});
    if (std::holds_alternative<stmt::For>(statement)) return;
    for (const Expr var : bindingsOf(statement)) define(var.operator->());
  }

  const Function& function_;
  std::unordered_set<const void*> visible_;
  std::vector<const void*> definitions_;
};

}  // namespace

void verify(const Function& function) { Verifier(function).run(); }

}  // namespace kiln
