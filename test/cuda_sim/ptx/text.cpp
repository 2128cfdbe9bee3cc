#include "test/cuda_sim/ptx/text.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "lib/support/error.h"

namespace kiln::ptx {
namespace {

using Kind = Statement::Kind;

/// Words, and single marks.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { take(); }

  std::string_view peek() const { return next_; }
  int line() const { return line_; }

  std::string_view take() {
    skipBlanks();
    size_t length = rest_.starts_with('-') ? 1 : 0;
    while (length < rest_.size() && isWordLetter(rest_[length])) ++length;
    const std::string_view token = rest_.substr(0, std::max<size_t>(length, 1));
    rest_.remove_prefix(token.size());
    if (token.empty() && std::exchange(hasEnded_, true)) fail("the PTX ends too soon");
    return std::exchange(next_, token);
  }
  bool accept(std::string_view token) { return next_ == token && !take().empty(); }
  void expect(std::string_view token) {
    if (!accept(token)) fail("line {} of the PTX has '{}' in place of '{}'", line_, next_, token);
  }

 private:
  static bool isWordLetter(unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '%' || c == '$';
  }

  void skipBlanks() {
    while (!rest_.empty() && (static_cast<unsigned char>(rest_[0]) <= ' ' || rest_.starts_with("//"))) {
      line_ += rest_[0] == '\n' ? 1 : 0;
      rest_.remove_prefix(rest_[0] == '/' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
  }

  std::string_view rest_, next_;
  int line_ = 1;
  bool hasEnded_ = false;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  Module module() {
    Module module;
    while (!in_.peek().empty()) {
      if (in_.accept(".version")) {
        const std::string_view number = in_.take();
        module.version = (number[0] - '0') * 10 + (number.back() - '0');
      } else if (in_.accept(".target")) {
        module.architecture = static_cast<int>(bitsOf(in_.take().substr(std::size("sm_") - 1)));
      } else if (in_.accept(".address_size")) {
        in_.expect("64");
      } else if (in_.accept(".entry") || in_.accept(".func")) {
        function(module);
      } else if (!in_.accept(".visible") && !in_.accept(".extern")) {
        module.variables.push_back(declaration());
        in_.expect(";");
      }
    }
    return module;
  }

 private:
  int64_t number() { return static_cast<int64_t>(bitsOf(in_.take())); }

  Declaration declaration() {
    Declaration declared{.space = in_.take()};
    while (in_.peek().starts_with('.')) {
      const std::string_view word = in_.take().substr(1);
      if (word == "align") in_.take();
      declared.bytes = std::max<int64_t>(declared.bytes, bytesOfType(word));
    }
    if (declared.bytes == 0) fail("line {} of the PTX has the unknown '{}'", in_.line(), declared.space);
    const int64_t elementBytes = declared.bytes;
    declared.name = in_.take();
    if ((declared.isFamily = in_.accept("<"))) in_.take(), in_.expect(">");
    if (in_.accept("[")) declared.bytes *= in_.peek() == "]" ? 0 : number(), in_.expect("]");
    if (!in_.accept("=")) return declared;
    for (const std::string_view element : operand().words) {
      for (int64_t i = 0; i < elementBytes; ++i) declared.contents.push_back(bitsOf(element) >> 8 * i);
    }
    return declared;
  }

  std::vector<Declaration> parameters() {
    std::vector<Declaration> all;
    if (!in_.accept("(")) return all;
    for (; !in_.accept(")"); in_.accept(",")) all.push_back(declaration());
    return all;
  }

  void function(Module& module) {
    Function function{.results = parameters()};
    const std::string_view name = in_.take();
    function.parameters = parameters();
    if (in_.accept(";")) return;
    if (in_.accept(".maxntid")) {
      for (function.mostThreads = number(); in_.accept(",");) function.mostThreads *= number();
    }
    if (in_.accept(".minnctapersm")) in_.take();
    int depth = 0;
    do {
      statement(function.body);
      depth += function.body.back().kind == Kind::OpenScope ? 1 : 0;
      depth -= function.body.back().kind == Kind::CloseScope ? 1 : 0;
    } while (depth > 0);
    module.functions[name] = std::move(function);
  }

  Operand operand() {
    Operand result;
    if (in_.accept("{") || in_.accept("(")) {
      for (; !in_.accept("}") && !in_.accept(")"); in_.accept(",")) result.words.push_back(in_.take());
    } else if (in_.accept("[")) {
      result.words = {in_.take()};
      if (in_.accept("+")) result.offset = number();
      in_.expect("]");
    } else {
      do result.words.push_back(in_.take());
      while (in_.accept("|"));
    }
    return result;
  }

  void statement(std::vector<Statement>& body) {
    while (in_.accept(".pragma")) {
      while (in_.take() != ";") {
      }
    }
    Statement& s = body.emplace_back(Statement{Kind::Instruction, in_.line()});
    if (in_.peek() == "{" || in_.peek() == "}") {
      s.kind = in_.take() == "{" ? Kind::OpenScope : Kind::CloseScope;
    } else if (in_.peek().starts_with('.')) {
      s.kind = Kind::Declaration;
      s.declaration = declaration();
      while (in_.accept(",")) body.emplace_back(Statement(body.back())).declaration.name = in_.take();
      in_.expect(";");
    } else {
      if (in_.accept("@")) s.isGuardNegated = in_.accept("!"), s.guard = in_.take();
      s.name = in_.take();
      if (in_.accept(":")) s.kind = Kind::Label;
      for (; s.kind == Kind::Instruction && !in_.accept(";"); in_.accept(","))
        s.operands.push_back(operand());
    }
  }

  Tokens in_;
};

}  // namespace

Module parse(std::string_view text) { return Parser(text).module(); }

bool isLiteral(std::string_view word) { return word[0] == '-' || std::isdigit(word[0]) != 0; }

uint64_t bitsOf(std::string_view literal) {
  if (literal.starts_with('-')) return 0 - bitsOf(literal.substr(1));
  std::string_view digits = literal.substr(0, literal.find('U'));
  const bool isHex =
      digits.size() > 2 && std::string_view("xXfFdD").find(digits[1]) != std::string_view::npos;
  if (isHex) digits.remove_prefix(2);
  uint64_t bits = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), bits, isHex ? 16 : 10);
  if (error != std::errc() || end != digits.end()) fail("'{}' is no number of PTX", literal);
  return bits;
}

int bytesOfType(std::string_view type) {
  static const std::map<std::string_view, int> kBytes = {
      {"pred", 1}, {"b8", 1},     {"u8", 1},  {"s8", 1},  {"b16", 2}, {"u16", 2}, {"s16", 2},
      {"f16", 2},  {"bf16", 2},   {"b32", 4}, {"u32", 4}, {"s32", 4}, {"f32", 4}, {"f16x2", 4},
      {"tf32", 4}, {"bf16x2", 4}, {"b64", 8}, {"u64", 8}, {"s64", 8}, {"f64", 8}};
  const auto found = kBytes.find(type);
  return found != kBytes.end() ? found->second : 0;
}

}  // namespace kiln::ptx
