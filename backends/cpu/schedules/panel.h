// Copies an operand that is not a constant into a panel, the form in which a register tile reads its right
// side.
#pragma once

#include "lib/kernel/ports.h"

namespace kiln::cpu {

/// Part of one of a kernel's inputs, as a matrix.
struct PanelSource {
  int input;
  Expr depth, columns;
  std::function<Exprs(Expr k, Expr column)> indexAt;
};

/// The room that `packPanel` needs for each column.
inline Expr panelDepth(Expr depth, int lanes) { return roundUp(depth, lanes); }

/// Writes the source as [depth][width] from `offset` on. What lies beyond its columns is left undefined.
/// Where neighbours in memory run along k, square blocks are transposed in registers.
void packPanel(LoopBuilder& code, Ports& ports, const PanelSource& source, const Buffer& to, Expr offset,
               int width, int lanes);

/// The columns of a square matrix that is given by its rows.
Exprs transposed(LoopBuilder& code, Exprs rows);

}  // namespace kiln::cpu
