// What exporters write for everyday PyTorch: ranks that depend on sizes, lists, and reused names.
#include <gmock/gmock.h>

#include "test/onnx/text_model.h"

namespace kiln::test {
namespace {

using testing::HasSubstr;

// x.squeeze(-1), as a trace exports it, and then `rest`.
std::string afterTracedSqueeze(const std::string& rest) {
  return R"((float[2,n] x) => (float y) <int64[1] one = {1}, float[2] w = {10,1}> {
    size = Shape <start=1> (x)  single = Equal(size, one)
    s = If(single) <then_branch = a () => (float t) { t = Squeeze(x, one) }, else_branch = b () => (float e) { e = Identity(x) }>
    )" + rest +
         "}";
}

TEST(VaryingRank, EachFormRunsItsOwnNodes) {
  TextModel model(afterTracedSqueeze("t = Neg(s)  u = Mul(t, t)  y = Flatten <axis=-1> (u)"));
  EXPECT_TRUE(model.gives({floats({2, 1}, {2, 3})}, {floats({1, 2}, {4, 9})}));
  EXPECT_TRUE(model.gives({ramp({2, 2})}, {floats({2, 2}, {0, 1, 4, 9})}));
}

TEST(VaryingRank, AFormThatANodeCannotTakeIsAnErrorOfTheRun) {
  TextModel model(afterTracedSqueeze("y = Concat <axis=0> (s, w)"));
  EXPECT_EQ(model.count("if"), 0);
  EXPECT_TRUE(model.gives({floats({2, 1}, {2, 3})}, {floats({4}, {2, 3, 10, 1})}));
  EXPECT_TRUE(model.failsOn({ramp({2, 3})}, "ranks differ"));
}

TEST(VaryingRank, OfAnOutputIsRefused) {
  EXPECT_THAT(TextModel(afterTracedSqueeze("y = Neg(s)")).refusal(), HasSubstr("differ in rank"));
}

TEST(VaryingRank, MayDependOnData) {
  TextModel model(R"((float[2] x, bool c) => (float y) <int64[1] zero = {0}, float[1,2] w = {10,20}> {
    s = If(c) <then_branch = a () => (float t) { t = Unsqueeze(x, zero) }, else_branch = b () => (float e) { e = Neg(x) }>
    y = Add(s, w) })");
  EXPECT_TRUE(model.gives({floats({2}, {1, 2}), truth(true)}, {floats({1, 2}, {11, 22})}));
  EXPECT_TRUE(model.gives({floats({2}, {1, 2}), truth(false)}, {floats({1, 2}, {9, 18})}));
}

TEST(VaryingRank, ASqueezeWithNoAxesDropsWhateverIsOne) {
  TextModel model("(float[n,m] x) => (float y) { s = Squeeze(x)  y = Add(x, s) }");
  EXPECT_TRUE(model.gives({ramp({2, 2})}, {floats({2, 2}, {0, 2, 4, 6})}));
  EXPECT_TRUE(model.gives({ramp({1, 2})}, {floats({1, 2}, {0, 2})}));
  EXPECT_TRUE(model.gives({ramp({2, 1})}, {floats({2, 2}, {0, 1, 1, 2})}));
  EXPECT_TRUE(model.gives({floats({1, 1}, {3})}, {floats({1, 1}, {6})}));
}

// A list that starts with x, and to which trip i appends x * i and its negative.
std::string afterAppending(const std::string& rest) {
  return R"((float[2] x, int64 n) => (float y) <int64 last = {-1}> {
    start = SequenceConstruct(x)
    list = Loop(n, , start) <body = b (int64 i, bool c, float before) => (bool d, float after) {
      d = Identity(c)  f = Cast <to=1> (i)  p = Mul(x, f)  q = Neg(p)
      half = SequenceInsert(before, p)  after = SequenceInsert(half, q) }>
    )" + rest +
         "}";
}

TEST(GrowingLists, AreStackedJoinedIndexedAndMeasured) {
  const Tensors none = {floats({2}, {1, 2}), longs({}, {0})}, two = {floats({2}, {1, 2}), longs({}, {2})};
  TextModel stacked(afterAppending("y = ConcatFromSequence <axis=1, new_axis=1> (list)"));
  EXPECT_TRUE(stacked.gives(two, {floats({2, 5}, {1, 0, 0, 1, -1, 2, 0, 0, 2, -2})}));
  EXPECT_TRUE(stacked.gives(none, {floats({2, 1}, {1, 2})}));
  EXPECT_TRUE(
      TextModel(afterAppending("more = SequenceInsert(list, x)  y = ConcatFromSequence <axis=0> (more)"))
          .gives(two, {floats({12}, {1, 2, 0, 0, 0, 0, 1, 2, -1, -2, 1, 2})}));
  EXPECT_TRUE(TextModel(afterAppending("y = SequenceAt(list, last)")).gives(two, {floats({2}, {-1, -2})}));
  EXPECT_TRUE(TextModel(afterAppending("y = SequenceLength(list)")).gives(two, {longs({}, {5})}));
  EXPECT_THAT(TextModel(afterAppending("y = SequenceErase(list)")).refusal(), HasSubstr("must be known"));
}

TEST(GrowingLists, ComeOfUnbindingADynamicAxis) {
  TextModel model(R"((float[2,n] x, int64 i) => (float y) {
    list = SplitToSequence <axis=1, keepdims=0> (x)  y = SequenceAt(list, i) })");
  EXPECT_TRUE(model.gives({ramp({2, 3}), longs({}, {1})}, {floats({2}, {1, 4})}));
}

TEST(GrowingLists, ComeOfALoopOverTheUnevenPartsOfADynamicAxis) {
  TextModel model(
      R"((float[n] x) => (float y, float total, float sums) <int64 two = {2}, float zero = {0}, bool yes = {1}> {
    parts = SplitToSequence(x, two)  count = SequenceLength(parts)  empty = SequenceEmpty()
    list, total, sums = Loop(count, yes, empty, zero) <body = b (int64 i, bool c, float s, float t) => (bool c, float s2, float t2, float sum) {
      part = SequenceAt(parts, i)  sum = ReduceSum <keepdims=0> (part)  shifted = Add(part, sum)
      s2 = SequenceInsert(s, shifted)  t2 = Add(t, sum) }>
    y = ConcatFromSequence <axis=0> (list) })");
  EXPECT_TRUE(
      model.gives({ramp({5})}, {floats({5}, {1, 2, 7, 8, 8}), floats({}, {10}), floats({3}, {1, 5, 4})}));
  EXPECT_TRUE(model.gives({ramp({4})}, {floats({4}, {1, 2, 7, 8}), floats({}, {6}), floats({2}, {1, 5})}));
  EXPECT_TRUE(model.gives({ramp({2})}, {floats({2}, {1, 2}), floats({}, {1}), floats({1}, {1})}));
}

TEST(GrowingLists, GiveTheShorterLastPartOfASplitFromTheEnd) {
  TextModel model(R"((float[n] x, int64 i) => (float last, float other) <int64 two = {2}, int64 end = {-1}> {
    parts = SplitToSequence(x, two)  last = SequenceAt(parts, end)  other = SequenceAt(parts, i) })");
  EXPECT_TRUE(model.gives({ramp({5}), longs({}, {-2})}, {floats({1}, {4}), floats({2}, {2, 3})}));
}

TEST(DimNames, JoinOnlyTheSizesThatTheModelCompares) {
  TextModel model("(float[None,None] a, float[None,None] b) => (float y) { y = Concat <axis=1> (a, b) }");
  const Model imported = model.import();
  EXPECT_EQ(imported.graph.params[0]->shape()[0], imported.graph.params[1]->shape()[0]);
  EXPECT_TRUE(model.gives({ramp({1, 2}), ramp({1, 3})}, {floats({1, 5}, {0, 1, 0, 1, 2})}));
  model.options.inputShapes = {{"a", {4, 2}}};
  EXPECT_EQ(model.outputShape(), "[4, None + 2]");
}

TEST(Errata, AlignedCornersStayAlignedWhenTheLengthIsRoundedDown) {
  TextModel model(R"((float[n] x) => (float y) <float[1] half = {0.5}> {
    y = Resize <mode="linear", coordinate_transformation_mode="align_corners"> (x, , half) })");
  EXPECT_TRUE(model.gives({ramp({5})}, {floats({2}, {0, 4})}));
}

TEST(Errata, ACausalQuerySeesAStaticCacheUpToItsOwnPlaceOrNothing) {
  TextModel model(R"((float[1,1,2,1] q, float[1,1,4,1] k, float[1,1,4,1] v, int64[1] filled) => (float y) {
    y = Attention <is_causal=1> (q, k, v, , , , filled) })",
                  24);
  const auto inputs = [](int64_t filled) {
    return Tensors{floats({1, 1, 2, 1}, {0, 0}), ramp({1, 1, 4, 1}), floats({1, 1, 4, 1}, {2, 4, 9, 100}),
                   longs({1}, {filled})};
  };
  EXPECT_TRUE(model.gives(inputs(3), {floats({1, 1, 2, 1}, {3, 5})}));
  EXPECT_TRUE(model.gives(inputs(1), {floats({1, 1, 2, 1}, {0, 2})}));
}

}  // namespace
}  // namespace kiln::test
