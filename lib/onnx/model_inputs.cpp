#include "lib/onnx/model_inputs.h"

#include <algorithm>

#include "lib/onnx/limits.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln::frontend {
namespace {

std::string symbolName(const SourceValue& input, size_t axis) {
  const auto& name = std::get<std::string>((*input.shape)[axis]);
  return name.empty() ? fmt::format("{}_dim{}", input.name, axis) : name;
}

// What cost models assume of a size that nobody has described.
int64_t typicalSize(size_t axis, size_t rank) {
  if (axis == 0) return 1;
  if (axis == 1 || rank < 4) return 128;
  return rank == 4 ? 224 : 64;
}

void requireKnownNames(const auto& given, const Names& known, std::string_view flag, std::string_view kind) {
  for (const auto& [name, value] : given) {
    if (std::ranges::count(known, name) > 0) continue;
    fail("{} names '{}', but the model has no such {} (it has {}){}", flag, name, kind,
         known.empty() ? "none" : join(known, ", "), suggestion(name, known));
  }
}

class InputDeclarer {
 public:
  InputDeclarer(const SourceGraph& graph, const ImportOptions& options, const DimGroups& groups)
      : graph_(graph), options_(options), groups_(groups) {
    checkNames();
    for (const auto& [name, bounds] : options.dims) {
      if (bounds.min < 0 || bounds.min > bounds.typical || bounds.typical > bounds.max) {
        fail("--dim {} needs 0 <= min <= typical <= max", name);
      }
    }
    for (const SourceValue& input : graph.inputs) {
      if (const Ints* shape = givenShape(input)) pin(input, *shape);
    }
  }

  Item declare(const SourceValue& input, GraphBuilder& g) {
    const auto constant = options_.constants.find(input.name);
    if (constant == options_.constants.end() && graph_.initializers.contains(input.name)) return {};
    if (input.kind != "tensor")
      fail("input '{}' has type {}, but a module takes only tensors", input.name, input.kind);
    const DType dtype = withContext("input '" + input.name + "'", [&] { return dtypeOf(input.elementType); });
    if (constant == options_.constants.end()) return g.param({dtype, shapeOf(input)}, input.name);
    if (constant->second.dtype() != dtype) {
      fail("input '{}' is {}, but --const gives {}", input.name, nameOf(dtype),
           nameOf(constant->second.dtype()));
    }
    const Val value = g.constant(constant->second);
    value->name = input.name;
    return value;
  }

 private:
  void checkNames() const {
    Names inputs;
    for (const SourceValue& input : graph_.inputs) {
      if (!graph_.initializers.contains(input.name) || options_.constants.contains(input.name)) {
        inputs.push_back(input.name);
      }
    }
    requireKnownNames(options_.inputShapes, inputs, "--input-shape", "input");
    requireKnownNames(options_.constants, inputs, "--const", "input");
    requireKnownNames(options_.dims, symbolsOf(graph_), "--dim", "symbol");
  }

  const Ints* givenShape(const SourceValue& input) const {
    if (options_.constants.contains(input.name)) return &options_.constants.at(input.name).shape();
    return options_.inputShapes.contains(input.name) ? &options_.inputShapes.at(input.name) : nullptr;
  }

  void pin(const SourceValue& input, const Ints& shape) {
    if (!input.shape) return;
    const auto refuse = [&](const std::string& why) {
      fail("input '{}' is {}, so its shape cannot be [{}]{}", input.name, describeType(input),
           join(shape, ", "), why);
    };
    if (input.shape->size() != shape.size()) refuse("");
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const auto* size = std::get_if<int64_t>(&(*input.shape)[axis])) {
        if (*size != shape[axis]) refuse("");
        continue;
      }
      const std::string name = symbolName(input, axis);
      const Expr pinned =
          pinnedByDim(name).value_or(symbols_.emplace(keyOf(input, axis), shape[axis]).first->second);
      if (pinned != shape[axis]) refuse(fmt::format(": '{}' is already {}", name, pinned.value()));
    }
  }

  std::optional<Expr> pinnedByDim(const std::string& name) const {
    const auto found = options_.dims.find(name);
    const bool isPinned = found != options_.dims.end() && found->second.min == found->second.max;
    return isPinned ? std::optional<Expr>(found->second.min) : std::nullopt;
  }

  std::pair<std::string, size_t> keyOf(const SourceValue& input, size_t axis) const {
    const auto group = groups_.find({input.name, axis});
    return {symbolName(input, axis), group == groups_.end() ? 0 : group->second};
  }

  Expr symbol(const SourceValue& input, size_t axis) {
    const std::string name = symbolName(input, axis);
    if (const auto pinned = pinnedByDim(name)) return *pinned;
    const int64_t typical = typicalSize(axis, input.shape->size());
    Expr& symbol = symbols_[keyOf(input, axis)];
    if (symbol.defined()) return symbol;
    const DimBounds bounds =
        options_.dims.contains(name) ? options_.dims.at(name) : DimBounds{0, typical, kMaxInputDim};
    return symbol = makeSymbol(name, {bounds.min, bounds.max}, bounds.typical);
  }

  Shape shapeOf(const SourceValue& input) {
    Shape shape;
    if (const Ints* given = givenShape(input)) {
      shape = toShape(*given);
    } else if (!input.shape) {
      fail("input '{0}' has an unknown rank; give its shape, e.g. --input-shape {0}=1x3x224x224", input.name);
    } else {
      for (const SourceDim& dim : *input.shape) {
        const size_t axis = shape.size();
        const auto* size = std::get_if<int64_t>(&dim);
        shape.push_back(size != nullptr ? *size : symbol(input, axis));
      }
    }
    if (std::ssize(shape) > kMaxRank) {
      fail("input '{}' has rank {}, and Kiln's limit is {}", input.name, shape.size(), kMaxRank);
    }
    if (isStatic(shape)) withContext("input '" + input.name + "'", [&] { elementCount(toInts(shape)); });
    return shape;
  }

  const SourceGraph& graph_;
  const ImportOptions& options_;
  const DimGroups& groups_;
  std::map<std::pair<std::string, size_t>, Expr> symbols_;
};

}  // namespace

DimGroups repeatedDims(const SourceGraph& graph, const ImportOptions& options) {
  std::map<std::string, std::vector<DimGroups::key_type>> uses;
  for (const SourceValue& input : graph.inputs) {
    for (size_t axis = 0; input.shape && axis < input.shape->size(); ++axis) {
      if (std::holds_alternative<std::string>((*input.shape)[axis]))
        uses[symbolName(input, axis)].emplace_back(input.name, axis);
    }
  }
  DimGroups groups;
  for (const auto& [name, dims] : uses) {
    const bool isPinned =
        options.dims.contains(name) && options.dims.at(name).min == options.dims.at(name).max;
    if (dims.size() == 1 || isPinned) continue;
    for (const auto& dim : dims) groups.emplace(dim, groups.size());
  }
  return groups;
}

Items declareInputs(const SourceGraph& graph, const ImportOptions& options, const DimGroups& groups,
                    GraphBuilder& g) {
  InputDeclarer declarer(graph, options, groups);
  Items items;
  for (const SourceValue& input : graph.inputs) items.push_back(declarer.declare(input, g));
  return items;
}

Names symbolsOf(const SourceGraph& graph) {
  std::set<std::string> symbols;
  for (const SourceValue& input : graph.inputs) {
    for (size_t axis = 0; input.shape && axis < input.shape->size(); ++axis) {
      if (std::holds_alternative<std::string>((*input.shape)[axis])) symbols.insert(symbolName(input, axis));
    }
  }
  return {symbols.begin(), symbols.end()};
}

std::string describeType(const SourceValue& value) {
  if (value.kind != "tensor") return value.kind;
  if (!value.shape) return elementTypeName(value.elementType) + "[...]";
  const auto spell = [](const SourceDim& dim) {
    const std::string text = std::visit([](const auto& each) { return fmt::format("{}", each); }, dim);
    return text.empty() ? "?" : text;
  };
  return fmt::format("{}[{}]", elementTypeName(value.elementType), join(*value.shape, ", ", spell));
}

}  // namespace kiln::frontend
