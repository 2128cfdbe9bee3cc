#include "backends/gpu/codegen/source_writer.h"

#include <algorithm>
#include <span>

#include "backends/gpu/codegen/expression_writer.h"
#include "backends/gpu/codegen/scalarize.h"
#include "lib/support/tensor.h"
#include "lib/support/text.h"

namespace kiln::gpu {

const std::string_view kCommonPrelude = R"(
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define FLOOR_DIV(a, b) ((a) < 0 ? ((a) + 1) / (b) - 1 : (a) / (b))
#define FLOOR_MOD(a, b) ((a) < 0 ? ((a) + 1) % (b) + (b) - 1 : (a) % (b))

DEVICE f32 bf16_to_f32(bf16 x) { return BITCAST(f32, (u32)x << 16); }
DEVICE bf16 f32_to_bf16(f32 x) {
  const u32 bits = BITCAST(u32, x);
  return (bf16)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
)";

namespace {

std::string elementType(const Buffer& buffer) {
  return buffer->dtype == DType::Bool ? "u8" : typeName(buffer->dtype);
}

/// Calls `visit` on a statement and on those nested in it.
void walkOne(const Stmt& statement, const std::function<void(const Stmt&)>& visit) {
  visit(statement);
  statement.match(
      [&](const stmt::For& s) { walk(s.body, visit); }, [&](const stmt::While& s) { walk(s.body, visit); },
      [&](const stmt::If& s) { walk(s.then, visit), walk(s.otherwise, visit); }, [](const auto&) {});
}

/// For each variable, the last statement of `block` that uses it.
std::unordered_map<Expr, size_t> lastUses(const Block& block) {
  std::unordered_map<Expr, size_t> last;
  size_t position = block.size();
  const std::function<void(Expr)> mark = [&](Expr e) {
    if (last.try_emplace(e, position).second) std::ranges::for_each(e->args, mark);
  };
  while (position-- > 0)
    walkOne(block[position], [&](const Stmt& s) { std::ranges::for_each(operandsOf(s), mark); });
  return last;
}

/// Whether `reg` may change before the last of `statements` has read its operands.
bool changesDuring(Expr reg, std::span<const Stmt> statements) {
  bool changes = false;
  for (const Stmt& statement : statements) {
    walkOne(statement, [&](const Stmt& s) {
      const auto* assign = std::get_if<stmt::Assign>(&s);
      changes |= assign != nullptr && assign->reg == reg && &s != &statements.back();
    });
  }
  return changes;
}

class SourceWriter {
 public:
  SourceWriter(const Function& function, Device language)
      : function_(scalarize(function, language)),
        isCuda_(language == Device::Cuda),
        expressions_(function_.body, [this](const std::string& text) { line(text); }) {}

  std::string write() {
    if (isCuda_) {
      line(fmt::format("BEGIN({}, {});", function_.threadsPerBlock,
                       std::min<int64_t>(function_.block->range.max, INT32_MAX)));
    }
    std::vector<std::string> parameters;
    for (const Buffer& buffer : function_.buffers) parameters.push_back(declareParameter(buffer));
    for (const Expr scalar : function_.scalars) parameters.push_back(declareParameter(scalar));
    define(function_.block, "BLOCK");
    define(function_.thread, "THREAD");
    declareShared();
    write(function_.body);
    const std::string resident =
        isCuda_ && function_.residentBlocks > 0 ? fmt::format(", {}", function_.residentBlocks) : "";
    return fmt::format("KERNEL({}{}) {}(\n    {}) {{\n{}}}\n", function_.threadsPerBlock, resident,
                       function_.name, join(parameters, ",\n    "), text_);
  }

 private:
  void line(const std::string& text) { text_.append(2 * depth_, ' ').append(text).append("\n"); }
  void define(Expr var, const std::string& value) {
    line(fmt::format("const {} {} = {};", typeNameOf(var), expressions_.bind(var), value));
  }
  const std::string& nameBuffer(const Buffer& buffer) {
    return buffers_[buffer.get()] = expressions_.freshName(buffer->name);
  }

  int64_t imageWidth(const Buffer& buffer) const {
    const size_t index = std::ranges::find(function_.buffers, buffer) - function_.buffers.begin();
    return index < function_.imageWidths.size() ? function_.imageWidths[index] : 0;
  }

  std::string declareParameter(const Buffer& buffer) {
    const std::string& name = nameBuffer(buffer);
    if (imageWidth(buffer) > 0) {
      return fmt::format("{0} image2d_t {1}, i64 {1}_offset",
                         writesTo(function_, buffer) ? "__write_only" : "__read_only", name);
    }
    const std::string type = (writesTo(function_, buffer) ? "" : "const ") + elementType(buffer);
    if (isCuda_) return fmt::format("{}* __restrict__ {}", type, name);
    line(fmt::format("__global {0}* restrict {1} = (__global {0}*)({1}_base + {1}_offset);", type, name));
    return fmt::format("__global char* {0}_base, i64 {0}_offset", name);
  }

  std::string declareParameter(Expr scalar) {
    if (typeNameOf(scalar) == "i64") return "i64 " + expressions_.bind(scalar);
    const std::string name = expressions_.freshName(scalar->name);
    define(scalar, name);
    return "i64 " + name;
  }

  void declareShared() {
    const SharedMemory memory = sharedMemoryOf(function_);
    for (const Buffer& buffer : sharedBuffersOf(function_)) {
      line(isCuda_ ? fmt::format("{0}* const {1} = ({0}*)(shared_memory + {2});", elementType(buffer),
                                 nameBuffer(buffer), memory.offsets.at(buffer.get()).value())
                   : fmt::format("__local {} {}[{}] __attribute__((aligned(16)));", elementType(buffer),
                                 nameBuffer(buffer), buffer->size.value()));
    }
  }

  void write(const Block& block) {
    const std::unordered_map<Expr, size_t> last = lastUses(block);
    for (size_t i = 0; i < block.size(); ++i) {
      // A register that keeps its value for as long as a copy is needed stands for that copy.
      const auto* read = std::get_if<stmt::Read>(&block[i]);
      if (read != nullptr && !last.contains(read->var)) continue;
      if (read != nullptr &&
          !changesDuring(read->reg, std::span(block).subspan(i, last.at(read->var) + 1 - i))) {
        expressions_.bind(read->var, expressions_.write(read->reg));
      } else {
        block[i].match([&](const auto& kind) { write(kind); });
      }
    }
  }

  void writeNested(const Block& block) {
    ++depth_;
    expressions_.inScope([&] { write(block); });
    --depth_;
  }

  std::string address(const Access& access) {
    return fmt::format("{} + {}", buffers_.at(access.buffer.get()), expressions_.operand(access.offset));
  }

  /// The image and the coordinates of an access.
  std::string texel(const Access& access) {
    const Expr number = access.offset / access.lanes;
    const std::string x = expressions_.write(number % imageWidth(access.buffer));
    return fmt::format("{}, {}, {}", buffers_.at(access.buffer.get()), x,
                       expressions_.write(number / imageWidth(access.buffer)));
  }

  /// What to read or assign; `value` has the type that is moved.
  std::string place(const Access& access, Expr value) {
    if (access.lanes == 1)
      return fmt::format("{}[{}]", buffers_.at(access.buffer.get()), expressions_.write(access.offset));
    return fmt::format("{}({}, {})", access.buffer->scope == Scope::Shared ? "SHARED" : "GLOBAL",
                       typeNameOf(value), address(access));
  }

  void write(const stmt::Load& s) {
    const std::string from =
        imageWidth(s.from.buffer) > 0 ? "READ_TEXEL(" + texel(s.from) + ")" : place(s.from, s.var);
    if (s.from.mask == true) return define(s.var, from);
    const std::string zero =
        s.var->lanes == 1 ? "0"
                          : fmt::format("make_{}({})", typeNameOf(s.var), join(Ints(s.var->lanes), ", "));
    define(s.var, fmt::format("{} ? {} : {}", expressions_.operand(s.from.mask), from, zero));
  }

  void write(const stmt::Store& s) {
    const std::string guard = s.to.mask == true ? "" : fmt::format("if ({}) ", expressions_.write(s.to.mask));
    const std::string value = expressions_.write(s.value);
    line(imageWidth(s.to.buffer) > 0 ? fmt::format("{}WRITE_TEXEL({}, {});", guard, texel(s.to), value)
                                     : fmt::format("{}{} = {};", guard, place(s.to, s.value), value));
  }

  void write(const stmt::Allocate& s) {
    if (s.buffer->scope != Scope::Private) return;
    line(fmt::format("{} {}[{}];", elementType(s.buffer), nameBuffer(s.buffer), s.buffer->size.value()));
  }

  void write(const stmt::Let& s) { define(s.var, expressions_.write(s.value)); }
  void write(const stmt::Read& s) { define(s.var, expressions_.write(s.reg)); }
  void write(const stmt::Declare& s) {
    const std::string value = expressions_.write(s.value);
    line(fmt::format("{} {} = {};", typeNameOf(s.reg), expressions_.bind(s.reg), value));
  }
  void write(const stmt::Assign& s) {
    line(fmt::format("{} = {};", expressions_.write(s.reg), expressions_.write(s.value)));
  }

  // OpenCL 1.2 has no unroll pragma, and a driver for CPUs keeps a loop's registers in memory.
  void writeUnrolled(const stmt::For& s) {
    for (int64_t i = s.begin.value(); i < s.end.value(); ++i) {
      line("{");
      expressions_.bind(s.var, std::to_string(i));
      writeNested(s.body);
      line("}");
    }
  }

  void write(const stmt::For& s) {
    if (!isCuda_ && s.begin.isConst() && s.end.isConst() && s.end.value() - s.begin.value() <= s.unroll)
      return writeUnrolled(s);
    const std::string begin = expressions_.write(s.begin), end = expressions_.operand(s.end);
    // Unrolled, a pipeline lets ptxas put off all its products and hold their operands, until it spills.
    bool waits = false;
    walk(s.body, [&](const Stmt& inner) {
      waits |= std::holds_alternative<stmt::Barrier>(inner) ||
               std::holds_alternative<stmt::Intrinsic>(inner) || std::holds_alternative<stmt::For>(inner);
    });
    if (s.unroll > 1 || (isCuda_ && waits)) line(fmt::format("#pragma unroll {}", s.unroll));
    line(fmt::format("for ({0} {1} = {2}; {1} < {3}; ++{1}) {{", typeNameOf(s.var), expressions_.bind(s.var),
                     begin, end));
    writeNested(s.body);
    line("}");
  }

  void write(const stmt::While& s) {
    line(fmt::format("while ({}) {{", expressions_.write(s.reg)));
    writeNested(s.body);
    line("}");
  }

  void write(const stmt::If& s) {
    line(fmt::format("if ({}) {{", expressions_.write(s.condition)));
    writeNested(s.then);
    if (!s.otherwise.empty()) line("} else {");
    writeNested(s.otherwise);
    line("}");
  }

  /// A function of the prelude that takes the results by reference, the operands, and then the addresses.
  void write(const stmt::Intrinsic& s) {
    std::vector<std::string> arguments;
    for (const Expr result : s.results) arguments.push_back(expressions_.bind(result));
    if (!s.results.empty()) line(fmt::format("{} {};", typeNameOf(s.results[0]), join(arguments, ", ")));
    for (const Expr arg : s.args) arguments.push_back(expressions_.write(arg));
    for (const Access& access : s.writes) arguments.push_back(address(access));
    for (const Access& access : s.reads) arguments.push_back(address(access));
    line(fmt::format("{}({});", s.name, join(arguments, ", ")));
  }

  void write(const stmt::Barrier&) { line("BARRIER();"); }
  void write(const stmt::Comment& s) { line("// " + s.text); }

  const Function function_;
  const bool isCuda_;
  ExpressionWriter expressions_;
  std::unordered_map<const BufferDecl*, std::string> buffers_;
  std::string text_;
  int depth_ = 1;
};

}  // namespace

std::string writeKernel(const Function& function, Device language) {
  return SourceWriter(function, language).write();
}

}  // namespace kiln::gpu
