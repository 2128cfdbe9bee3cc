// Ways to cut a range into pieces, for static and symbolic sizes alike.
#pragma once

#include "lib/ir/loop_builder.h"
#include "lib/kernel/knobs.h"
#include "lib/target/target.h"

namespace kiln::cpu {

constexpr int kLineBytes = 64;
constexpr int kFloatsPerLine = kLineBytes / sizeof(float);

inline int floatLanes(const Target& target) {
  return target.cpu.vectorBytes / static_cast<int>(sizeof(float));
}

/// Room for `elements` in an odd number of cache lines, so that rows this far apart spread over all sets.
inline Expr oddLines(Expr elements, int perLine = kFloatsPerLine) {
  return roundUp(elements, 2 * perLine) + perLine;
}

/// Pieces of one size, of which the last may be short.
struct Chunks {
  Expr total, size;

  /// At most `most` long, and as even as a multiple of `unit` can make them.
  static Chunks evenly(Expr total, int64_t most, int64_t unit = 1);

  /// At least one, so that an empty sum still gives its zero.
  Expr count() const { return size == total ? 1 : max(ceilDiv(total, size), 1); }
  Expr begin(Expr chunk) const { return chunk * size; }
  Expr length(Expr chunk) const {
    return size == total || (total.isConst() && total % size == 0) ? size : min(size, total - begin(chunk));
  }
};

/// `count` pieces whose lengths differ by at most one.
struct Shares {
  Expr total, count;

  Expr begin(Expr share) const { return count == total ? share : share * total / count; }
  Expr end(Expr share) const { return begin(share + 1); }
};

/// Cuts `batches` grids of tasks more finely, until `threads` have even shares of `multiplications`. It cuts
/// along `other` only where threads would idle. `isFree` says that cutting along `lead` repeats no work.
void spreadOverThreads(Shares& lead, Shares& other, bool isFree, Expr batches, Expr multiplications,
                       Expr threads);

/// The lanes of `vector`, whose number is a power of two, combined into one value.
Expr acrossLanes(Expr vector, const std::function<Expr(Expr, Expr)>& combine);

using VectorBody = std::function<void(Expr index, Expr mask)>;

/// Runs `body` over 0 to `extent` with `lanes` at a time. Only the last, partial vector is masked.
void vectorLoop(LoopBuilder& code, std::string name, Expr extent, int lanes, const VectorBody& body,
                int unroll = 1);

/// A stretch of `vectors` vectors within an axis.
struct Stretch {
  Exprs indices, masks;
};

/// Emits `body` for the `number`th stretch of an axis of `extent`: once for the whole stretches, and once for
/// the last, partial one, whose masks are then constants if the extent is.
void withStretch(LoopBuilder& code, Expr number, Expr extent, int vectors, int lanes,
                 const std::function<void(const Stretch&)>& body);

}  // namespace kiln::cpu
