// How a product's operands are held in shared memory and multiplied.
#pragma once

#include "backends/gpu/words.h"
#include "lib/kernel/implementation.h"

namespace kiln::gpu {

enum class Engine : uint8_t {
  Fma,
  TensorCores,
  /// As accurate as Fma: each f32 operand is split in two TF32 halves, and a product takes three of theirs.
  SplitTf32,
};

/// Tensor cores round f32 operands, and take any others as they are.
inline bool roundsOperands(Engine engine, const Node& product) {
  return engine == Engine::TensorCores && product.output()->dtype() == DType::F32;
}

struct Arithmetic {
  Engine engine;
  DType staged = DType::F32;  ///< On tensor cores, F32 means TF32. U32 means words of bytes.
  DType byte = DType::I8;     ///< Of A's words. B's are I8.
  /// Whether an infinite operand may give NaN, as it does in Winograd anyway. Splitting is then cheaper.
  bool losesInfinities = false;

  /// For tensors of `dtype`.
  static Arithmetic of(Engine engine, DType dtype, const Target& target);
  static Arithmetic of(Engine engine, const Node& product, const Target& target);
  /// Why `engine` cannot multiply the node's tensors, or nothing.
  static std::string refusal(Engine engine, const Node& product, const Target& target);

  auto operator<=>(const Arithmetic&) const = default;

  bool usesTensorCores() const { return engine != Engine::Fma; }
  bool isSplit() const { return engine == Engine::SplitTf32; }
  /// Whether operands need `roundedForTf32`.
  bool isTf32() const { return engine == Engine::TensorCores && staged == DType::F32; }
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

  /// A value as it is multiplied: in the staged type, and rounded.
  Expr narrow(Expr value) const;
  Val narrow(Val operand) const;
};

/// A tensor core cuts off the low 13 bits of a float, which biases every sum. Half a unit more makes that a
/// rounding.
Expr roundedForTf32(Expr value);

}  // namespace kiln::gpu
