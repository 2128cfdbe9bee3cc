// Files as they come, and files that are broken.
#include <gmock/gmock.h>
#include <onnx/onnx_pb.h>

#include <filesystem>

#include "lib/onnx/summary.h"
#include "lib/onnx/tensor_file.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "test/onnx/text_model.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

void edit(const TextModel& model, const std::function<void(onnx::ModelProto&)>& change) {
  onnx::ModelProto proto;
  ASSERT_TRUE(proto.ParseFromString(readFile(model.path())));
  change(proto);
  writeFile(model.path(), proto.SerializeAsString());
}

void moveOut(onnx::TensorProto& tensor, const std::map<std::string, std::string>& entries) {
  tensor.clear_float_data();
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  for (const auto& [key, value] : entries) {
    auto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

std::string bytesOf(const Tensor& x) {
  return {reinterpret_cast<const char*>(x.bytes()), static_cast<size_t>(x.byteSize())};
}

// Returns its two weights, which lie outside the file.
struct ExternalModel : TextModel {
  using Entries = std::map<std::string, std::string>;
  ExternalModel(const Entries& a, const Entries& b)
      : TextModel("() => (float a, float b) <float[2] a = {0,0}, float[2] b = {0,0}> {}") {
    edit(*this, [&](onnx::ModelProto& proto) {
      moveOut(*proto.mutable_graph()->mutable_initializer(0), a);
      moveOut(*proto.mutable_graph()->mutable_initializer(1), b);
    });
  }
  explicit ExternalModel(const std::string& location)
      : ExternalModel({{"location", location}}, {{"location", location}}) {}
};

TEST(ExternalData, FillsAFileOrSharesOneUnaligned) {
  ExternalModel separate({{"location", "poids été.bin"}}, {{"location", "sub/b"}});
  fs::create_directory(separate.folder.file("sub"));
  writeFile(separate.folder.file("poids été.bin"), bytesOf(ramp({2})));
  writeFile(separate.folder.file("sub/b"), bytesOf(floats({2}, {5, 6})));
  EXPECT_TRUE(separate.gives({}, {ramp({2}), floats({2}, {5, 6})}));
  EXPECT_THAT(summarizeModel(separate.path()).externalFiles,
              ElementsAre(separate.folder.file("poids été.bin"), separate.folder.file("sub/b")));

  ExternalModel shared({{"location", "w"}, {"offset", "1"}, {"length", "8"}},
                       {{"location", "w"}, {"offset", "5"}});
  writeFile(shared.folder.file("w"), "x" + bytesOf(ramp({3})));
  EXPECT_TRUE(shared.gives({}, {ramp({2}), floats({2}, {1, 2})}));
}

TEST(ExternalData, MayLieBeyondFourGigabytes) {
  ExternalModel model({{"location", "w"}, {"offset", "5000000000"}}, {{"location", "w"}});
  writeFile(model.folder.file("w"), bytesOf(ramp({2})));
  fs::resize_file(model.folder.file("w"), 5000000008);  // A hole, which takes no space.
  EXPECT_TRUE(model.gives({}, {floats({2}, {0, 0}), ramp({2})}));
}

TEST(ExternalData, IsFoundThroughTheLinksOfAHuggingFaceCache) {
  const ExternalModel blob("weights");
  const TemporaryFolder snapshot;
  writeFile(blob.folder.file("3f9a"), bytesOf(ramp({2})));
  fs::create_symlink(blob.path(), snapshot.file("model.onnx"));
  fs::create_symlink(blob.folder.file("3f9a"), snapshot.file("weights"));
  EXPECT_EQ(refusalOf(snapshot.file("model.onnx")), "imported");
}

TEST(ExternalData, MustLieUnderTheModelsFolder) {
  const TemporaryFolder elsewhere;
  writeFile(elsewhere.file("w"), bytesOf(ramp({2})));
  EXPECT_THAT(ExternalModel(elsewhere.file("w")).refusal(), HasSubstr("outside the model's folder"));
  EXPECT_THAT(ExternalModel("../" + fs::path(elsewhere.path()).filename().string() + "/w").refusal(),
              HasSubstr("outside the model's folder"));
  const ExternalModel linked("w");
  fs::create_symlink(elsewhere.file("w"), linked.folder.file("w"));
  EXPECT_THAT(linked.refusal(), HasSubstr("outside the model's folder"));
}

TEST(ExternalData, ThatIsMissingOrWrongIsNamed) {
  const ExternalModel model("w");
  EXPECT_THAT(model.refusal(), AllOf(HasSubstr("tensor 'a'"), HasSubstr("/w' is missing")));
  writeFile(model.folder.file("w"), "1234");
  EXPECT_THAT(model.refusal(), HasSubstr("cut short"));
  writeFile(model.folder.file("w"), "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(model.refusal(), HasSubstr("Git LFS"));
  EXPECT_THAT(ExternalModel({{"offset", "-1"}}, {}).refusal(), HasSubstr("not a number of bytes"));
}

TEST(Files, AnInputWithAnInitializerTakesTheStoredValue) {
  TextModel model(R"((float[3] x, int64[2] sizes = {1,2}) => (float a, float b, float z) {
    a, b = Split(x, sizes)  z = ConstantOfShape(sizes) })");
  EXPECT_TRUE(model.gives({ramp({3})}, {ramp({1}), floats({2}, {1, 2}), floats({1, 2}, {0, 0})}));
}

TEST(Files, NodesMayComeInAnyOrderWithStaleTypes) {
  TextModel model("(float[2] x) => (int8[9,9] y) <float[7] b> { y = Add(a, b)  b = Neg(a)  a = Exp(x) }");
  EXPECT_TRUE(model.gives({ramp({2})}, {floats({2}, {0, 0})}));
  EXPECT_THAT(model.import().graph.results[0]->producer->origins, ElementsAre("Add_0"));
}

TEST(Files, NamesAreKeptWhateverTheyHold) {
  TextModel model("(float a, float b) => (float c, float d) { c = Sub(a, b)  d = Neg(c) }");
  const std::map<std::string, std::string> names = {
      {"a", "a.b"}, {"b", "a_b"}, {"c", "a-b"}, {"d", "out:0/é \"{}\"\n"}};
  edit(model, [&](onnx::ModelProto& proto) {
    onnx::GraphProto& graph = *proto.mutable_graph();
    for (auto* values : {graph.mutable_input(), graph.mutable_output()}) {
      for (auto& value : *values) value.set_name(names.at(value.name()));
    }
    for (auto& node : *graph.mutable_node()) {
      for (auto* list : {node.mutable_input(), node.mutable_output()}) {
        for (std::string& name : *list) name = names.at(name);
      }
    }
  });
  EXPECT_THAT(model.import().outputNames, ElementsAre("a-b", names.at("d")));
  EXPECT_TRUE(model.gives({floats({}, {5}), floats({}, {3})}, {floats({}, {2}), floats({}, {-2})}));
}

TEST(Files, FunctionsAreInlinedWithTheirDefaultsAndOverloads) {
  TextModel model(
      R"((float x) => (float a, float b, float c) { a = local.F <slope=0.5> (x)  b = local.F(x)  c = local.F(x) }
    <domain: "local"> F (u) => (v) { v = LeakyRelu <alpha=0.0> (u) }
    <domain: "local"> F (u) => (v) { v = Abs(u) })");
  edit(model, [](onnx::ModelProto& proto) {
    onnx::FunctionProto& function = *proto.mutable_functions(0);
    function.mutable_node(0)->mutable_attribute(0)->set_ref_attr_name("slope");
    onnx::AttributeProto fallback = proto.graph().node(0).attribute(0);
    fallback.set_f(0.25);
    // By number, since the installed classes may not have these fields.
    function.mutable_unknown_fields()->AddLengthDelimited(11, fallback.SerializeAsString());
    proto.mutable_functions(1)->mutable_unknown_fields()->AddLengthDelimited(13, "other");
    proto.mutable_graph()->mutable_node(2)->mutable_unknown_fields()->AddLengthDelimited(8, "other");
  });
  EXPECT_TRUE(model.gives({floats({}, {-8})}, {floats({}, {-4}), floats({}, {-2}), floats({}, {8})}));
}

TEST(Files, ALongChainInReverseOrderNeedsNoDeepStack) {
  constexpr int kLength = 50000;
  std::string nodes;
  for (int i = kLength; i > 0; --i) nodes += fmt::format("v{} = Abs(v{}) ", i, i - 1);
  const TextModel model(
      fmt::format("() => (float y) <int64[1] v0 = {{3}}> {{ y = ConstantOfShape(v{}) {} }}", kLength, nodes));
  EXPECT_EQ(model.outputShape(), "[3]");
}

TEST(TensorFiles, UnpackTypesBelowAByte) {
  const TemporaryFolder folder;
  onnx::TensorProto proto;
  proto.set_data_type(22);
  proto.add_dims(3);
  proto.set_raw_data("\xf1\x08");
  writeFile(folder.file("x.pb"), proto.SerializeAsString());
  EXPECT_EQ(readTensorProto(folder.file("x.pb")), Tensor::ofInts(DType::I4, {3}, {1, -1, -8}));
  writeFile(folder.file("x.pb"), "not a tensor");
  EXPECT_THROW(readTensorProto(folder.file("x.pb")), UserError);
}

TEST(BadFiles, AreNamedForWhatTheyAre) {
  using std::string_literals::operator""s;
  const TemporaryFolder folder;
  const std::string path = folder.file("m.onnx");
  EXPECT_THAT(refusalOf(path), HasSubstr(path));
  for (const auto& [bytes, words] : std::map<std::string, std::string>{
           {"", "empty"},
           {"version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS"},
           {"\n<!DOCTYPE html><html>", "HTML"},
           {"PK\x03\x04 archive/data.pkl", "PyTorch"},
           {"\x80\x02\x8a\x0a", "PyTorch"},
           {"\x1c\0\0\0TFL3\0\0"s, "TFLite"},
           {"some notes", "not an ONNX model"}}) {
    writeFile(path, bytes);
    EXPECT_THAT(refusalOf(path), AllOf(HasSubstr(path), HasSubstr(words)));
  }
}

TEST(BadFiles, ACutAnywhereIsRefused) {
  const TextModel model("(float[2] x) => (float y) <float[2] w = {1,2}> { y = Add(x, w) }");
  edit(model, [](onnx::ModelProto& proto) { proto.mutable_opset_import()->DeleteSubrange(1, 2); });
  const std::string bytes = readFile(model.path());
  for (size_t length = 2; length < bytes.size(); ++length) {
    writeFile(model.path(), bytes.substr(0, length));
    EXPECT_THAT(model.refusal(), HasSubstr("cut short")) << length;
  }
}

TEST(BadFiles, AWeightOfTheWrongSizeIsRefusedBeforeAllocating) {
  const TextModel model("() => (float w) <float[2] w = {1,2}> {}");
  edit(model, [](onnx::ModelProto& proto) {
    proto.mutable_graph()->mutable_initializer(0)->set_dims(0, int64_t{1} << 50);
  });
  EXPECT_THAT(model.refusal(),
              HasSubstr("tensor 'w': it has 8 bytes of data, but f32[1125899906842624] needs"));
}

TEST(BadFiles, AnInputOfUnknownRankAsksForItsShape) {
  TextModel model("(float[] x) => (float y) { y = Relu(x) }");
  EXPECT_THAT(model.refusal(), HasSubstr("--input-shape x="));
  model.options.inputShapes["x"] = {2, 3};
  EXPECT_EQ(model.outputShape(), "[2, 3]");
}

}  // namespace
}  // namespace kiln::test
