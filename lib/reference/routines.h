// The evaluator's routines, one for each core op that computes tensors, and the arithmetic they share.
#pragma once

#include <limits>
#include <unordered_map>

#include "lib/graph/op.h"
#include "lib/reference/strided.h"

namespace kiln::reference {

using Tensors = std::vector<Tensor>;

/// The values that symbols have at this point of a run.
class Symbols {
 public:
  bool has(Expr symbol) const { return values_.contains(symbol); }
  void set(Expr symbol, int64_t value) { values_[symbol] = value; }
  int64_t operator()(Expr e) const;
  Ints operator()(const Exprs& list) const;

 private:
  std::unordered_map<Expr, int64_t> values_;
};

/// A node about to run.
struct Call {
  const Node& node;
  const Tensors& inputs;
  const Symbols& symbols;

  /// The shape of the first output.
  Ints shape() const { return symbols(node.output()->shape()); }
  /// The values of an attribute that lists expressions.
  Ints sizes(std::string_view name) const { return symbols(node.get<Exprs>(name)); }
};

/// A routine may return wider types than its node declares; the evaluator rounds or wraps them.
using Routine = std::function<Tensors(const Call&)>;
using Routines = std::unordered_map<std::string_view, Routine>;

Routines elementwiseRoutines();
Routines movementRoutines();
Routines rowRoutines();
Routines gridRoutines();
Routines contractionRoutines();

/// F64, U64 or I64: whichever holds every value of `dtype`.
inline DType widest(DType dtype) {
  return isFloat(dtype) ? DType::F64 : dtype == DType::U64 ? DType::U64 : DType::I64;
}
inline Tensor widened(const Tensor& x) { return converted(x, widest(x.dtype())); }

/// Calls `action` with a zero of the C++ type that matches `widest(dtype)`.
template <typename Action>
auto withWidest(DType dtype, const Action& action) {
  if (isFloat(dtype)) return action(double{});
  return dtype == DType::U64 ? action(uint64_t{}) : action(int64_t{});
}

/// Integers compute unsigned, so that they wrap.
template <typename T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <typename T>
bool isNanValue(T x) {
  return x != x;  // NOLINT(misc-redundant-expression): std::isnan would convert an integer.
}

template <typename T>
T reduced(Reducer reducer, T a, T b) {
  switch (reducer) {
    case Reducer::Sum: return Wrapping<T>(a) + b;
    case Reducer::Product: return Wrapping<T>(a) * b;
    case Reducer::Max: return a > b || isNanValue(a) ? a : b;
    default: return a < b || isNanValue(a) ? a : b;
  }
}

/// What reducing no elements of `dtype` gives.
template <typename T>
T neutral(Reducer reducer, DType dtype) {
  if (reducer == Reducer::Sum || reducer == Reducer::Product) return reducer == Reducer::Sum ? 0 : 1;
  if constexpr (std::is_floating_point_v<T>) {
    return (reducer == Reducer::Min ? 1 : -1) * std::numeric_limits<T>::infinity();
  } else {
    const auto highest = static_cast<T>(~uint64_t{0} >> (64 - bitsOf(dtype) + (isSignedInt(dtype) ? 1 : 0)));
    return reducer == Reducer::Min ? highest : isSignedInt(dtype) ? ~highest : 0;
  }
}

}  // namespace kiln::reference
