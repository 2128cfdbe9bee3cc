// Loop IR as text.
#include "lib/ir/loop.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

class Printer {
 public:
  explicit Printer(bool withNames) : withNames_(withNames) {}

  std::string print(const Function& function) {
    const std::string buffers = join(function.buffers, ", ", [&](const Buffer& buffer) {
      return fmt::format("{}: {} align {}", name(buffer), nameOf(buffer->dtype), buffer->alignment);
    });
    const std::string scalars = join(function.scalars, ", ", [&](Expr scalar) { return declared(scalar); });
    const std::string block = name(function.block);
    line(fmt::format("kernel {}({}; {}) for {}, {} < {}:", withNames_ ? function.name : "", buffers, scalars,
                     block, name(function.thread), function.threadsPerBlock));
    nested(function.body);
    return std::move(text_);
  }

 private:
  const std::string& name(const void* object, const std::string& hint) {
    std::string& known = names_[object];
    if (known.empty()) {
      const std::string stem = withNames_ ? toIdentifier(hint) : "v";
      const int earlier = timesUsed_[stem]++;
      known = earlier == 0 ? stem : fmt::format("{}.{}", stem, earlier);
    }
    return known;
  }
  const std::string& name(Expr var) { return name(var.operator->(), var->name); }
  const std::string& name(const Buffer& buffer) { return name(buffer.get(), buffer->name); }

  std::string declared(Expr var) {
    if (var->dtype == DType::Index && var->lanes == 1)
      return fmt::format("{}: {}..{}", name(var), var->range.min, var->range.max);
    return fmt::format("{}: {}x{}", name(var), nameOf(var->dtype), var->lanes);
  }

  // A deep expression gets a line of its own, so that sharing it does not make the text grow exponentially.
  Expr shortened(Expr e, int& size) {
    constexpr int kLongest = 40;
    if (const auto found = temporaries_.find(e); found != temporaries_.end()) e = found->second;
    ++size;
    if (e->args.empty() || e->dtype == DType::Index) return e;
    int own = 0;
    Exprs args;
    for (const Expr arg : e->args) args.push_back(shortened(arg, own));
    const Expr result = withArgs(e, args);
    if (own <= kLongest) {
      size += own;
      return result;
    }
    const Expr temporary = makeVar("t", e->dtype, e->lanes);
    line(fmt::format("{} = {}", name(temporary), plain(result)));
    return temporaries_[e] = temporary;
  }

  std::string plain(Expr e) {
    return toString(e, [&](Expr var) { return name(var); });
  }

  std::string expr(Expr e) {
    int size = 0;
    return plain(shortened(e, size));
  }

  std::string access(const Access& a) {
    const std::string offset = expr(a.offset);
    const std::string span = a.lanes > 1 && a.isContiguous() ? fmt::format(" +: {}", a.lanes) : "";
    const std::string mask = a.mask == true ? "" : " if " + expr(a.mask);
    return fmt::format("{}[{}{}{}]", name(a.buffer), offset, span, mask);
  }

  void bind(const std::string& target, const std::string& value) { line(target + " = " + value); }
  void line(const std::string& text) { text_.append(2 * depth_, ' ').append(text).push_back('\n'); }

  void nested(const Block& block) {
    ++depth_;
    for (const Stmt& statement : block) print(statement);
    --depth_;
  }

  void print(const Stmt& statement) {
    temporaries_.clear();
    statement.match(
        [&](const stmt::Let& s) {
          const std::string value = expr(s.value);
          bind(name(s.var), value);
        },
        [&](const stmt::Load& s) {
          const std::string value = access(s.from);
          bind(name(s.var), value);
        },
        [&](const stmt::Store& s) {
          const std::string value = expr(s.value);
          bind(access(s.to), value);
        },
        [&](const stmt::Allocate& s) {
          const std::string size = expr(s.buffer->size);
          line(fmt::format("{} {}: {}[{}]", s.buffer->scope == Scope::Shared ? "shared" : "private",
                           name(s.buffer), nameOf(s.buffer->dtype), size));
        },
        [&](const stmt::Declare& s) {
          const std::string value = expr(s.value);
          bind("register " + declared(s.reg), value);
        },
        [&](const stmt::Read& s) { bind(name(s.var), name(s.reg)); },
        [&](const stmt::Assign& s) { bind(name(s.reg), expr(s.value)); },
        [&](const stmt::For& s) {
          const std::string begin = expr(s.begin);
          const std::string end = expr(s.end);
          line(fmt::format("for {} in {}..{}{}:", name(s.var), begin, end,
                           s.unroll > 1 ? fmt::format(" unroll {}", s.unroll) : ""));
          nested(s.body);
        },
        [&](const stmt::While& s) {
          line(fmt::format("while {}:", name(s.reg)));
          nested(s.body);
        },
        [&](const stmt::If& s) {
          line(fmt::format("if {}:", expr(s.condition)));
          nested(s.then);
          if (!s.otherwise.empty()) line("else:");
          nested(s.otherwise);
        },
        [&](const stmt::Barrier&) { line("barrier"); },
        [&](const stmt::Intrinsic& s) {
          std::vector<std::string> operands;
          for (const Access& a : accessesOf(statement)) operands.push_back(access(a));
          for (const Expr arg : s.args) operands.push_back(expr(arg));
          const std::string results = join(s.results, ", ", [&](Expr result) { return declared(result); });
          line(
              fmt::format("{}{}{}({})", results, results.empty() ? "" : " = ", s.name, join(operands, ", ")));
        },
        [&](const stmt::Comment& s) { line("# " + s.text); });
  }

  bool withNames_;
  std::string text_;
  size_t depth_ = 0;
  std::unordered_map<const void*, std::string> names_;
  std::unordered_map<std::string, int> timesUsed_;
  Substitution temporaries_;
};

}  // namespace

std::string toString(const Function& function, bool withNames) { return Printer(withNames).print(function); }

}  // namespace kiln
