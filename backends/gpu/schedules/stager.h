// Brings slices of one GEMM operand from global into shared memory, 16 bytes at a time where it can.
//
// An operand that is a plain aligned load goes by `cp.async`. Any other, such as one that is converted or has
// a prologue, is loaded into registers by `fetch` and stored by `storeFetched`, with the multiplication in
// between.
#pragma once

#include "backends/gpu/schedules/gemm.h"

namespace kiln::gpu {

/// One step's slice in shared memory.
struct Slice {
  Buffer buffer;
  Expr start;
  int64_t pitch;

  /// Where a row lies, unless they simply follow each other.
  std::function<Expr(Expr)> placeOfRow;

  Expr at(Expr row, Expr column) const {
    return start + (placeOfRow ? placeOfRow(row) : row) * pitch + column;
  }
};

/// Shared memory takes 128 bytes at a time. Where they fill two or four padded lines, those cover all banks
/// only if they lie apart. This reorders each eight lines so. `length` and `pitch` count 16 bytes.
Expr spreadOverBanks(Expr line, int64_t length, int64_t pitch);

/// Moves pieces, each what a thread takes with one access, into a Shared buffer.
class PieceMover {
 public:
  /// Emits the loads of a piece, and returns its elements.
  using Load = std::function<Expr()>;

  /// With `narrows`, it rounds for TF32 too.
  PieceMover(LoopBuilder& code, Arithmetic arithmetic, Buffer buffer, bool narrows = false)
      : code_(code), arithmetic_(arithmetic), buffer_(std::move(buffer)), narrows_(narrows) {}

  const Buffer& buffer() const { return buffer_; }
  /// The access, if that is all there is to `load`, and it takes one 16-byte instruction.
  std::optional<Access> asPlainCopy(const Load& load) const;
  void fetch(Expr offset, Expr exists, bool mayCopyAsync, const Load& load);
  void storeFetched();

 private:
  struct Fetched {
    Expr offset, value, exists;
  };

  Expr staged(Expr value) const;

  LoopBuilder& code_;
  Arithmetic arithmetic_;
  Buffer buffer_;
  bool narrows_;
  std::vector<Fetched> fetched_;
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
  /// Starts on the slice for `step`, which begins at `firstK`, and `further` past the source's first row or
  /// column. Unless `isNeeded`, it reads nothing.
  void fetch(Expr step, Expr firstK, Expr isNeeded, Expr further = 0);
  void storeFetched() { mover_.storeFetched(); }

 private:
  struct Piece {
    Expr outer, k, exists;
  };

  std::vector<Piece> dealPieces(Expr thread, int64_t lines, int64_t piecesPerLine) const;
  Expr load(const Piece& piece, Expr firstK, Expr isNeeded, Expr further) const;

  LoopBuilder& code_;
  const GemmTiling& tiling_;
  Source source_;
  int lanes_;
  int64_t pitch_, sliceSize_;
  PieceMover mover_;
  std::vector<Piece> pieces_;
  bool isAsync_ = false;
};

}  // namespace kiln::gpu
