// The one expression type: tensor dims, indices, and the values that kernels compute.
//
// Expressions are pure, immutable and interned, so `==` is identity and takes one comparison. They simplify
// as they are built. An expression has one lane or several; a one-lane operand is spread over the lanes of
// the others, so code written for scalars is vectorised by passing it an index that holds `laneIndex(n)`.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "lib/support/dtype.h"

namespace kiln {

enum class Op : uint8_t {
  Const,
  Var,
  Lane,  ///< 0, 1, 2... across the lanes.
  Add,
  Sub,
  Mul,
  Div,  ///< Index: rounds down, positive divisor. Other integers: towards zero; must not trap.
  Mod,  ///< The remainder that goes with Div. Not for floats.
  Min,  ///< a < b ? a : b, so a NaN in either gives b.
  Max,  ///< a > b ? a : b.
  Fma,
  Neg,
  Abs,
  Eq,
  Lt,
  Le,
  Not,
  And,
  Or,
  Xor,  ///< Logical on Bool, bitwise on integers.
  Shl,
  Shr,  ///< The count is below the type's width. Shr keeps the sign of a signed type.
  Select,
  Cast,  ///< As in C. F16 and BF16 convert only to and from F32.
  Bitcast,
  Sqrt,
  Floor,
  Ceil,
  Round,  ///< To nearest, ties to even.
  Exp,
  Log,
  Sin,
  Cos,
  Atan,
  Tanh,
  Erf,
  Pow,
  Fmod,     ///< C's fmod.
  Pack,     ///< A vector of its scalar operands.
  Extract,  ///< Lane number `intValue` of its operand.
  Rotate,   ///< Lane i is lane (i + intValue) mod lanes of its operand.
};

std::string_view nameOf(Op op);

/// Inclusive bounds on an Index expression. A bound at ±kUnbounded is no bound.
struct Range {
  static constexpr int64_t kUnbounded = int64_t{1} << 62;
  int64_t min = -kUnbounded;
  int64_t max = kUnbounded;
};

struct ExprNode;

class Expr {
 public:
  Expr() = default;
  explicit Expr(const ExprNode* node) : node_(node) {}
  /// Literals are Bool, Index or F64; a numeric one takes on the type of the operand that it meets.
  template <std::integral T>
  Expr(T value) : Expr(intConst(std::same_as<T, bool> ? DType::Bool : DType::Index, value)) {}
  template <std::floating_point T>
  Expr(T value) : Expr(floatConst(DType::F64, value)) {}

  static Expr intConst(DType dtype, int64_t value);
  static Expr floatConst(DType dtype, double value);

  bool defined() const { return node_ != nullptr; }
  const ExprNode* operator->() const { return node_; }
  bool operator==(const Expr&) const = default;

  bool isConst() const;
  /// The value of an integer or Bool constant.
  std::optional<int64_t> asInt() const;
  /// The value of an expression known to be an integer constant.
  int64_t value() const;

 private:
  const ExprNode* node_ = nullptr;
};

struct ExprNode {
  Op op;
  DType dtype;
  int lanes = 1;
  std::vector<Expr> args;
  int64_t intValue = 0;
  double floatValue = 0;
  Range range;

  std::string name;     ///< Var: for people; two variables may share one.
  int64_t typical = 0;  ///< Var: the value that cost models assume.
  Expr bound;           ///< Var: if defined, the variable is less than this.
  Expr definition;      ///< Var: if defined, the size that it abbreviates.

  uint32_t id = 0;         ///< Order of creation.
  uint32_t newestVar = 0;  ///< Id of the youngest variable inside, or 0.
  uint16_t length = 1;     ///< Its nodes when written out in full. Saturates.
};

using Exprs = std::vector<Expr>;

}  // namespace kiln

template <>
struct std::hash<kiln::Expr> {
  size_t operator()(kiln::Expr e) const noexcept { return e.defined() ? e->id : 0; }
};

namespace kiln {

/// A new Index variable that stands for a size.
Expr makeSymbol(std::string name, Range range, int64_t typical);
/// A new Index variable with 0 <= it < `bound`.
Expr makeCounter(std::string name, Expr bound);
Expr makeVar(std::string name, DType dtype, int lanes = 1, Range range = {});
Expr laneIndex(int lanes);
/// `value` in any arithmetic type.
Expr constant(DType dtype, double value);

/// Builds and simplifies any op whose result type follows from its operands.
Expr apply(Op op, Exprs args);

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator<(Expr a, Expr b);
Expr operator<=(Expr a, Expr b);
Expr operator>(Expr a, Expr b);
Expr operator>=(Expr a, Expr b);
Expr operator!(Expr a);
Expr operator&&(Expr a, Expr b);
Expr operator||(Expr a, Expr b);
Expr operator&(Expr a, Expr b);
Expr operator|(Expr a, Expr b);
Expr operator^(Expr a, Expr b);
Expr operator<<(Expr a, Expr b);
Expr operator>>(Expr a, Expr b);
Expr eq(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
Expr clamp(Expr x, Expr low, Expr high);
Expr ceilDiv(Expr a, Expr b);
Expr roundUp(Expr a, Expr multiple);
Expr fma(Expr a, Expr b, Expr c);
Expr isNan(Expr x);
Expr select(Expr condition, Expr ifTrue, Expr ifFalse);
Expr cast(DType dtype, Expr x);
Expr bitcast(DType dtype, Expr x);
Expr pack(Exprs scalars);
Expr extract(Expr vector, int lane);
Expr rotate(Expr vector, int by);
Expr anyLane(Expr condition);

/// A shape or an index with another entry at `axis`.
inline Exprs withDim(Exprs dims, int64_t axis, Expr value) {
  dims[axis] = value;
  return dims;
}

/// `e` with other operands, simplified afresh.
Expr withArgs(Expr e, Exprs args);

/// `size`, with each long part replaced by a symbol that is defined as that part. Equal parts get the same
/// one.
///
/// A layer's sizes are built from those of the layer before, often from several copies. Abbreviating keeps
/// them short however deep the model: the host computes each such symbol once, and kernels take it as an
/// argument. `substitute`, `dependsOn` and `evaluate` see through these symbols; `variablesOf` stops at them.
Expr abbreviated(Expr size);

using Substitution = std::unordered_map<Expr, Expr>;
Expr substitute(Expr e, const Substitution& replacements);

/// The variables in `e`, each once, in order of appearance.
Exprs variablesOf(Expr e);
/// Appends those that are not in `seen`, which gains every part of `e`.
void collectVariables(Expr e, std::unordered_set<Expr>& seen, Exprs& variables);
bool dependsOn(Expr e, Expr part);

/// The value of an Index or Bool expression, given its variables. Dividing by zero gives zero.
int64_t evaluate(Expr e, const std::function<int64_t(Expr)>& valueOf);
int64_t typicalValue(Expr e);

/// a / b, if Index expression b provably divides a.
std::optional<Expr> exactDiv(Expr a, Expr b);
/// A number that provably divides the Index expression `e`; 0 for the constant 0.
int64_t knownDivisor(Expr e);

/// Infix text. `nameOf` spells the variables. By default they go by their own names, and an abbreviation by
/// what it depends on, as in "f(height, width)".
std::string toString(Expr e, const std::function<std::string(Expr)>& nameOf = {});

}  // namespace kiln
