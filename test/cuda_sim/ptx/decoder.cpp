// Calls are inlined, parameters are registers, and a modifier such as `.ftz` becomes a step of its own. So
// the tables of instructions need only the plain forms.
#include "test/cuda_sim/ptx/decoder.h"

#include <algorithm>
#include <cfenv>
#include <unordered_map>

#include "lib/support/error.h"
#include "lib/support/text.h"
#include "test/cuda_sim/ptx/draft.h"
#include "test/cuda_sim/ptx/instructions.h"

namespace kiln::ptx {
namespace {

using Place = Draft::Place;
using Places = std::vector<Place>;

const Operations& operations() {
  static const Operations table = [] {
    Operations all;
    for (const auto define : {defineIntegerArithmetic, defineFloatArithmetic, defineConversions,
                              defineMemoryAccesses, defineWarpOperations})
      define(all);
    return all;
  }();
  return table;
}

/// An opcode and its modifiers.
struct Spelling {
  std::vector<std::string> parts;

  bool drop(std::string_view modifier) { return std::erase(parts, modifier) > 0; }
  std::string text() const { return join(parts, "."); }

  Space dropSpace() {
    return drop("global")   ? Space::Global
           : drop("shared") ? Space::Shared
           : drop("local")  ? Space::Local
                            : Space::Generic;
  }
  int dropRounding() {
    drop("rn");
    return drop("rz") ? FE_TOWARDZERO : drop("rm") ? FE_DOWNWARD : drop("rp") ? FE_UPWARD : 0;
  }
};

class Decoder {
 public:
  Decoder(const Module& module, const std::map<std::string_view, uint64_t>& addresses) : module_(module) {
    Scope& names = scopes_.emplace_back();
    for (const auto& [name, address] : addresses) names.variables[name] = constant(address);
    for (const char* name : {"%tid.x", "%ctaid.x", "%ntid.x", "%nctaid.x"}) names.variables[name] = fixed(1);
    carry_ = fresh(1);
  }

  Program decodeKernel(const Function& kernel) {
    for (const Declaration& parameter : kernel.parameters) {
      if (parameter.bytes != 8) fail("parameter {} is not 64 bits wide", parameter.name);
      scopes_.back().variables[parameter.name] = fixed(2);
    }
    inlineBody(kernel);
    draft_.steps.push_back({{.flow = Flow::Exit, .line = kernel.body.back().line}});
    Program program = assignRows(draft_);
    program.localBytes = localBytes_;
    program.mostThreads = kernel.mostThreads;
    program.parameterCount = std::ssize(kernel.parameters);
    return program;
  }

 private:
  struct Scope {
    std::unordered_map<std::string_view, Place> variables;
    std::map<std::string_view, int> rowsOfFamilies;
  };
  /// Of one function. A branch to the empty name returns.
  struct Labels {
    std::map<std::string_view, int64_t> steps;
    std::vector<std::pair<size_t, std::string_view>> branches;
  };

  Place add(Draft::Variable variable) {
    draft_.variables.push_back(variable);
    return {static_cast<int>(draft_.variables.size()) - 1};
  }
  Place fresh(int rows) { return add({rows}); }
  Place fixed(int rows) { return add({rows, (draft_.fixedRows += rows) - rows}); }
  Place constant(uint64_t bits) {
    const auto found = constants_.find(bits);
    return found != constants_.end() ? found->second : constants_[bits] = add({.rows = 2, .constant = bits});
  }
  static Place upper(Place place) { return {place.variable, place.row + 1}; }

  Place resolve(std::string_view word) {
    if (isLiteral(word)) return constant(bitsOf(word));
    if (word == "_") return fresh(2);
    const std::string_view family = word.substr(0, word.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->variables.find(word); found != scope->variables.end())
        return found->second;
      if (const auto found = scope->rowsOfFamilies.find(family); found != scope->rowsOfFamilies.end())
        return scope->variables[word] = fresh(found->second);
    }
    fail("'{}' is unknown", word);
  }
  Places resolve(const Operand& operand) {
    Places places;
    for (const std::string_view word : operand.words) places.push_back(resolve(word));
    return places;
  }

  void declare(const Declaration& declared) {
    constexpr int64_t kWidestAlignment = 32;
    const auto rows = static_cast<int>((declared.bytes + 3) / 4);
    if (declared.isFamily) {
      scopes_.back().rowsOfFamilies[declared.name] = rows;
    } else if (declared.space == ".local") {
      scopes_.back().variables[declared.name] = constant(localBytes_);
      localBytes_ += (declared.bytes + kWidestAlignment - 1) / kWidestAlignment * kWidestAlignment;
    } else if (declared.space == ".reg" || declared.space == ".param") {
      scopes_.back().variables[declared.name] = fresh(rows);
    } else {
      fail("a function's variable in {} is unknown", declared.space);
    }
  }

  void inlineBody(const Function& function) {
    Labels labels;
    for (const Statement& statement : function.body) {
      switch (statement.kind) {
        case Statement::Kind::OpenScope: scopes_.emplace_back(); break;
        case Statement::Kind::CloseScope: scopes_.pop_back(); break;
        case Statement::Kind::Declaration: declare(statement.declaration); break;
        case Statement::Kind::Label: labels.steps[statement.name] = std::ssize(draft_.steps); break;
        case Statement::Kind::Instruction: try { decodeInstruction(statement, labels);
          } catch (const UserError& error) {
            fail("in '{}' at line {} of the PTX, {}", statement.name, statement.line, error.what());
          }
      }
    }
    labels.steps[""] = std::ssize(draft_.steps);
    for (const auto& [step, label] : labels.branches)
      draft_.steps[step].instruction.offset = labels.steps.at(label);
  }

  /// call (results), function, (arguments)
  void inlineCall(const std::vector<Operand>& operands) {
    const Function& callee = module_.functions.at(operands.at(1).words[0]);
    Scope scope;
    for (size_t i = 0; i < callee.results.size(); ++i)
      scope.variables[callee.results[i].name] = resolve(operands[0].words.at(i));
    for (size_t i = 0; i < callee.parameters.size(); ++i)
      scope.variables[callee.parameters[i].name] = resolve(operands.at(2).words.at(i));
    scopes_.push_back(std::move(scope));
    inlineBody(callee);
    scopes_.pop_back();
  }

  /// A step of the current statement, under its guard.
  Instruction& emit(Flow flow) {
    Draft::Step& step = draft_.steps.emplace_back();
    step.instruction = {.isGuardNegated = statement_->isGuardNegated, .flow = flow, .line = statement_->line};
    if (statement_->guard.empty()) return step.instruction;
    if (flow != Flow::Next && flow != Flow::Branch) fail("a guard is unknown here");
    step.guard = resolve(statement_->guard);
    return step.instruction;
  }
  Instruction& emit(std::string_view name, Places operands) {
    const auto found = operations().find(name);
    if (found == operations().end()) fail("the instruction is unknown");
    const Operation& operation = found->second;
    if (std::ssize(operands) != operation.results + operation.sources) fail("the operands are unknown");
    emit(operation.flow).run = operation.run;
    draft_.steps.back().operands = std::move(operands);
    draft_.steps.back().results = operation.results;
    return draft_.steps.back().instruction;
  }
  Place compute(std::string_view name, Places sources) {
    sources.insert(sources.begin(), fresh(2));
    emit(name, sources);
    return sources[0];
  }

  void decodeInstruction(const Statement& statement, Labels& labels) {
    statement_ = &statement;
    Spelling spelling{split(statement.name, '.')};
    const std::string opcode = spelling.parts[0];
    const std::vector<Operand>& operands = statement.operands;
    if (opcode == "bra" || opcode == "ret") {
      labels.branches.emplace_back(draft_.steps.size(), opcode == "bra" ? operands.at(0).words[0] : "");
      emit(Flow::Branch);
    } else if (opcode == "call" && statement.guard.empty()) {
      inlineCall(operands);
    } else if (statement.name == "bar.sync" && operands.size() == 1) {
      emit(Flow::Barrier);
    } else if (opcode == "ld" || opcode == "st") {
      decodeAccess(spelling, resolve(operands.at(opcode == "ld" ? 0 : 1)),
                   operands.at(opcode == "ld" ? 1 : 0));
    } else if (opcode == "mov" && operands.at(0).words.size() + operands.at(1).words.size() > 2) {
      decodePacking(bytesOfType(spelling.parts.back()), resolve(operands[0]), resolve(operands[1]));
    } else {
      Places places;
      for (const Operand& operand : operands) {
        if (operand.offset != 0) fail("an offset is unknown here");
        std::ranges::copy(resolve(operand), std::back_inserter(places));
      }
      decodeOperation(spelling, places);
    }
  }

  /// `ld` and `cvt` may have a register that is wider than their type.
  void widen(Place place, const std::string& type) {
    if (draft_.variables[place.variable].rows == 2 && bytesOfType(type) < 8)
      emit(type[0] == 's' ? "cvt.s64.s32" : "cvt.u64.u32", {place, place});
  }

  void decodeAccess(Spelling spelling, const Places& values, const Operand& address) {
    const bool isLoad = spelling.parts[0] == "ld", isParameter = spelling.drop("param");
    const Space space = spelling.dropSpace();
    spelling.drop("nc");
    spelling.drop(fmt::format("v{}", values.size()));
    const std::string type = spelling.parts.back();
    const int bytes = bytesOfType(type);
    if (spelling.parts.size() != 2 || bytes == 0 || (isParameter && (bytes < 4 || address.offset % 4 != 0)))
      fail("the instruction is unknown");
    Places words;
    for (const Place value : values) {
      words.push_back(value);
      if (bytes == 8) words.push_back(upper(value));
    }
    const Place base = resolve(address.words[0]);
    if (isParameter) {
      Place word{base.variable, static_cast<int>(address.offset / 4)};
      for (size_t i = 0; i < words.size(); ++i, ++word.row)
        emit("mov.b32", isLoad ? Places{words[i], word} : Places{word, words[i]});
    } else {
      const std::string name = fmt::format("{}.v{}.{}{}", spelling.parts[0], words.size(),
                                           type[0] == 's' && bytes < 4 ? 's' : 'u', 8 * std::min(bytes, 4));
      words.insert(isLoad ? words.end() : words.begin(), base);
      Instruction& instruction = emit(name, words);
      instruction.space = space;
      instruction.offset = address.offset;
    }
    for (size_t i = 0; isLoad && i < values.size(); ++i) widen(values[i], type);
  }

  /// mov d, {a, b} and mov {a, b}, d. The first element is the lowest.
  void decodePacking(int bytes, const Places& results, const Places& sources) {
    const bool packs = results.size() == 1;
    const Places& elements = packs ? sources : results;
    const Place whole = packs ? results[0] : sources[0];
    const auto bits = static_cast<int>(8 * bytes / elements.size());
    for (int i = 0; i < std::ssize(elements); ++i) {
      const Place word{whole.variable, i * bits / 32}, position = constant(i * bits % 32);
      if (!packs) {
        emit("shr.u32", {elements[i], word, position});
      } else if (i * bits % 32 == 0) {
        emit("mov.b32", {word, elements[i]});
      } else {
        emit("bfi.b32", {word, elements[i], word, position, constant(bits)});
      }
    }
  }

  void decodeAddressConversion(Spelling spelling, const Places& operands) {
    const bool leavesGeneric = spelling.drop("to");
    const Space space = spelling.dropSpace();
    if (spelling.text() != "cvta.u64" || space == Space::Generic) fail("the instruction is unknown");
    const uint64_t window = space == Space::Shared ? kSharedWindow : space == Space::Local ? kLocalWindow : 0;
    emit(leavesGeneric ? "sub.u64" : "add.u64", {operands.at(0), operands.at(1), constant(window)});
  }

  void decodeWithCarry(Spelling spelling, const Places& operands) {
    const bool takesCarry = spelling.parts[0].ends_with('c'), givesCarry = spelling.drop("cc");
    if (!takesCarry) spelling.parts[0] += 'c';
    if (!spelling.drop("u32")) fail("the instruction is unknown");
    Places sources(operands.begin() + 1, operands.end());
    sources.push_back(takesCarry ? carry_ : constant(0));
    const Place both = compute(spelling.text(), sources);
    emit("mov.b32", {operands[0], both});
    if (givesCarry) emit("mov.b32", {carry_, upper(both)});
  }

  void decodeOperation(Spelling spelling, Places operands) {
    const std::string opcode = spelling.parts[0], sourceType = spelling.parts.back();
    if (opcode == "cvta") return decodeAddressConversion(spelling, operands);
    if (opcode == "addc" || opcode == "subc" || opcode == "madc" ||
        std::ranges::count(spelling.parts, "cc") > 0)
      return decodeWithCarry(spelling, operands);
    if (opcode == "shfl" && statement_->operands.at(0).words.size() == 1)
      operands.insert(operands.begin() + 1, fresh(1));

    const std::string resultType = opcode == "cvt"    ? spelling.parts.end()[-2]
                                   : opcode == "setp" ? "pred"
                                                      : sourceType;
    const bool flushes = spelling.drop("ftz"), saturates = spelling.drop("sat");
    const int rounding = spelling.dropRounding();
    const auto isFlushed = [&](const std::string& type) {
      return flushes && (type == "f32" || (type == "f64" && opcode != "cvt"));
    };
    for (size_t i = 1; isFlushed(sourceType) && i < operands.size(); ++i)
      operands[i] = compute("ftz." + sourceType, {operands[i]});
    for (const std::string toInteger : {"rni", "rzi", "rmi", "rpi"}) {
      if (spelling.drop(toInteger))
        operands.at(1) = compute(fmt::format("{}.{}", toInteger, sourceType), {operands.at(1)});
    }
    emit(spelling.text(), operands).rounding = rounding;
    if (isFlushed(resultType)) emit("ftz." + resultType, {operands[0], operands[0]});
    if (saturates) emit("sat." + resultType, {operands[0], operands[0]});
    if (opcode == "cvt") widen(operands[0], resultType);
  }

  const Module& module_;
  Draft draft_;
  std::vector<Scope> scopes_;
  std::map<uint64_t, Place> constants_;
  Place carry_{};
  int64_t localBytes_ = 0;
  const Statement* statement_ = nullptr;
};

}  // namespace

Program decode(const Module& module, const Function& kernel,
               const std::map<std::string_view, uint64_t>& addresses) {
  return Decoder(module, addresses).decodeKernel(kernel);
}

}  // namespace kiln::ptx
