// The GPU contraction, under direct conv, Winograd and matmul alike:
//   C[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n]
//
// A block computes one tile of C. It walks along k, staging slices of A and B in shared memory a few steps
// ahead of the one that it multiplies. The operands are functions of an index, so a conv's im2col matrix
// never exists. When there are too few tiles to fill the GPU, k is split, and a second stage adds the parts
// in a fixed order. Tensor cores may instead take small tiles, and share each deep slice among several warps,
// which needs no second launch.
//
// An integer product is the same GEMM on 32-bit words, each of which holds four bytes that are neighbours
// along the sum. So its k counts words, and only the instruction that multiplies them differs.
#pragma once

#include "backends/gpu/schedules/arithmetic.h"
#include "backends/gpu/schedules/moments.h"

namespace kiln::gpu {

/// The knobs. Each thread, or on tensor cores each warp, owns a part of the block's tile.
struct GemmTiling {
  int64_t tileM = 0, tileN = 0, tileK = 0, partM = 0, partN = 0, stages = 0, splitK = 1;
  /// The least number of warps that share a part's sum. Only a conv with halos has this knob.
  int64_t warpsK = 1;
  Arithmetic arithmetic;
  /// The most of a slice's depth that one warp takes, in chunks of 16 bytes.
  int64_t chunksOfWarp = 8;
  /// Whether A comes from Arithmetic::narrow, and B from `preparedPanels`.
  bool isANarrowed = false, isBPrepared = false;

  explicit GemmTiling(Arithmetic arithmetic) : arithmetic(arithmetic) {}
  GemmTiling(const Config& config, Arithmetic arithmetic);
  Config config() const;

  /// The warps that share a part's sum.
  int64_t warpsAlongK() const;
  int threads() const;
  int64_t sumsPerThread() const { return warpsAlongK() * tileM * tileN / threads(); }
  /// On tensor cores, so many neighbouring columns take turns among the fragments that hold them. A thread's
  /// sums then lie side by side, and it stores up to 16 bytes at once.
  int64_t interleavedColumns() const;
  /// Slices are A[tileM][pitchA] and B[tileK][pitchB]. The padding spreads a column over the banks.
  int64_t pitchA() const { return tileK + arithmetic.chunk(); }
  int64_t pitchB() const { return tileN + (arithmetic.usesTensorCores() ? 8 : 4); }
  /// The sums that those warps hand to the first of them.
  int64_t handedSums() const { return (warpsAlongK() - 1) * tileM * tileN; }
  int64_t sharedBytes() const {
    return stages * (tileM * pitchA() + tileK * pitchB()) * bytesOf(arithmetic.staged) +
           handedSums() * bytesOf(arithmetic.sum());
  }
};

struct GemmOperand {
  /// Whether neighbours in memory follow k, or else m (for A) or n (for B).
  bool runsAlongK;
  /// They come in whole runs of this many, or of a multiple.
  int64_t run;
  /// The elements at (batch, m or n, k), with `lane` added along the run. Zero where `mask` is false.
  std::function<Expr(LoopBuilder&, Expr batch, Expr outer, Expr k, Expr lane, Expr mask)> load;
  /// Whether m or n may pass its extent, up to a whole tile.
  bool isPadded = false;
  /// A: it comes from Arithmetic::narrow. B: from `preparedPanels`.
  bool isPrepared = false;
};

struct GemmOutput {
  Expr batch, m, n;
  /// Takes the results at (batch, m, n), where n has lanes.
  std::function<Stored(LoopBuilder&, Expr batch, Expr m, Expr n, Expr value, Expr mask)> store;
  /// Whether they are the kernel's own results, whose moments it may have to gather.
  bool isFinal = true;
};

struct Gemm {
  GemmOutput c;
  Expr k;
  GemmOperand a, b;
};

/// Weights in panels of one tile's width, [..., panel], narrowed and ordered for the GEMM under `config`.
Val preparedPanels(Val panels, const Config& config, Arithmetic arithmetic);
/// B as an anchor's input 1, from `preparedPanels`. `index` orders (batch, panel, k, column).
GemmOperand panelsOfWeights(Kernel& kernel, Arithmetic arithmetic,
                            std::function<Exprs(Expr, Expr, Expr, Expr)> index);

/// Adds the stages, under the kernel's knobs.
void scheduleGemm(Kernel& kernel, const Gemm& gemm, Arithmetic arithmetic);

class Multiplier;
/// A block's tile, by its first row and column, and its share of k.
struct TilePlace {
  Expr batch, split, m, n;
};
using Accumulate = std::function<void(LoopBuilder&, Expr thread, const TilePlace&, Multiplier& sums)>;

/// The same stages, for a schedule that stages the operands in its own way. Where the kernel gathers moments,
/// the columns are its channels, and each sample has rows of its own, in whole parts of a tile.
void scheduleTiles(Kernel& kernel, const GemmOutput& c, const GemmTiling& tiling,
                   const Accumulate& accumulate);

}  // namespace kiln::gpu
