// Brings slices of one GEMM operand from global into shared memory, 16 bytes at a time where it can.
//
// An operand that is a plain aligned load goes by `cp.async`. Any other, such as one that is converted or has
// a prologue, is loaded into registers by `fetch` and stored by `land`, with the multiplication in between.
#pragma once

#include "backends/gpu/schedules/gemm.h"

namespace kiln::gpu {

/// One step's slice in shared memory.
struct Slice {
  Buffer buffer;
  Expr start;
  int64_t pitch;

  Expr at(Expr row, Expr column) const { return start + row * pitch + column; }
};

class Stager {
 public:
  struct Source {
    std::string name;
    const GemmOperand& operand;
    Expr batch, firstOuter, outerExtent, depth;
    bool isA;
  };

  Stager(LoopBuilder& code, Expr thread, const GemmTiling& tiling, const Target& target, Source source);

  bool isAsync() const { return isAsync_; }
  Slice slice(Expr step) const;
  /// Starts on the slice for `step`, which begins at `firstK`. Unless `isNeeded`, it reads nothing.
  void fetch(Expr step, Expr firstK, Expr isNeeded);
  void land();

 private:
  /// What a thread moves with one access.
  struct Piece {
    Expr outer, k, exists;
  };
  struct Pending {
    Expr offset, value, exists;
  };

  std::vector<Piece> dealPieces(Expr thread, int64_t lines, int64_t piecesPerLine) const;
  Expr load(const Piece& piece, Expr firstK, Expr isNeeded);
  /// The access, if that is all there is to loading a piece, and it takes one 16-byte instruction.
  std::optional<Access> asPlainCopy(const Piece& piece, Expr firstK, Expr isNeeded);

  LoopBuilder& code_;
  const GemmTiling& tiling_;
  Source source_;
  int lanes_;
  int64_t pitch_, sliceSize_;
  Buffer buffer_;
  std::vector<Piece> pieces_;
  bool isAsync_ = false;
  std::vector<Pending> pending_;
};

}  // namespace kiln::gpu
