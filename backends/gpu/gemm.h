// The GPU contraction, under direct conv, Winograd and matmul alike:
//   C[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n]
//
// A block computes one tile of C. It walks along k, staging slices of A and B in shared memory a few steps
// ahead of the one that it multiplies. The operands are functions of an index, so a conv's im2col matrix
// never exists. When there are too few tiles to fill the GPU, k is split, and a second stage adds the parts
// in a fixed order.
#pragma once

#include "lib/kernel/implementation.h"

namespace kiln::gpu {

enum class Engine : uint8_t { Fma, TensorCores };

/// How operands are held in shared memory and multiplied. Sums are always F32.
struct Arithmetic {
  Engine engine;
  DType staged = DType::F32;  ///< On tensor cores, F32 means TF32.

  /// For tensors of `dtype`.
  static Arithmetic of(Engine engine, DType dtype, const Target& target);
  /// Why `engine` cannot multiply tensors of `dtype`, or nothing.
  static std::string refusal(Engine engine, DType dtype, const Target& target);

  bool usesTensorCores() const { return engine == Engine::TensorCores; }
  /// The elements in 16 bytes.
  int64_t chunk() const { return 16 / bytesOf(staged); }
  double unitRoundoff() const;
  /// An operand in the staged type, if that is narrower.
  Val narrow(Val operand) const;
};

/// The knobs. Each thread, or on tensor cores each warp, owns a part of the block's tile.
struct GemmTiling {
  int64_t tileM, tileN, tileK, partM, partN, stages, splitK;
  Arithmetic arithmetic;

  GemmTiling(const Config& config, Arithmetic arithmetic);

  int threads() const;
  /// Slices are A[tileM][pitchA] and B[tileK][pitchB]. The padding spreads a column over the banks.
  int64_t pitchA() const { return tileK + arithmetic.chunk(); }
  int64_t pitchB() const { return tileN + (arithmetic.usesTensorCores() ? 8 : 4); }
  int64_t sharedBytes() const {
    return stages * (tileM * pitchA() + tileK * pitchB()) * bytesOf(arithmetic.staged);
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

struct Gemm {
  Expr batch, m, n, k;
  GemmOperand a, b;
  /// Takes the results at (batch, m, n), where n has lanes.
  std::function<void(LoopBuilder&, Expr batch, Expr m, Expr n, Expr value, Expr mask)> store;
};

/// B as an anchor's input 1, prepared as panels of one tile's width. `index` orders (batch, panel, k,
/// column).
GemmOperand panelsOfWeights(Kernel& kernel, std::function<Exprs(Expr, Expr, Expr, Expr)> index);

/// Adds the stages, under the kernel's knobs.
void scheduleGemm(Kernel& kernel, const Gemm& gemm, Arithmetic arithmetic);

}  // namespace kiln::gpu
