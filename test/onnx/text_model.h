// Small ONNX models written in ONNX's text syntax, and checks of what Kiln makes of them.
#pragma once

#include <gtest/gtest.h>

#include "lib/onnx/importer.h"
#include "lib/support/temporary_folder.h"

namespace kiln::test {

using Tensors = std::vector<Tensor>;

Tensor floats(Ints shape, const std::vector<double>& values);
Tensor longs(Ints shape, const Ints& values);
Tensor truth(bool value);
/// F32 values 0, 1, 2...
Tensor ramp(Ints shape);
/// Seeded F32 values between -1 and 1.
Tensor noise(Ints shape, int seed = 0);

/// The bytes of a model. `text` is its graph from the list of inputs on, and then any functions.
std::string serialize(const std::string& text, int opset = 21);
/// The message with which importing the file fails, or "imported".
std::string refusalOf(const std::string& path, const ImportOptions& options = {});

class TextModel {
 public:
  explicit TextModel(const std::string& text, int opset = 21);

  /// Whether both the reference evaluator and a compiled module give `expected`. The module is compiled once.
  testing::AssertionResult gives(const Tensors& inputs, const Tensors& expected);
  /// Whether both fail to run, with `words` in the message.
  testing::AssertionResult failsOn(const Tensors& inputs, const std::string& words);
  Tensors reference(const Tensors& inputs) const;
  Tensors compiled(const Tensors& inputs);

  Model import() const { return importModel(path(), options); }
  std::string refusal() const { return refusalOf(path(), options); }
  /// The shape of the first output, as text.
  std::string outputShape() const;
  int count(OpName coreOp) const;

  std::string path() const { return folder.file("model.onnx"); }

  TemporaryFolder folder;
  ImportOptions options;

 private:
  bool isCompiled_ = false;
};

}  // namespace kiln::test
