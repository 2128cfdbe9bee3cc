// The loop IR, in which every kernel of every target is written.
//
// Expressions are pure. Whatever reads memory or a register is a statement that binds a fresh variable.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "lib/ir/expr.h"

namespace kiln {

enum class Scope : uint8_t {
  Global,   ///< A parameter of the kernel.
  Shared,   ///< Lives for one block: a GPU's shared memory, or a CPU thread's scratch.
  Private,  ///< A small array of one thread, of constant size.
};

struct BufferDecl {
  std::string name;
  DType dtype;  ///< An arithmetic type, F16 or BF16. Bool takes a byte.
  Scope scope;
  Expr size;          ///< In elements.
  int alignment = 1;  ///< In bytes: what the address of element 0 is known to be a multiple of.
};
using Buffer = std::shared_ptr<const BufferDecl>;

/// The elements that a load or a store touches. Lanes whose mask is false touch nothing, and load zero.
struct Access {
  Buffer buffer;
  /// One lane: `lanes` consecutive elements start here. Several: each lane has its own element.
  Expr offset;
  int lanes = 1;
  Expr mask = true;

  bool isContiguous() const { return offset->lanes == 1; }
};

struct Stmt;
using Block = std::vector<Stmt>;

namespace stmt {

struct Let {
  Expr var, value;
};
struct Load {
  Expr var;
  Access from;
};
/// A one-lane value is stored to every lane.
struct Store {
  Access to;
  Expr value;
};
/// Makes a Shared or Private buffer, of undefined contents, last until the end of the enclosing block.
struct Allocate {
  Buffer buffer;
};
/// A register is a mutable variable. It appears only in these three statements, never in an expression.
struct Declare {
  Expr reg, value;
};
struct Read {
  Expr var, reg;
};
struct Assign {
  Expr reg, value;
};
/// Runs for `var` = begin (not negative), begin + 1... below end. `unroll` counts the copies of the body.
struct For {
  Expr var, begin, end;
  int unroll = 1;
  Block body;
};
/// Runs `body` while the Bool register holds true.
struct While {
  Expr reg;
  Block body;
};
struct If {
  Expr condition;
  Block then, otherwise;
};
/// Waits for every thread of the block, and orders their accesses to Shared buffers.
struct Barrier {};
/// An operation that one backend knows by name, such as a prefetch, a warp shuffle or a tensor core tile.
struct Intrinsic {
  std::string name;
  Exprs results;
  Exprs args;
  std::vector<Access> reads, writes;
};
/// Names a step of the algorithm in dumps. Never holds text from a model.
struct Comment {
  std::string text;
};

}  // namespace stmt

struct Stmt : std::variant<stmt::Let, stmt::Load, stmt::Store, stmt::Allocate, stmt::Declare, stmt::Read,
                           stmt::Assign, stmt::For, stmt::While, stmt::If, stmt::Barrier, stmt::Intrinsic,
                           stmt::Comment> {
  using variant::variant;

  /// Calls the one of `cases` that takes this kind of statement.
  template <typename... Cases>
  void match(Cases... cases) const {
    struct Visitor : Cases... {
      using Cases::operator()...;
    };
    std::visit(Visitor{cases...}, static_cast<const variant&>(*this));
  }
};

/// A kernel. Its body runs once for each thread of each block; a CPU block is a task with one thread.
struct Function {
  std::string name;
  std::vector<Buffer> buffers;  ///< Distinct parameters never overlap where one of them is written.
  Exprs scalars;                ///< Index variables.
  Expr block;                   ///< The block's number. Backends that need a grid of more axes derive it.
  Expr thread;                  ///< The thread's number in its block.
  int threadsPerBlock = 1;
  Block body;
  /// Empty, or for each buffer that is an image the texels in a row of it, and 0 for the others.
  std::vector<int64_t> imageWidths;
  /// On a GPU, the blocks that should share a multiprocessor's registers. With 0, its compiler chooses.
  int residentBlocks = 0;
  bool flushesDenormals = false;  ///< Whether the runtime may have the processor take them for zero.
};

/// Calls `visit` on every statement, a statement before those nested in it.
void walk(const Block& block, const std::function<void(const Stmt&)>& visit);
/// The accesses, the expressions used and the variables bound by one statement, without nested blocks.
std::vector<Access> accessesOf(const Stmt& statement);
Exprs operandsOf(const Stmt& statement);
Exprs bindingsOf(const Stmt& statement);
/// Replaces each expression that a statement uses with `rewrite` of it, in nested blocks too.
void rewriteOperands(Block& block, const std::function<Expr(Expr)>& rewrite);
void rewriteOwnOperands(Stmt& statement, const std::function<Expr(Expr)>& rewrite);
std::vector<Block*> nestedBlocksOf(Stmt& statement);

std::vector<Buffer> sharedBuffersOf(const Function& function);

/// The Shared buffers of a function, end to end. Their sizes may depend on its scalars alone.
struct SharedMemory {
  std::unordered_map<const BufferDecl*, Expr> offsets;
  Expr bytes = 0;
};
SharedMemory sharedMemoryOf(const Function& function);

bool writesTo(const Function& function, const Buffer& buffer);

/// Readable text. Without `withNames`, functions that differ only in their names print alike.
std::string toString(const Function& function, bool withNames = true);

/// Throws an InternalError unless every variable and buffer is in scope and all types and lanes agree.
void verify(const Function& function);

}  // namespace kiln
