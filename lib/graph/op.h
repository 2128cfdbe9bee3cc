// What a core op is: a rule for its types, and one definition of its meaning that every target can emit.
#pragma once

#include <functional>
#include <string_view>

#include "lib/graph/graph.h"
#include "lib/ir/loop_builder.h"

namespace kiln {

/// How a definition reads its op's inputs. Values come in `computeType` of the input's dtype.
class Operands {
 public:
  explicit Operands(LoopBuilder& code) : code(code) {}
  virtual ~Operands() = default;

  /// Where `mask` is false the index may be out of range, and the value is unspecified.
  virtual Expr load(int input, const Exprs& index, Expr mask = true) = 0;
  /// Makes the run fail with `message` if `condition` is true. The kernel itself carries on.
  virtual void faultIf(Expr condition, std::string message) = 0;

  LoopBuilder& code;
};

enum class Reducer : uint8_t { Sum, Product, Max, Min };
std::string_view nameOf(Reducer reducer);
/// The reducer that a node's "reducer" attribute names.
Reducer reducerOf(const Node& node);
Expr identityOf(Reducer reducer, DType dtype);
/// Max and Min propagate NaN.
Expr combine(Reducer reducer, Expr a, Expr b);

/// The elements of input 0 along a node's "axes", at one index of the other axes. The backend decides how
/// lanes and threads share them.
class Row {
 public:
  virtual ~Row() = default;

  virtual Expr length() const = 0;
  /// Combines `term(element, position)` over the row.
  virtual Expr reduce(Reducer reducer, const std::function<Expr(Expr, Expr)>& term) = 0;
  /// From here on each element is `change` of what it was. The backend keeps it or computes it again.
  virtual void update(std::function<Expr(Expr)> change) = 0;
  /// Writes `result(element)` for each element, to an output of the input's shape.
  virtual void storeEach(const std::function<Expr(Expr)>& result) = 0;
  /// Writes one value to each of the outputs, whose reduced axes have extent 1.
  virtual void storeOnce(const Exprs& results) = 0;
};

/// An op whose output elements depend on each other, as parallel stages that run one after another.
class Procedure {
 public:
  /// Scalar code that may read back what it has written.
  class Task : public Operands {
   public:
    using Operands::Operands;
    virtual Expr readOutput(const Exprs& index) = 0;
    virtual void writeOutput(const Exprs& index, Expr value) = 0;
  };

  virtual ~Procedure() = default;
  /// Sets every element of the output.
  virtual void fill(const std::function<Expr(Operands&, const Exprs&)>& element) = 0;
  /// Runs `body` at each index of `extents`. Different indices must touch different elements.
  virtual void forEach(const Shape& extents, const std::function<void(Task&, const Exprs&)>& body) = 0;
  /// The same for a body that only writes, and whose index may have lanes as that of an `element` may.
  virtual void forEachVector(const Shape& extents, const std::function<void(Task&, const Exprs&)>& body) = 0;
};

/// What fusion needs to know of an op.
enum class Pattern : uint8_t {
  Constant,
  View,         ///< Index arithmetic alone, so every consumer can have its own copy.
  Elementwise,  ///< Reads its inputs at the output's index, broadcasting axes of extent 1.
  Movement,     ///< Reads a few elements at computed indices.
  Anchor,       ///< Loops over its inputs. A kernel has at most one; elementwise ops fuse around it.
  Procedure,
  Effect,  ///< Runs on the host for its effect: checks or defines a symbol.
  Control,
  Fused,
};

/// How an op's result answers a small change to one of its float operands.
enum class Response : uint8_t {
  Smooth,
  Magnifies,  ///< Continuous, but it may need all of the operand's bits, as a sine does.
  Pole,       ///< Without bound where the operand nears zero: a divisor, a logarithm, a root.
  Compares,
  Ranks,  ///< Picks among the elements of a row.
  Jumps,
};

/// What an op does to outliers: values that are not finite, or are far larger than those around them.
enum class Outliers : uint8_t {
  PassesOn,  ///< Each one in an operand gives one in the result.
  MayDrop,   ///< It selects or saturates, but makes none.
  MayMake,
};

/// How many operands an op takes.
struct Arity {
  int fewest, most;

  Arity(int exactly) : Arity(exactly, exactly) {}
  Arity(int fewest, int most) : fewest(fewest), most(most) {}
  static Arity atLeast(int fewest) { return {fewest, INT32_MAX}; }
};

/// An index that counts only where `exists`.
struct Place {
  Exprs index;
  Expr exists = true;
};

/// A part of a tensor. Only its start may differ from task to task.
struct Box {
  Exprs start;
  Shape size;
};

struct ViewLayout {
  Layout layout;
  bool scrambles = false;  ///< Neighbouring elements of the view are not a fixed distance apart in memory.
};

/// All that the compiler knows of an op.
struct OpDef {
  OpName name;
  Pattern pattern;
  Arity operands;
  /// The outputs' dtypes and shapes.
  std::function<std::vector<TensorType>(const Node&)> infer;

  // At most one of these. An op with none is run by the host or needs a schedule.
  /// The output's element at an index. It may have lanes, so branch with `select` and masks, never `when`.
  std::function<Expr(const Node&, Operands&, const Exprs&)> element;
  std::function<void(const Node&, Row&)> row;
  std::function<void(const Node&, Procedure&)> procedure;

  /// Checks, with `requireOf`, the ranks and attributes that the functions above take for granted.
  std::function<void(const Node&)> rules;
  /// See flopsOf. Without it, an elementwise op counts one for each output, and a row op for each input.
  std::function<double(const Node&)> flops;
  /// The operand that a schedule prepares, and that is therefore worth folding whatever its size.
  std::optional<int> weight;
  /// Computes the op on constants, where the reference evaluator would be too slow. Such an op always folds.
  std::function<Tensor(const Node&, const std::vector<Tensor>&)> fold;
  int regions = 0;

  /// See responseOf. Without it, an op is Smooth if its result is a float, and otherwise Jumps.
  std::function<Response(const Node&, int operand)> response;
  /// See outliersOf. Without it, an op that only moves elements MayDrop them, and any other MayMake some.
  std::function<Outliers(const Node&)> outliers;
  /// See readsOnce. Without it, views, movement and row ops do, and elementwise ops unless they broadcast.
  std::function<bool(const Node&, int operand)> readsOnce;
  /// For an op that only reorders or drops elements, which an epilogue does by storing them elsewhere: where
  /// the operand's element goes. Nothing, for a node that cannot be followed in that direction.
  std::function<std::optional<Place>(const Node&, Place)> destination;
  /// For a view whose axes are not its operand's: the layout in which it moves nothing.
  std::function<ViewLayout(const Node&)> layout;
  /// See inputBoxOf. Without it, an elementwise op needs the same box, and any other op all of its operand.
  std::function<Box(const Node&, const Box&)> inputBox;
  /// The expression that an elementwise op is, if it is one.
  std::optional<Op> expression;
  /// How many of its first operands a product multiplies. One with a `weight` has two without saying so.
  int factors = 0;
  /// Its result is operand 0, with operand 1 put at its `destination`. A kernel stores only that patch, into
  /// memory that holds operand 0, so the op needs no `element`.
  bool updates = false;
  /// It finds or applies a norm's statistics, which average out the rounding of its operand.
  bool normalizes = false;
  /// A constant operand is a factor or a limit, and so none of its values takes the place of the data's.
  bool absorbsConstants = false;
};

const OpDef& definitionOf(OpName name);

/// Throws an InternalError unless the node keeps its op's rules. Nodes from the functions in ops.h always do;
/// those in an edited dump may not.
void checkRules(const Node& node);

inline bool hasLoops(const Node& node) {
  return node.op->pattern == Pattern::Anchor || node.op->pattern == Pattern::Procedure;
}

inline bool isView(const Value* value) {
  return value->producer != nullptr && value->producer->op->pattern == Pattern::View;
}
/// The tensor that `value` is a view of, or else `value`. Some views, such as `iota`, are of no tensor.
const Value* behindViews(const Value* value);

/// Whether the node is a row op with one result for each row.
inline bool summarizesRows(const Node& node) {
  return node.op->row && node.output()->shape() != node.inputs[0]->shape();
}
/// Whether it has one for each sample and channel.
inline bool summarizesChannels(const Node& node) {
  const Shape& shape = node.inputs[0]->shape();
  return shape.size() > 2 &&
         node.output()->shape() == joined({shape[0], shape[1]}, Shape(shape.size() - 2, 1));
}
/// Whether the host reads or copies the operand, or the result takes over its memory. It must then be stored,
/// dense and row-major.
bool needsPlainMemory(const Node& node, int operand);
/// Whether the node reads each element of the operand about once, so that computing it there repeats no work.
bool readsOnce(const Node& node, int operand);

/// A box of operand 0 that holds all that `box` of the result depends on. It lies within that operand.
Box inputBoxOf(const Node& node, const Box& box);

/// Both heed Marks::isContinuous.
Response responseOf(const Node& node, int operand);
Outliers outliersOf(const Node& node);

/// Where an elementwise op whose output is at `index` reads an input of `shape`.
Exprs broadcastIndex(const Exprs& index, const Shape& shape);
/// The index in shape `to` of the element at `index` in the equally large shape `from`.
Exprs reshapeIndex(const Exprs& index, const Shape& from, const Shape& to);

/// Multiplications and additions of a node by the direct algorithm, at typical sizes.
double flopsOf(const Node& node);

}  // namespace kiln
