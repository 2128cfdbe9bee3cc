#include "lib/debug/onnx_case.h"

#include <filesystem>
#include <set>

#include "lib/onnx/importer.h"
#include "lib/onnx/source.h"
#include "lib/onnx/tensor_proto.h"
#include "lib/reference/evaluator.h"
#include "lib/reference/strided.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"

namespace kiln {
namespace {

int elementTypeOf(DType dtype) {
  constexpr int kMostTypes = 64;
  for (int code = 1; code < kMostTypes; ++code) {
    if (frontend::elementTypeName(code) == nameOf(dtype)) return code;
  }
  bug("ONNX has no type {}", nameOf(dtype));
}

std::string packedBytes(const Tensor& tensor) {
  const int bits = tensor.dtype() == DType::Bool ? 8 : bitsOf(tensor.dtype());
  if (bits >= 8)
    return {reinterpret_cast<const char*>(tensor.bytes()), static_cast<size_t>(tensor.byteSize())};
  std::string bytes((tensor.size() * bits + 7) / 8, '\0');
  for (int64_t i = 0; i < tensor.size(); ++i)
    bytes[i * bits / 8] |= static_cast<char>((tensor.as<uint8_t>()[i] & ((1 << bits) - 1)) << (i * bits % 8));
  return bytes;
}

onnx::TensorProto encode(const std::string& name, const Tensor& tensor) {
  onnx::TensorProto proto;
  proto.set_name(name);
  proto.set_data_type(elementTypeOf(tensor.dtype()));
  for (const int64_t extent : tensor.shape()) proto.add_dims(extent);
  proto.set_raw_data(packedBytes(tensor));
  return proto;
}

void declare(onnx::ValueInfoProto& value, const std::string& name, DType dtype, const Ints& shape) {
  value.Clear();
  value.set_name(name);
  auto& type = *value.mutable_type()->mutable_tensor_type();
  type.set_elem_type(elementTypeOf(dtype));
  auto& dims = *type.mutable_shape();
  for (const int64_t extent : shape) dims.add_dim()->set_dim_value(extent);
}

/// What a node reads, itself or in its subgraphs.
void collectReads(const onnx::NodeProto& node, std::vector<std::string>& names) {
  names.insert(names.end(), node.input().begin(), node.input().end());
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    for (const onnx::NodeProto& inner : attribute.g().node()) collectReads(inner, names);
    for (const onnx::ValueInfoProto& result : attribute.g().output()) names.push_back(result.name());
  }
}

struct Cone {
  std::set<int> nodes;
  std::set<std::string> leaves;
};

Cone coneOf(const onnx::GraphProto& graph, const std::map<std::string, Tensor>& known,
            const std::string& tip) {
  std::map<std::string, int> producers;
  for (int i = 0; i < graph.node_size(); ++i) {
    for (const std::string& name : graph.node(i).output()) producers[name] = i;
  }
  producers.erase("");
  if (!producers.contains(tip)) fail("'{}' is not computed in the model's main graph", tip);
  Cone cone;
  for (std::vector<std::string> pending = {tip}; !pending.empty();) {
    const std::string name = std::move(pending.back());
    pending.pop_back();
    if (name != tip && (known.contains(name) || !producers.contains(name))) {
      cone.leaves.insert(name);
    } else if (cone.nodes.insert(producers[name]).second) {
      collectReads(graph.node(producers[name]), pending);
    }
  }
  // A node that is kept for one of its outputs defines the others too.
  std::erase_if(cone.leaves, [&](const auto& name) {
    return producers.contains(name) && cone.nodes.contains(producers[name]);
  });
  return cone;
}

// Narrow floats are saved as F32, so that an answer too large for them stays visible.
Tensor asExpected(const Tensor& wide, DType declared) {
  return computeType(declared) == DType::F32 ? reference::converted(wide, DType::F32) : wide;
}

}  // namespace

void saveOnnxCase(const std::string& modelPath, const std::map<std::string, Tensor>& known,
                  const std::string& output, DType outputType, const std::string& folder) {
  namespace fs = std::filesystem;
  onnx::ModelProto model;
  if (!model.ParseFromString(readFile(modelPath))) fail("'{}' is not an ONNX file", modelPath);
  onnx::GraphProto whole;
  whole.Swap(model.mutable_graph());
  const Cone cone = coneOf(whole, known, output);

  const std::string data = folder + "/test_data_set_0";
  std::error_code error;
  if (fs::exists(folder, error) && !fs::is_empty(folder, error))
    fail("'{}' is not empty; name a new folder", folder);
  fs::create_directories(data, error);
  if (error) fail("cannot create '{}': {}", data, error.message());

  onnx::GraphProto& graph = *model.mutable_graph();
  graph.set_name("kernel");
  for (const int node : cone.nodes) *graph.add_node() = whole.node(node);
  for (const onnx::TensorProto& weight : whole.initializer()) {
    if (cone.leaves.contains(weight.name()) && !known.contains(weight.name()))
      *graph.add_initializer() = encode(weight.name(), frontend::decodeTensor(weight, modelPath));
  }
  for (const onnx::SparseTensorProto& weight : whole.sparse_initializer()) {
    if (const std::string& name = weight.values().name(); cone.leaves.contains(name))
      *graph.add_initializer() = encode(name, frontend::decodeTensor(weight, modelPath));
  }
  std::vector<Tensor> inputs;
  for (const auto& [name, tensor] : known) {
    if (!cone.leaves.contains(name)) continue;
    declare(*graph.add_input(), name, tensor.dtype(), tensor.shape());
    writeFile(fmt::format("{}/input_{}.pb", data, inputs.size()), encode(name, tensor).SerializeAsString());
    inputs.push_back(tensor);
  }

  // The output's shape is known only once the piece has been evaluated.
  const std::string path = folder + "/model.onnx";
  graph.add_output()->set_name(output);
  writeFile(path, model.SerializeAsString());
  const Tensor expected = asExpected(evaluate(importModel(path).graph, inputs)[0], outputType);
  declare(*graph.mutable_output(0), output, outputType, expected.shape());
  writeFile(path, model.SerializeAsString());
  writeFile(data + "/output_0.pb", encode(output, expected).SerializeAsString());
}

}  // namespace kiln
