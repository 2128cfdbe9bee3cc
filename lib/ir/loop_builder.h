// Writes loop IR in the order in which it will run.
#pragma once

#include <functional>
#include <string>

#include "lib/ir/loop.h"

namespace kiln {

/// A mutable scalar or vector.
struct Register {
  Expr id;
};

class LoopBuilder {
 public:
  using Body = std::function<void()>;
  using LoopBody = std::function<void(Expr)>;

  /// Computes `value` here and names it. The simplifier sees only the range of the result.
  Expr let(std::string name, Expr value);

  /// The lanes of `offset` and `mask` decide between a scalar, a contiguous and a gathered access.
  Expr load(const Buffer& buffer, Expr offset, Expr mask = true);
  void store(const Buffer& buffer, Expr offset, Expr value, Expr mask = true);
  static Access access(const Buffer& buffer, Expr offset, Expr mask = true);

  Buffer allocate(std::string name, DType dtype, Scope scope, Expr size);

  Register declare(std::string name, Expr value, int lanes = 1);
  Expr read(Register reg);
  void assign(Register reg, Expr value);

  void loop(std::string name, Expr extent, const LoopBody& body, int unroll = 1);
  void loop(std::string name, Expr begin, Expr end, const LoopBody& body, int unroll = 1);
  /// Nested loops, the first extent outermost.
  void loops(const std::string& name, const Exprs& extents, const std::function<void(const Exprs&)>& body);
  void whileTrue(Register condition, const Body& body);
  void when(Expr condition, const Body& then, const Body& otherwise = {});

  void barrier() { emit(stmt::Barrier{}); }
  void comment(std::string text) { emit(stmt::Comment{std::move(text)}); }
  void emit(Stmt statement) { current_.push_back(std::move(statement)); }

  /// The statements that `body` emits, kept out of the current block.
  Block collect(const Body& body);
  Block finish() { return std::move(current_); }

 private:
  Block current_;
};

/// The index into a row-major array of `extents` whose flat position is `flat`, and the reverse.
Exprs unflatten(Expr flat, const Exprs& extents);
Expr flatten(const Exprs& index, const Exprs& extents);
Expr product(const Exprs& factors);

}  // namespace kiln
