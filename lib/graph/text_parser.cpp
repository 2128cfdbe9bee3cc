// Reads what GraphText prints, by recursive descent. Types are inferred again, so an edit may leave them out.
#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>

#include "lib/graph/op.h"
#include "lib/graph/text.h"
#include "lib/graph/text_scanner.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

constexpr int kDeepestNesting = 200;

struct Infix {
  std::string_view token;
  Op op;
  int precedence;
};
constexpr std::array<Infix, 10> kInfixes = {{{"|", Op::Or, 1},
                                             {"&", Op::And, 2},
                                             {"==", Op::Eq, 3},
                                             {"<=", Op::Le, 3},
                                             {"<", Op::Lt, 3},
                                             {"+", Op::Add, 5},
                                             {"-", Op::Sub, 5},
                                             {"*", Op::Mul, 6},
                                             {"/", Op::Div, 6},
                                             {"%", Op::Mod, 6}}};

struct Callable {
  Op op;
  size_t arity;
};
constexpr std::array<Callable, 7> kCallables = {
    {{Op::Min, 2}, {Op::Max, 2}, {Op::Select, 3}, {Op::Not, 1}, {Op::Neg, 1}, {Op::Abs, 1}, {Op::Xor, 2}}};

/// A name, and what tells it from others that are spelled alike.
struct Label {
  std::string name;
  std::string key;
};

struct Declaration {
  Label label;
  std::optional<TensorType> type;
};

class Parser {
 public:
  Parser(TextScanner& in, const LoadConstant& load) : in_(in), load_(load) {}

  ParsedModel file() {
    ParsedModel parsed;
    in_.skipEmptyLines();
    if (in_.accept("after")) {
      parsed.lastPass = in_.quoted();
      in_.endLine();
    }
    while (in_.accept("symbol")) declareSymbol();
    in_.expect("graph");
    Model& model = parsed.model;
    model.graph = graph();
    in_.endLine();
    in_.expect("outputs");
    model.outputNames = separated([&] { return in_.quoted(); });
    if (model.outputNames.size() != model.graph.results.size())
      fail("{} outputs are named, but the graph returns {}", model.outputNames.size(),
           model.graph.results.size());
    in_.endLine();
    if (!in_.atEnd()) in_.refuse("the end of the text");
    return parsed;
  }

 private:
  using Scope = std::unordered_map<std::string, Value*>;

  template <typename Item>
  std::vector<std::invoke_result_t<Item>> separated(Item item) {
    std::vector<std::invoke_result_t<Item>> items;
    do {
      items.push_back(item());
    } while (in_.accept(","));
    return items;
  }

  template <typename Item>
  std::vector<std::invoke_result_t<Item>> list(std::string_view open, std::string_view close, Item item) {
    in_.expect(open);
    if (in_.accept(close)) return {};
    auto items = separated(item);
    in_.expect(close);
    return items;
  }

  template <typename Action>
  std::invoke_result_t<Action> nested(Action action) {
    if (++depth_ > kDeepestNesting) fail("the text is nested more than {} deep", kDeepestNesting);
    auto result = action();
    --depth_;
    return result;
  }

  Label label() {
    const bool isQuoted = in_.peek() == '"';
    const std::string text = isQuoted ? in_.quoted() : in_.word();
    const bool isUnnamed = !isQuoted && std::isdigit(static_cast<unsigned char>(text[0])) != 0;
    const std::string spelling = isUnnamed || toIdentifier(text) == text ? text : quote(text);
    return {isUnnamed ? "" : text, in_.accept("'") ? spelling + "'" + in_.word() : spelling};
  }

  int64_t bound() {
    if (in_.accept("inf")) return Range::kUnbounded;
    return in_.accept("-inf") ? -Range::kUnbounded : in_.integer();
  }

  void declareSymbol() {
    const auto [name, key] = label();
    if (symbols_.contains(key)) fail("symbol {} is declared twice", key);
    if (in_.accept("=")) {
      const Expr size = abbreviated(expression());
      symbols_[key] = size;
    } else if (in_.accept("below")) {
      symbols_[key] = makeCounter(name, expression());
    } else {
      Range range;
      in_.expect("from");
      range.min = bound();
      in_.expect("to");
      range.max = bound();
      in_.expect("typically");
      if (range.min > range.max) fail("the range of symbol {} is empty", key);
      symbols_[key] = makeSymbol(name, range, in_.integer());
    }
    in_.endLine();
  }

  Expr call(const std::string& name) {
    const Exprs args = list("(", ")", [&] { return expression(); });
    for (const auto [op, arity] : kCallables) {
      if (nameOf(op) == name && args.size() == arity) return apply(op, args);
    }
    fail("there is no function {} of {} sizes", name, args.size());
  }

  Expr operand() {
    if (in_.accept("(")) {
      const Expr inner = expression();
      in_.expect(")");
      return inner;
    }
    if (in_.peek() == '-' || std::isdigit(static_cast<unsigned char>(in_.peek())) != 0) return in_.integer();
    if (in_.accept("true")) return true;
    if (in_.accept("false")) return false;
    const auto [name, key] = label();
    if (in_.sees("(")) return call(name);
    if (!symbols_.contains(key))
      fail("symbol {0} is not declared; add 'symbol {0} from 1 to 64 typically 8'", key);
    return symbols_[key];
  }

  Expr expression(int precedence = 0) {
    Expr left = nested([&] { return operand(); });
    while (true) {
      const auto* infix =
          std::ranges::find_if(kInfixes, [&](const Infix& each) { return in_.sees(each.token); });
      if (infix == kInfixes.end() || infix->precedence < precedence) return left;
      in_.expect(infix->token);
      left = apply(infix->op, {left, expression(infix->precedence + 1)});
    }
  }

  Exprs expressions() {
    return list("[", "]", [&] { return expression(); });
  }

  Ints integers() {
    return list("[", "]", [&] { return in_.integer(); });
  }

  TensorType type() {
    const std::string name = in_.word();
    const std::optional<DType> dtype = parseDType(name);
    if (!dtype || dtype == DType::Index) fail("there is no element type '{}'", name);
    TensorType type{*dtype, expressions()};
    if (in_.accept("channels_last")) type.layout = Layout::channelsLast(type.rank());
    if (in_.accept("order")) type.layout.order = integers();
    if (in_.accept("within")) type.layout.enclosing = expressions();
    const Shape& enclosing = type.layout.enclosing;
    if (!std::ranges::is_permutation(type.axisOrder(), firstAxes(type.rank())) ||
        (!enclosing.empty() && enclosing.size() != type.shape.size())) {
      fail("the layout does not fit a tensor of rank {}", type.rank());
    }
    return type;
  }

  Declaration declaration() {
    in_.expect("%");
    Declaration declared{label()};
    if (in_.accept(":")) declared.type = type();
    return declared;
  }

  Value* use(const Scope& scope) {
    in_.expect("%");
    const std::string key = label().key;
    if (!scope.contains(key)) fail("%{} is not defined before this line, in this graph or region", key);
    return scope.at(key);
  }

  static void define(Scope& scope, const Label& label, Value* value) {
    if (!scope.emplace(label.key, value).second) fail("%{} is defined twice", label.key);
  }

  Tensor storedTensor(const TensorType& type) {
    if (!in_.accept("in") || !load_)
      fail("this constant is only summarised; use a graph that --dump-dir wrote");
    const std::string file = in_.quoted();
    const std::string bytes = load_(file);
    if (type.byteSize() != bytes.size())
      fail("{} has {} bytes, which does not fit {}", quote(file), bytes.size(), toString(type));
    Tensor tensor(type.dtype, toInts(type.shape));
    std::memcpy(tensor.bytes(), bytes.data(), bytes.size());
    return tensor;
  }

  Tensor tensor(const std::vector<Declaration>& outputs) {
    if (outputs.size() != 1 || !outputs[0].type || !isStatic(outputs[0].type->shape))
      fail("a constant needs a type with fixed sizes");
    const TensorType& type = *outputs[0].type;
    const auto elements = list("{", "}", [&] { return in_.number(); });
    if (!elements.empty() && elements.back() == "...") return storedTensor(type);
    if (elementCount(toInts(type.shape)) != std::ssize(elements))
      fail("{} elements do not fit {}", elements.size(), toString(type));
    Tensor tensor(type.dtype, toInts(type.shape));
    for (int64_t i = 0; i < tensor.size(); ++i)
      isFloat(type.dtype) ? tensor.setDouble(i, toReal(elements[i]))
                          : tensor.setInt(i, toInteger(elements[i]));
    return tensor;
  }

  Attr attribute(const std::vector<Declaration>& outputs) {
    if (in_.peek() == '"') return in_.quoted();
    if (in_.peek() == '[') return integers();
    if (in_.peek() == '{') return tensor(outputs);
    if (in_.accept("dims")) return expressions();
    if (in_.accept("dim")) return operand();
    const std::string text = in_.number();
    if (const std::optional<DType> dtype = parseDType(text)) return *dtype;
    if (text.find_first_not_of("-0123456789") == std::string::npos) return toInteger(text);
    return toReal(text);
  }

  Choice choice() {
    Choice chosen{in_.word()};
    const auto knobs = list("(", ")", [&] {
      const std::string name = in_.word();
      in_.expect("=");
      return std::pair(name, in_.integer());
    });
    chosen.config = {knobs.begin(), knobs.end()};
    return chosen;
  }

  static std::vector<TensorType> infer(Node& node) {
    const std::string_view op = node.op->name;
    try {
      takeMarksFromAttrs(node);
      checkRules(node);
      return node.op->infer(node);
    } catch (const std::bad_variant_access&) {
      fail("an attribute of {} has the wrong kind of value", op);
    }
  }

  static void addOutputs(Node& node, const std::vector<Declaration>& outputs, Scope& scope) {
    const std::vector<TensorType> types = infer(node);
    if (types.size() != outputs.size())
      fail("{} has {} outputs, not {}", node.op->name, types.size(), outputs.size());
    for (size_t i = 0; i < types.size(); ++i) {
      const TensorType type = outputs[i].type.value_or(types[i]);
      if (type.dtype != types[i].dtype || type.shape != types[i].shape) {
        fail("%{} is declared {}, but {} makes it {}; correct the type or leave it out", outputs[i].label.key,
             toString(type), node.op->name, toString(types[i]));
      }
      node.outputs.emplace_back(new Value{type, &node, outputs[i].label.name});
      define(scope, outputs[i].label, node.outputs.back().get());
    }
  }

  std::unique_ptr<Node> node(Scope& scope) {
    std::vector<Declaration> outputs;
    if (in_.sees("%")) {
      outputs = separated([&] { return declaration(); });
      in_.expect("=");
    }
    const std::string word = in_.word();
    const std::optional<OpName> op = OpName::find(word);
    if (!op) fail("there is no op '{}'", word);
    std::unique_ptr<Node> node(new Node{.op = &definitionOf(*op)});
    node->inputs = list("(", ")", [&] { return use(scope); });
    while (in_.peek() != '\n') {
      if (in_.sees("(")) {
        node->regions.push_back(nested([&] { return graph(); }));
        continue;
      }
      const std::string key = in_.word();
      if (in_.accept("=")) {
        node->attrs[key] = attribute(outputs);
      } else if (key == "using") {
        node->choice = choice();
      } else if (key == "from") {
        node->origins = separated([&] { return in_.quoted(); });
      } else {
        in_.refuse("'='");
      }
    }
    addOutputs(*node, outputs, scope);
    in_.endLine();
    return node;
  }

  Graph graph() {
    Graph graph;
    Scope scope;
    for (const Declaration& param : list("(", ")", [&] { return declaration(); })) {
      if (!param.type) fail("parameter %{} needs a type", param.label.key);
      define(scope, param.label, graph.addParam(*param.type, param.label.name));
    }
    in_.expect("{");
    in_.endLine();
    while (!in_.accept("return")) graph.nodes.push_back(node(scope));
    if (in_.sees("%")) graph.results = separated([&] { return use(scope); });
    in_.endLine();
    in_.expect("}");
    return graph;
  }

  TextScanner& in_;
  const LoadConstant& load_;
  std::unordered_map<std::string, Expr> symbols_;
  int depth_ = 0;
};

}  // namespace

ParsedModel parseModel(std::string_view text, const LoadConstant& load) {
  TextScanner in(text);
  try {
    return Parser(in, load).file();
  } catch (const UserError& error) {
    fail("line {}: {}", in.line(), error.what());
  } catch (const InternalError& error) {  // Here it is the text that broke an invariant of the graph.
    fail("line {}: {}", in.line(), error.what());
  }
}

}  // namespace kiln
