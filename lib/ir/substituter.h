// Substitution into many expressions, which visits what they share once.
#pragma once

#include "lib/ir/expr.h"

namespace kiln {

class Substituter {
 public:
  /// `part` must be in none of the expressions seen so far.
  void replace(Expr part, Expr replacement);
  Expr into(Expr e);

 private:
  Substitution known_;
  uint32_t oldest_ = UINT32_MAX;  ///< What was made before every replaced part holds none of them.
};

}  // namespace kiln
