// PTX text, split into functions, statements and operands. It gives no instruction a meaning.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::ptx {

/// A name or a number; `{a, b}`, `(a, b)` or `a|b`, which have several words; or `[a+offset]`.
struct Operand {
  std::vector<std::string_view> words;
  int64_t offset = 0;
};

/// Such as `.reg .b32 %r<9>` or `.global .align 4 .b8 table[2] = {1, 2}`.
struct Declaration {
  std::string_view space, name;
  int64_t bytes = 0;
  bool isFamily = false;  ///< It declares `name` followed by any number.
  std::vector<uint8_t> contents;
};

struct Statement {
  enum class Kind : uint8_t { Instruction, Label, Declaration, OpenScope, CloseScope };
  Kind kind;
  int line;
  std::string_view name;  ///< The opcode with its modifiers, or the label.
  std::string_view guard;
  bool isGuardNegated = false;
  std::vector<Operand> operands;
  Declaration declaration;
};

struct Function {
  std::vector<Declaration> results, parameters;
  std::vector<Statement> body;
  int64_t mostThreads = 1024;
};

/// Its names point into the text.
struct Module {
  int version = 0;       ///< 90 for PTX ISA 9.0.
  int architecture = 0;  ///< 80 for sm_80.
  std::vector<Declaration> variables;
  std::map<std::string_view, Function> functions;
};

Module parse(std::string_view text);

bool isLiteral(std::string_view word);
/// The bits of an integer, or of a float written as 0f3F800000 or 0d3FF0000000000000.
uint64_t bitsOf(std::string_view literal);
/// Of a type such as "b32" or "f16x2"; 0 for any other word.
int bytesOfType(std::string_view type);

}  // namespace kiln::ptx
