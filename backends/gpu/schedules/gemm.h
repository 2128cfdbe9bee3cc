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

#include "backends/gpu/schedules/moments.h"
#include "backends/gpu/words.h"
#include "lib/kernel/implementation.h"

namespace kiln::gpu {

enum class Engine : uint8_t { Fma, TensorCores };

/// How operands are held in shared memory and multiplied.
struct Arithmetic {
  Engine engine;
  DType staged = DType::F32;  ///< On tensor cores, F32 means TF32. U32 means words of bytes.
  DType byte = DType::I8;     ///< Of A's words. B's are I8.

  /// For tensors of `dtype`.
  static Arithmetic of(Engine engine, DType dtype, const Target& target);
  static Arithmetic of(Engine engine, const Node& product, const Target& target);
  /// Why `engine` cannot multiply the node's tensors, or nothing.
  static std::string refusal(Engine engine, const Node& product, const Target& target);

  bool usesTensorCores() const { return engine == Engine::TensorCores; }
  bool isInteger() const { return staged == DType::U32; }
  DType sum() const { return isInteger() ? DType::I32 : DType::F32; }
  /// The terms of a sum that one staged element holds.
  int depth() const { return isInteger() ? kWordBytes : 1; }
  /// The lanes of the tensor's elements behind those of the staged ones.
  Expr elementLanes(Expr lane) const { return laneIndex(lane->lanes * depth()); }
  /// Those elements as the staged ones.
  Expr joined(Expr elements, Expr lane) const {
    return isInteger() ? wordsOf(elements, lane->lanes) : elements;
  }
  /// An operand's `run` along k, given that of its tensor's elements.
  int64_t run(int64_t elements) const { return elements % depth() == 0 ? elements / depth() : 1; }
  /// The staged elements in 16 bytes.
  int64_t chunk() const { return 16 / bytesOf(staged); }
  double unitRoundoff() const;
  /// An operand in the staged type, if that is narrower.
  Val narrow(Val operand) const;
};

/// The knobs. Each thread, or on tensor cores each warp, owns a part of the block's tile.
struct GemmTiling {
  int64_t tileM, tileN, tileK, partM, partN, stages, splitK;
  Arithmetic arithmetic;
  /// The warps that share a part's sum. Each takes at most 128 bytes of a slice's depth.
  int64_t warpsAlongK;

  GemmTiling(const Config& config, Arithmetic arithmetic);

  int threads() const;
  /// Slices are A[tileM][pitchA] and B[tileK][pitchB]. The padding spreads a column over the banks.
  int64_t pitchA() const { return tileK + arithmetic.chunk(); }
  int64_t pitchB() const { return tileN + (arithmetic.usesTensorCores() ? 8 : 4); }
  /// The sums that those warps hand to the first of them.
  int64_t handedSums() const { return (warpsAlongK - 1) * tileM * tileN; }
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
};

struct GemmOutput {
  Expr batch, m, n;
  /// Takes the results at (batch, m, n), where n has lanes.
  std::function<Stored(LoopBuilder&, Expr batch, Expr m, Expr n, Expr value, Expr mask)> store;
};

struct Gemm {
  GemmOutput c;
  Expr k;
  GemmOperand a, b;
};

/// B as an anchor's input 1, in panels of one tile's width. `index` orders (batch, panel, k, column).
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
