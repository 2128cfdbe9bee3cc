#include "test/onnx/text_model.h"

#include <onnx/defs/parser.h>

#include <random>

#include "lib/driver/compiler.h"
#include "lib/module/module.h"
#include "lib/reference/evaluator.h"
#include "lib/support/error.h"
#include "lib/support/output_file.h"
#include "lib/support/text.h"

namespace kiln::test {
namespace {

constexpr double kLayerBound = 1e-5;

std::string describe(const Tensor& x) {
  const Ints shown = firstAxes(std::min<int64_t>(x.size(), 24));
  return toString(TensorType{x.dtype(), toShape(x.shape())}) + " " +
         join(shown, " ", [&](int64_t i) { return fmt::format("{:.7g}", x.getDouble(i)); });
}

testing::AssertionResult compare(std::string_view who, const Tensors& actual, const Tensors& expected) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << who << " gives " << actual.size() << " outputs";
  for (size_t i = 0; i < actual.size(); ++i) {
    const Tensor& a = actual[i];
    const Tensor& b = expected[i];
    const bool alike = a.dtype() == b.dtype() && a.shape() == b.shape();
    if (alike && (isFloat(a.dtype()) ? relativeError(a, b) < kLayerBound : a == b)) continue;
    return testing::AssertionFailure()
           << who << " gives " << describe(a) << " for output " << i << ", not " << describe(b);
  }
  return testing::AssertionSuccess();
}

std::string errorOf(const std::function<void()>& action, const std::string& otherwise) {
  try {
    action();
    return otherwise;
  } catch (const UserError& error) {
    return error.what();
  }
}

}  // namespace

Tensor floats(Ints shape, const std::vector<double>& values) {
  return Tensor::ofDoubles(DType::F32, std::move(shape), values);
}
Tensor longs(Ints shape, const Ints& values) { return Tensor::ofInts(DType::I64, std::move(shape), values); }
Tensor truth(bool value) { return Tensor::ofInts(DType::Bool, {}, {value ? 1 : 0}); }

Tensor ramp(Ints shape) {
  const Ints values = firstAxes(elementCount(shape));
  return Tensor::ofInts(DType::F32, std::move(shape), values);
}

Tensor noise(Ints shape, int seed) {
  Tensor tensor(DType::F32, std::move(shape));
  std::mt19937 generator(seed);
  for (float& x : tensor.as<float>()) x = std::uniform_real_distribution<float>(-1, 1)(generator);
  return tensor;
}

std::string serialize(const std::string& text, int opset) {
  const std::string whole = fmt::format(
      R"(<ir_version: 8, opset_import: ["": {}, "com.microsoft": 1, "local": 1]> main {})", opset, text);
  onnx::ModelProto model;
  const auto status = onnx::OnnxParser::Parse(model, whole.c_str());
  if (!status.IsOK()) bug("{}", status.ErrorMessage());
  return model.SerializeAsString();
}

std::string refusalOf(const std::string& path, const ImportOptions& options) {
  return errorOf([&] { importModel(path, options); }, "imported");
}

TextModel::TextModel(const std::string& text, int opset) { writeFile(path(), serialize(text, opset)); }

Tensors TextModel::reference(const Tensors& inputs) const {
  return evaluate(import().graph, inputs, {.wide = false});
}

Tensors TextModel::compiled(const Tensors& inputs) {
  if (!isCompiled_) compile(import(), {.verifyEach = true}, folder.file("model.so"));
  isCompiled_ = true;
  return Module(folder.file("model.so")).run(inputs);
}

testing::AssertionResult TextModel::gives(const Tensors& inputs, const Tensors& expected) {
  const testing::AssertionResult result = compare("the reference", reference(inputs), expected);
  return result ? compare("the module", compiled(inputs), expected) : result;
}

testing::AssertionResult TextModel::failsOn(const Tensors& inputs, const std::string& words) {
  import();
  for (const std::string& message : {errorOf([&] { reference(inputs); }, "the reference ran"),
                                     errorOf([&] { compiled(inputs); }, "the module ran")}) {
    if (message.find(words) == std::string::npos) return testing::AssertionFailure() << message;
  }
  return testing::AssertionSuccess();
}

std::string TextModel::outputShape() const { return toString(import().graph.results[0]->shape()); }

int TextModel::count(OpName coreOp) const {
  const Model model = import();
  return static_cast<int>(
      std::ranges::count_if(model.graph.nodes, [&](const auto& node) { return node->is(coreOp); }));
}

}  // namespace kiln::test
