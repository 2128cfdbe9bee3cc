// Spells scalar expressions in the C that CUDA and OpenCL have in common, given their preludes.
//
// An index is an `int` where its range proves that it fits, and an `i64` otherwise. A subexpression that is
// used twice, or is long, becomes a named constant at its first use.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "lib/ir/loop.h"

namespace kiln::gpu {

std::string typeName(DType dtype);
/// Of a variable that holds `e`; for a wide access, such as "f32x4".
std::string typeNameOf(Expr e);

class ExpressionWriter {
 public:
  /// `writeLine` takes the definitions of named constants.
  ExpressionWriter(const Block& body, std::function<void(const std::string&)> writeLine);

  std::string write(Expr e);
  /// In parentheses, if it needs them as an operand.
  std::string operand(Expr e);

  /// An identifier like `hint` that nothing else has.
  std::string freshName(std::string_view hint);
  /// From here to the end of the scope, `e` is spelled `name`.
  const std::string& bind(Expr e, std::string name);
  const std::string& bind(Expr var) { return bind(var, freshName(var->name)); }
  void inScope(const std::function<void()>& body);

 private:
  struct Text {
    std::string text;
    bool isAtom;
  };
  void countUses(Expr e);
  Text spell(Expr e);
  Text spellOp(Expr e);
  Text spellIndexOp(Expr e);
  Text spellIntegerOp(Expr e);
  Text spellCast(Expr e);
  Text infix(Expr e);
  Text call(std::string_view function, const Exprs& args);

  std::function<void(const std::string&)> writeLine_;
  std::unordered_map<Expr, int> uses_;
  std::unordered_map<Expr, std::string> names_;
  Exprs bound_;
  std::unordered_map<std::string, int> namesLike_;
};

}  // namespace kiln::gpu
