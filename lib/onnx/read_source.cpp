// From Protobuf messages to a SourceModel. The installed ONNX classes may be older than the file, so the
// fields that came after ONNX 1.12 are looked up by number.
#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <array>

#include "lib/onnx/limits.h"
#include "lib/onnx/source.h"
#include "lib/onnx/tensor_proto.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/protected_files.h"

namespace kiln::frontend {
namespace {

namespace protobuf = google::protobuf;

constexpr int kNodeOverloadField = 8;
constexpr int kFunctionDefaultsField = 11;
constexpr int kFunctionOverloadField = 13;

// The bytes of each string or message in a field, whether or not the installed classes know the field.
Names fieldBytes(const protobuf::Message& message, int number) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  Names values;
  if (const protobuf::FieldDescriptor* field = message.GetDescriptor()->FindFieldByNumber(number)) {
    if (!field->is_repeated()) return {reflection.GetString(message, field)};
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      values.push_back(reflection.GetRepeatedMessage(message, field, i).SerializeAsString());
    }
  }
  const protobuf::UnknownFieldSet& unknown = reflection.GetUnknownFields(message);
  for (int i = 0; i < unknown.field_count(); ++i) {
    const protobuf::UnknownField& field = unknown.field(i);
    if (field.number() == number && field.type() == protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      values.emplace_back(field.length_delimited());
    }
  }
  return values;
}

std::string stringField(const protobuf::Message& message, int number) {
  const Names values = fieldBytes(message, number);
  return values.empty() ? "" : values.back();
}

std::string domainOf(const std::string& name) { return name == "ai.onnx" ? "" : name; }

std::string kindOf(const onnx::TypeProto& type) {
  switch (type.value_case()) {
    case onnx::TypeProto::kTensorType:
    case onnx::TypeProto::VALUE_NOT_SET: return "tensor";
    case onnx::TypeProto::kSequenceType: return "sequence";
    case onnx::TypeProto::kOptionalType: return "optional";
    case onnx::TypeProto::kMapType: return "map";
    default: return "sparse or opaque value";
  }
}

SourceValue readValue(const onnx::ValueInfoProto& proto) {
  const auto& type = proto.type().tensor_type();
  SourceValue value{proto.name(), kindOf(proto.type()), type.elem_type()};
  if (!type.has_shape()) return value;
  value.shape.emplace();
  for (const auto& dim : type.shape().dim()) {
    // Some exporters write -1 or "?" for a size that they do not know.
    if (dim.has_dim_value() && dim.dim_value() >= 0) {
      value.shape->emplace_back(dim.dim_value());
    } else {
      value.shape->emplace_back(dim.dim_param() == "?" ? "" : dim.dim_param());
    }
  }
  return value;
}

// Files from before IR version 2 leave the type out.
onnx::AttributeProto::AttributeType typeOf(const onnx::AttributeProto& proto) {
  using Proto = onnx::AttributeProto;
  if (proto.type() != Proto::UNDEFINED) return proto.type();
  if (proto.has_i()) return Proto::INT;
  if (proto.has_f()) return Proto::FLOAT;
  if (proto.has_s()) return Proto::STRING;
  if (proto.has_t()) return Proto::TENSOR;
  if (proto.has_g()) return Proto::GRAPH;
  return proto.floats_size() > 0 ? Proto::FLOATS : proto.strings_size() > 0 ? Proto::STRINGS : Proto::INTS;
}

// The messages that lazy tensors point into.
struct Messages {
  std::string path;
  onnx::ModelProto model;
  protobuf::RepeatedPtrField<onnx::AttributeProto> defaults;
};

[[noreturn]] void refuseNesting() { fail("subgraphs nest deeper than Kiln's limit of {}", kMaxNesting); }

class Reader {
 public:
  explicit Reader(std::shared_ptr<Messages> messages) : messages_(std::move(messages)) {}

  SourceModel read() {
    const onnx::ModelProto& proto = messages_->model;
    model_.producer = proto.producer_name();
    if (!proto.producer_version().empty()) model_.producer += " " + proto.producer_version();
    addOpsets(proto, model_.opsets);
    model_.graph = readGraph(proto.graph(), 0);
    for (const onnx::FunctionProto& function : proto.functions()) {
      const std::string overload = stringField(function, kFunctionOverloadField);
      model_.functions[{domainOf(function.domain()), function.name(), overload}] =
          withContext("function '" + function.name() + "'", [&] { return readFunction(function); });
    }
    importRuntimeDomain();
    return std::move(model_);
  }

 private:
  // ONNX Runtime takes its own domain for granted.
  void importRuntimeDomain() {
    const std::string domain = "com.microsoft";
    bool isUsed = false;
    forEachNode(model_, [&](const SourceNode& node, const Opsets&) { isUsed |= node.domain == domain; });
    if (!isUsed) return;
    model_.opsets.try_emplace(domain, 1);
    for (auto& [name, function] : model_.functions) function.opsets.try_emplace(domain, 1);
  }

  static void addOpsets(const auto& proto, Opsets& opsets) {
    for (const auto& opset : proto.opset_import()) opsets[domainOf(opset.domain())] = opset.version();
  }

  void noteFiles(const onnx::TensorProto& proto) {
    if (const auto data = externalDataOf(proto)) model_.externalFiles.insert(data->pathFor(messages_->path));
  }
  void noteFiles(const onnx::SparseTensorProto& proto) {
    noteFiles(proto.values());
    noteFiles(proto.indices());
  }

  LazyTensor readTensor(const auto& proto, const std::string& name) {
    const std::string what = "tensor '" + name + "'";
    withContext(what, [&] { noteFiles(proto); });
    return [&proto, what, messages = messages_, decoded = std::make_shared<std::optional<Tensor>>()] {
      if (!*decoded) *decoded = withContext(what, [&] { return decodeTensor(proto, messages->path); });
      return **decoded;
    };
  }

  Attribute readAttribute(const onnx::AttributeProto& proto, int depth) {
    using Proto = onnx::AttributeProto;
    if (!proto.ref_attr_name().empty()) return AttributeReference{proto.ref_attr_name()};
    switch (typeOf(proto)) {
      case Proto::INT: return int64_t{proto.i()};
      case Proto::FLOAT: return double{proto.f()};
      case Proto::STRING: return proto.s();
      case Proto::INTS: return Ints(proto.ints().begin(), proto.ints().end());
      case Proto::FLOATS: return Reals(proto.floats().begin(), proto.floats().end());
      case Proto::STRINGS: return Names(proto.strings().begin(), proto.strings().end());
      case Proto::TENSOR: return readTensor(proto.t(), proto.name());
      case Proto::SPARSE_TENSOR: return readTensor(proto.sparse_tensor(), proto.name());
      case Proto::GRAPH: return std::make_shared<SourceGraph>(readGraph(proto.g(), depth + 1));
      default: return {};
    }
  }

  void addNodes(const protobuf::RepeatedPtrField<onnx::NodeProto>& nodes, SourceGraph& graph, int depth) {
    for (const onnx::NodeProto& proto : nodes) {
      SourceNode& node = graph.nodes.emplace_back(SourceNode{
          .name = proto.name().empty() ? fmt::format("{}_{}", proto.op_type(), nodesRead_) : proto.name(),
          .domain = domainOf(proto.domain()),
          .op = proto.op_type(),
          .overload = stringField(proto, kNodeOverloadField),
          .inputs = {proto.input().begin(), proto.input().end()},
          .outputs = {proto.output().begin(), proto.output().end()}});
      ++nodesRead_;
      for (const auto& attribute : proto.attribute()) {
        if (!node.attributes.emplace(attribute.name(), readAttribute(attribute, depth)).second) {
          fail("node '{}' has two attributes named '{}'", node.name, attribute.name());
        }
      }
    }
    sortNodes(graph);
  }

  SourceGraph readGraph(const onnx::GraphProto& proto, int depth) {
    if (depth > kMaxNesting) refuseNesting();
    SourceGraph graph;
    for (const auto& input : proto.input()) graph.inputs.push_back(readValue(input));
    for (const auto& output : proto.output()) graph.outputs.push_back(readValue(output));
    const auto addInitializer = [&](const auto& tensor, const std::string& name) {
      if (!graph.initializers.emplace(name, readTensor(tensor, name)).second) {
        fail("there are two initializers named '{}'", name);
      }
    };
    for (const auto& tensor : proto.initializer()) addInitializer(tensor, tensor.name());
    for (const auto& tensor : proto.sparse_initializer()) addInitializer(tensor, tensor.values().name());
    addNodes(proto.node(), graph, depth);
    return graph;
  }

  SourceFunction readFunction(const onnx::FunctionProto& proto) {
    SourceFunction function{.opsets = model_.opsets};
    addOpsets(proto, function.opsets);
    for (const std::string& name : proto.input()) function.body.inputs.push_back({name});
    for (const std::string& name : proto.output()) function.body.outputs.push_back({name});
    for (const std::string& name : proto.attribute()) function.defaults[name] = {};
    for (const std::string& bytes : fieldBytes(proto, kFunctionDefaultsField)) {
      onnx::AttributeProto& attribute = *messages_->defaults.Add();
      if (!attribute.ParseFromString(bytes)) fail("the default of an attribute is damaged");
      function.defaults[attribute.name()] = readAttribute(attribute, 0);
    }
    addNodes(proto.node(), function.body, 0);
    return function;
  }

  std::shared_ptr<Messages> messages_;
  SourceModel model_;
  int64_t nodesRead_ = 0;
};

// For a file that the parser gave up on. Follows the fields that lead from a graph to its subgraphs.
bool nestsTooDeep(const std::string& bytes, int level) {
  constexpr int kGraphOrNode = 7, kFunctions = 25, kNode = 1, kAttribute = 5, kGraph = 6;
  protobuf::UnknownFieldSet fields;
  if (level > 3 * (kMaxNesting + 2)) return true;
  if (!fields.ParseFromString(bytes)) return false;
  for (int i = 0; i < fields.field_count(); ++i) {
    const protobuf::UnknownField& field = fields.field(i);
    const int number = field.number();
    const bool leadsOn = number == std::array{kGraph, kNode, kAttribute}[level % 3] ||
                         (level < 2 && (number == kGraphOrNode || number == kFunctions));
    if (leadsOn && field.type() == protobuf::UnknownField::TYPE_LENGTH_DELIMITED &&
        nestsTooDeep(std::string(field.length_delimited()), level + 1)) {
      return true;
    }
  }
  return false;
}

void parse(const std::string& bytes, onnx::ModelProto& model) {
  if (bytes.size() <= INT32_MAX) {
    protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                          static_cast<int>(bytes.size()));
    // A level of nesting takes three messages. The slack lets the reader name a model that nests too deep.
    stream.SetRecursionLimit(16 * kMaxNesting);
    if (model.ParseFromCodedStream(&stream) && stream.ConsumedEntireMessage() && model.has_graph()) return;
  }
  if (const auto foreign = recogniseForeignFile(bytes)) fail("the file is {}", *foreign);
  if (bytes.size() > INT32_MAX) fail("an ONNX file cannot pass 2 GiB; save the model with external data");
  if (!model.has_ir_version()) fail("the file is not an ONNX model");
  if (nestsTooDeep(bytes, 0)) refuseNesting();
  fail("the file is cut short or damaged; download or export the model again");
}

}  // namespace

SourceModel readSource(const std::string& path) {
  const auto messages = std::make_shared<Messages>();
  messages->path = path;
  const std::string bytes = readFile(path);
  return withContext(path, [&] {
    parse(bytes, messages->model);
    // The opsets follow the graph in the file, so a cut can fall neatly between them.
    if (messages->model.opset_import().empty()) fail("the model names no opset; the file may be cut short");
    SourceModel model = Reader(messages).read();
    std::ranges::for_each(model.externalFiles, noteInput);
    return model;
  });
}

}  // namespace kiln::frontend
