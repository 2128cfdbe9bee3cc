// Symbolic sizes, sizes that depend on data, and control flow.
#include <gmock/gmock.h>

#include "test/onnx/text_model.h"

namespace kiln::test {
namespace {

using testing::HasSubstr;

TEST(ShapeArithmetic, LeavesCleanDimsAndNoKernels) {
  TextModel model(R"((float[batch,time,8] x) => (float y)
      <int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {2,-1}, int64[4] keep = {-1,-1,-1,-1}, int64[1] one = {1}> {
    shape = Shape(x)  front = Slice(shape, zero, two)  target = Concat <axis=0> (front, heads)
    split = Reshape(x, target)
    kept = Equal(keep, keep)  sizes = Where(kept, one, keep)  y = Expand(split, sizes) })");
  EXPECT_EQ(model.outputShape(), "[batch, time, 2, 4]");
  EXPECT_EQ(model.count("dims") + model.count("read_dim"), 0);
  EXPECT_TRUE(model.gives({ramp({2, 3, 8})}, {ramp({2, 3, 2, 4})}));
  EXPECT_TRUE(model.gives({ramp({0, 3, 8})}, {ramp({0, 3, 2, 4})}));
}

TEST(ShapeArithmetic, PassesThroughFloats) {
  TextModel model(R"((float[n] x) => (float y) <float seven = {7}> {
    shape = Shape(x)  real = Cast <to=1> (shape)  share = Div(real, seven)  up = Ceil(share)  size = Cast <to=7> (up)
    y = ConstantOfShape(size) })");
  EXPECT_EQ(model.count("read_dim"), 0);
  EXPECT_TRUE(model.gives({ramp({14})}, {floats({2}, {0, 0})}));
  EXPECT_TRUE(model.gives({ramp({15})}, {floats({3}, {0, 0, 0})}));
}

TEST(ShapeArithmetic, PassesThroughAnEmptyTensor) {
  TextModel model(R"((float[2,3] x) => (float y) <int64[1] zero = {0}, int64[1] rest = {-1}> {
    shape = Shape(x)  none = Slice(shape, zero, zero)  target = Concat <axis=0> (none, rest)  y = Reshape(x, target) })");
  EXPECT_TRUE(model.gives({ramp({2, 3})}, {ramp({6})}));
}

TEST(ShapeArithmetic, KeepsTheKnownPartOfARunTimeShape) {
  TextModel model(
      "(int64[1] n) => (float y) <int64[1] four = {4}> { s = Concat <axis=0> (n, four) y = "
      "ConstantOfShape(s) }");
  EXPECT_THAT(model.outputShape(), testing::EndsWith(", 4]"));
  EXPECT_TRUE(model.gives({longs({1}, {1})}, {floats({1, 4}, {0, 0, 0, 0})}));
}

TEST(Broadcasting, ATableCutToTheInputsLengthKeepsThatLength) {
  TextModel model(R"((float[n] x) => (float y) <float[3] table = {10,20,30}, int64[1] zero = {0}> {
    shape = Shape(x)  part = Slice(table, zero, shape)  y = Add(part, x) })");
  EXPECT_EQ(model.outputShape(), "[n]");
  EXPECT_TRUE(model.gives({ramp({2})}, {floats({2}, {10, 21})}));
  EXPECT_TRUE(model.failsOn({ramp({4})}, "do not broadcast"));
}

TEST(Broadcasting, OfUnrelatedSizesIsDecidedOnce) {
  const std::string inputs = "(float[n] a, float[m] b) => (float y)";
  TextModel model(inputs + "{ s = Add(a, b) t = Add(a, s) y = Add(t, b) }");
  EXPECT_EQ(model.outputShape(), TextModel(inputs + "{ y = Add(a, b) }").outputShape());
  EXPECT_TRUE(model.gives({floats({1}, {5}), ramp({2})}, {floats({2}, {10, 12})}));
  EXPECT_TRUE(model.gives({ramp({2}), floats({1}, {5})}, {floats({2}, {10, 12})}));
}

TEST(Options, PinAndBoundSymbols) {
  TextModel model("(float[n,?] a, float[n,1] b) => (float y) { y = Add(b, a) }");
  EXPECT_EQ(model.outputShape(), "[n, a_dim1]");
  model.options.inputShapes["b"] = {3, 1};
  model.options.dims["a_dim1"] = {2, 2, 4};
  EXPECT_EQ(model.outputShape(), "[3, a_dim1]");
  EXPECT_TRUE(model.failsOn({ramp({3, 5}), ramp({3, 1})}, "a_dim1"));
}

TEST(Options, AnInputThatDecidesAnAxisAsksForConst) {
  TextModel model(
      "(float[2,2] x, int64[1] axes) => (float y) { a = Neg(axes) y = ReduceSum <keepdims=0> (x, a) }");
  EXPECT_THAT(model.refusal(), HasSubstr("add --const axes=FILE"));
  model.options.constants["axes"] = longs({1}, {1});
  EXPECT_TRUE(model.gives({ramp({2, 2})}, {floats({2}, {1, 5})}));
}

TEST(DataDependentShapes, ComeFromOneModule) {
  TextModel model(
      "(float[n] x) => (int64 at, float distinct, int64 first) { at = NonZero(x) distinct, first = Unique "
      "<sorted=0> (x) }");
  EXPECT_TRUE(model.gives({floats({4}, {3, 0, 3, 1})},
                          {longs({1, 3}, {0, 2, 3}), floats({3}, {3, 0, 1}), longs({3}, {0, 1, 3})}));
  EXPECT_TRUE(model.gives({floats({1}, {0})}, {longs({1, 0}, {}), floats({1}, {0}), longs({1}, {0})}));
  EXPECT_TRUE(model.gives({ramp({0})}, {longs({1, 0}, {}), ramp({0}), longs({0}, {})}));
}

TEST(DataDependentShapes, ASliceTakesAnyBoundsAtRunTime) {
  TextModel model(
      "(float[n] x, int64[1] s, int64[1] e, int64[1] d) => (float y) { y = Slice(x, s, e, , d) }");
  const auto bounds = [](int64_t start, int64_t end, int64_t step) {
    return Tensors{ramp({5}), longs({1}, {start}), longs({1}, {end}), longs({1}, {step})};
  };
  EXPECT_TRUE(model.gives(bounds(1, INT64_MAX, 2), {floats({2}, {1, 3})}));
  EXPECT_TRUE(model.gives(bounds(-1, INT64_MIN, -2), {floats({3}, {4, 2, 0})}));
  EXPECT_TRUE(model.gives(bounds(3, 1, 1), {ramp({0})}));
  EXPECT_TRUE(model.failsOn(bounds(0, 1, 0), "step must not be 0"));
}

TEST(If, DecidedByAStaticShapeMayDifferInRank) {
  TextModel model(R"((float[n] x) => (float y) <int64 one = {1}, int64[1] a = {0}> {
    size = Size(x)  single = Equal(size, one)
    y = If(single) <then_branch = a () => (float t) { t = Squeeze(x, a) }, else_branch = b () => (float e) { e = Identity(x) }> })");
  EXPECT_THAT(model.refusal(), HasSubstr("--dim"));
  model.options.dims["n"] = {1, 1, 1};
  EXPECT_TRUE(model.gives({floats({1}, {4})}, {floats({}, {4})}));
}

TEST(If, BranchesReadDifferentValuesAndDifferInSize) {
  TextModel model(R"((bool c, float[2] a, float[3] b) => (float y) <float two = {2}> {
    y = If(c) <then_branch = t () => (float r) { r = Mul(a, two) }, else_branch = e () => (float r) { r = Concat <axis=0> (b, a) }> })");
  EXPECT_TRUE(model.gives({truth(true), ramp({2}), ramp({3})}, {floats({2}, {0, 2})}));
  EXPECT_TRUE(model.gives({truth(false), ramp({2}), ramp({3})}, {floats({5}, {0, 1, 2, 0, 1})}));
}

TEST(Loop, StopsOnItsConditionWhileACarriedValueGrows) {
  TextModel model(R"((int64 most, bool go, float[1] x) => (float y, int64 trips) <int64 five = {5}> {
    y, trips = Loop(most, go, x) <body = b (int64 i, bool c, float v) => (bool more, float w, int64 j) {
      w = Concat <axis=0> (v, v)  size = Size(w)  more = Less(size, five)  j = Identity(i) }> })");
  const Tensor x = floats({1}, {7});
  EXPECT_TRUE(model.gives({longs({}, {9}), truth(true), x},
                          {floats({8}, std::vector(8, 7.0)), longs({3}, {0, 1, 2})}));
  EXPECT_TRUE(model.gives({longs({}, {1}), truth(true), x}, {floats({2}, {7, 7}), longs({1}, {0})}));
  EXPECT_TRUE(model.gives({longs({}, {9}), truth(false), x}, {x, longs({0}, {})}));
}

TEST(Loop, NestsAndSeesValuesTwoLevelsUp) {
  TextModel model(R"((int64 n, float x) => (float y) <float zero = {0}> {
    y = Loop(n, , zero) <body = outer (int64 i, bool c, float a) => (bool c, float b) {
      b = Loop(i, , a) <body = inner (int64 j, bool d, float u) => (bool d, float v) { v = Add(u, x) }> }> })");
  EXPECT_TRUE(model.gives({longs({}, {4}), floats({}, {0.5})}, {floats({}, {3})}));
}

TEST(Scan, WalksAnyAxisInEitherDirection) {
  TextModel model(R"((float[2] s, float[2,t] x) => (float last, float all) {
    last, all = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1], scan_output_axes=[1],
      scan_output_directions=[1], body = b (float a, float e) => (float n, float n) { n = Add(a, e) }> })");
  EXPECT_TRUE(model.gives({floats({2}, {0, 0}), ramp({2, 3})},
                          {floats({2}, {3, 12}), floats({2, 3}, {3, 3, 2, 12, 9, 5})}));
}

TEST(Sequences, AreResolvedWhileImporting) {
  TextModel model(R"((float[3] x, int64 at) => (float y, float one, bool has) <int64 zero = {0}> {
    parts = SplitToSequence(x)
    negated = SequenceMap(parts) <body = m (float p) => (float q) { q = Neg(p) }>
    count = SequenceLength(parts)  empty = SequenceEmpty()
    reversed = Loop(count, , empty) <body = b (int64 i, bool c, float s) => (bool c, float t) {
      e = SequenceAt(negated, i)  t = SequenceInsert(s, e, zero) }>
    shorter = SequenceErase(reversed)  wrapped = Optional(shorter)  has = OptionalHasElement(wrapped)
    unwrapped = OptionalGetElement(wrapped)  y = ConcatFromSequence <axis=0> (unwrapped)  one = SequenceAt(parts, at) })");
  EXPECT_TRUE(
      model.gives({ramp({3}), longs({}, {-2})}, {floats({2}, {-2, -1}), floats({1}, {1}), truth(true)}));
}

}  // namespace
}  // namespace kiln::test
