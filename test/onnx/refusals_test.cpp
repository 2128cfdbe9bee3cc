// Models that are well-formed files but wrong or unsupported, and the manual that says what is supported.
#include <gmock/gmock.h>

#include "lib/onnx/summary.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/text.h"
#include "test/onnx/operator_manual.h"
#include "test/onnx/text_model.h"

namespace kiln::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

std::string refusal(const std::string& nodes, int opset = 21) {
  return TextModel("(float[1,4,8] x, float[2,3,1] w) => (float y) {" + nodes + "}", opset).refusal();
}

TEST(Refusals, ListEveryUnsupportedNodeByOp) {
  const TextModel model(R"((bool c, float[n] x) => (float y) { a = Foo(x)  b = local.Bar(a)  y = If(c) <
    then_branch = t () => (float r) { r = Foo(b) }, else_branch = e () => (float r) { r = Mish(b) }> })",
                        17);
  EXPECT_THAT(model.refusal(),
              AllOf(HasSubstr("Foo: nodes 'Foo_0', 'Foo_3'"), HasSubstr("local.Bar: node 'Bar_1'"),
                    HasSubstr("Mish (it needs opset 18, not 17)")));
  const ModelSummary summary = summarizeModel(model.path());
  EXPECT_EQ(summary.unsupported.size(), 3);
  EXPECT_THAT(summary.opCounts, testing::Contains(Pair("Foo", 2)));
  EXPECT_THAT(summary.symbols, ElementsAre("n"));
  EXPECT_EQ(summary.inputs.at(1).type, "f32[n]");
}

TEST(Refusals, NameTheFaultInAGraph) {
  EXPECT_THAT(refusal("a = Add(x, y) y = Relu(a)"), HasSubstr("cycle"));
  EXPECT_THAT(refusal("y = Add(x, ghost)"), HasSubstr("node 'Add_0' (Add): 'ghost' is not defined"));
  EXPECT_THAT(refusal("z = Relu(x)"), HasSubstr("'y' is not defined"));
  EXPECT_THAT(refusal("y = Relu(x) y = Neg(x)"), HasSubstr("already defined"));
  EXPECT_THAT(refusal("y = Add(x, w)"), HasSubstr("shapes [1, 4, 8] and [2, 3, 1] do not broadcast"));
  EXPECT_THAT(refusal("y = Conv(x, w)"), HasSubstr("input has 4 channels, but weight 'w' expects 3"));
  EXPECT_THAT(refusal("y = MatMul(x, x)"), HasSubstr("cannot multiply"));
  EXPECT_THAT(refusal("y = Softmax <axis=3> (x)"), HasSubstr("axis 3 is out of range"));
  EXPECT_THAT(refusal("y = Relu(x)", 99), HasSubstr("opset 99"));
}

TEST(Refusals, NameWhatWasNotRead) {
  EXPECT_THAT(refusal("y = Relu <alpha=1.0> (x)"), HasSubstr("attribute 'alpha' is not supported"));
  EXPECT_THAT(refusal("y = ReduceSum <axes=[1]> (x)", 13), HasSubstr("attribute 'axes' is not supported"));
  EXPECT_THAT(refusal("y = Relu(x, w)"), HasSubstr("input 1 ('w') is not supported"));
  EXPECT_THAT(refusal("y = Add(x)"), HasSubstr("input 1 is missing"));
  EXPECT_THAT(refusal("y, z = Relu(x)"), HasSubstr("it lists 2 outputs"));
  EXPECT_THAT(refusal("y = Elu <alpha=1> (x)"), HasSubstr("must be a float"));
  EXPECT_THAT(refusal(R"(y = Gelu <approximate="fast"> (x))"), HasSubstr("must be one of none, tanh"));
}

TEST(Refusals, NameOptionsThatDoNotFit) {
  const TextModel model("(float[batch,3] image) => (float y) { y = Relu(image) }");
  const auto with = [&](const ImportOptions& options) { return refusalOf(model.path(), options); };
  EXPECT_THAT(with({.inputShapes = {{"imag", {1, 3}}}}), HasSubstr("did you mean 'image'"));
  EXPECT_THAT(with({.inputShapes = {{"image", {1, 4}}}}),
              HasSubstr("is f32[batch, 3], so its shape cannot be [1, 4]"));
  EXPECT_THAT(with({.inputShapes = {{"image", {1, 3}}}, .dims = {{"batch", {2, 2, 2}}}}),
              HasSubstr("'batch' is already 2"));
  EXPECT_THAT(with({.dims = {{"n", {1, 1, 1}}}}), HasSubstr("no such symbol (it has batch)"));
  EXPECT_THAT(with({.constants = {{"image", longs({1, 3}, {1, 2, 3})}}}), HasSubstr("--const gives i64"));
}

TEST(Limits, AreRefusedWithoutAllocating) {
  const auto filled = [](const Ints& shape) {
    return refusal(fmt::format("s = Constant <value_ints=[{}]> () y = ConstantOfShape(s)", join(shape, ",")));
  };
  EXPECT_THAT(filled(Ints(33, 1)), HasSubstr("has rank 33, and Kiln's limit is 32"));
  EXPECT_THAT(filled({1 << 20, 1 << 20}), HasSubstr("limit of 16 GiB"));
  EXPECT_THAT(filled({INT64_MAX, INT64_MAX}), HasSubstr("more than 2^60 elements"));
}

TEST(Limits, StopNestingAndRecursion) {
  std::string nodes = "y = Relu(x)";
  for (int depth = 0; depth < 65; ++depth)
    nodes = "y = If(x) <then_branch = t () => (float y) {" + nodes + "}>";
  EXPECT_THAT(refusal(nodes), HasSubstr("nest deeper than Kiln's limit of 64"));
  const TextModel recursive(
      R"((float x) => (float y) { y = local.F(x) } <domain: "local"> F (u) => (v) { v = local.F(u) })");
  EXPECT_THAT(recursive.refusal(), HasSubstr("nest deeper than Kiln's limit of 64"));
}

TEST(Manual, IsCurrent) {
  const char* source = std::getenv("KILN_SOURCE_DIR");
  ASSERT_NE(source, nullptr) << "run this through ctest";
  const std::string path = std::string(source) + "/docs/operators.md";
  if (std::getenv("KILN_UPDATE_DOCS") != nullptr) writeFile(path, operatorManual());
  EXPECT_EQ(readFile(path), operatorManual());
}

}  // namespace
}  // namespace kiln::test
