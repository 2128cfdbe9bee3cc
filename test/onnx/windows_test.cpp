// Convolutions, pools and what fuses with them, against sums written out from ONNX's definitions.
#include <cmath>

#include "lib/reference/strided.h"
#include "lib/support/text.h"
#include "test/onnx/text_model.h"

namespace kiln::test {
namespace {

struct ConvCase {
  std::string name, op, attributes;
  Ints input, weight, output;
  // What the attributes must amount to.
  Ints pads, strides, dilations;
};

Tensor directConv(const ConvCase& form, const Tensor& x, const Tensor& w) {
  const bool transposed = form.op == "ConvTranspose";
  // Tap t joins position p of the sparser tensor with p * stride + t * dilation - pad of the denser one.
  const Ints& sparse = transposed ? form.input : form.output;
  const Ints& dense = transposed ? form.output : form.input;
  Tensor y(DType::F32, form.output);
  Ints at(sparse.size(), 0);
  for (int64_t p = 0; p < elementCount(sparse); ++p, reference::advance(at, sparse)) {
    Ints tap(sparse.size(), 0);
    for (int64_t t = 0; t < w.size(); ++t, reference::advance(tap, form.weight)) {
      int64_t q = tap[1];
      bool inside = tap[0] == at[1];
      for (size_t axis = 2; axis < at.size() && inside; ++axis) {
        const int64_t position =
            at[axis] * form.strides[axis - 2] + tap[axis] * form.dilations[axis - 2] - form.pads[axis - 2];
        inside = position >= 0 && position < dense[axis];
        q = q * dense[axis] + position;
      }
      if (inside) y.as<float>()[transposed ? q : p] += x.as<float>()[transposed ? p : q] * w.as<float>()[t];
    }
  }
  return y;
}

class Convolution : public testing::TestWithParam<ConvCase> {};

TEST_P(Convolution, MatchesTheDirectSum) {
  const ConvCase& form = GetParam();
  TextModel model(fmt::format("(float[{}] x, float[{}] w) => (float y) {{ y = {} <{}> (x, w) }}",
                              join(form.input, ","), join(form.weight, ","), form.op, form.attributes));
  const Tensor x = noise(form.input, 1);
  model.options.constants["w"] = noise(form.weight, 2);
  EXPECT_TRUE(model.gives({x}, {directConv(form, x, model.options.constants["w"])}));
}

// clang-format off
INSTANTIATE_TEST_SUITE_P(Forms, Convolution, testing::ValuesIn(std::vector<ConvCase>{
    {"DepthOneOddSizes", "Conv", "pads=[1,1,1,1,1,1]",
     {1, 5, 1, 7, 9}, {7, 5, 3, 3, 3}, {1, 7, 1, 7, 9}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}},
    {"DepthStride", "Conv", "pads=[1,1,1,1,1,1], strides=[2,1,1]",
     {1, 8, 5, 6, 6}, {8, 8, 3, 3, 3}, {1, 8, 3, 6, 6}, {1, 1, 1}, {2, 1, 1}, {1, 1, 1}},
    {"FlatKernel", "Conv", "pads=[0,1,1,0,1,1]",
     {1, 8, 3, 6, 6}, {8, 8, 1, 3, 3}, {1, 8, 3, 6, 6}, {0, 1, 1}, {1, 1, 1}, {1, 1, 1}},
    {"UnequalPads", "Conv", "pads=[0,1,3,2,2,0]",
     {1, 4, 3, 7, 8}, {4, 4, 3, 5, 5}, {1, 4, 3, 6, 7}, {0, 1, 3}, {1, 1, 1}, {1, 1, 1}},
    {"Unpadded3x3", "Conv", "group=1", {1, 16, 9, 11}, {16, 16, 3, 3}, {1, 16, 7, 9}, {0, 0}, {1, 1}, {1, 1}},
    {"Unpadded5x5", "Conv", "group=1", {1, 16, 9, 11}, {16, 16, 5, 5}, {1, 16, 5, 7}, {0, 0}, {1, 1}, {1, 1}},
    {"SameUpperDilated", "Conv", R"(auto_pad="SAME_UPPER", dilations=[2,3])",
     {1, 3, 8, 8}, {4, 3, 3, 2}, {1, 4, 8, 8}, {2, 1}, {1, 1}, {2, 3}},
    {"SameLowerStrided", "Conv", R"(auto_pad="SAME_LOWER", strides=[2])",
     {1, 3, 8}, {4, 3, 3}, {1, 4, 4}, {1}, {2}, {1}},
    {"TransposedUpsample", "ConvTranspose", "strides=[2,2,2]",
     {1, 4, 2, 3, 3}, {4, 3, 2, 2, 2}, {1, 3, 4, 6, 6}, {0, 0, 0}, {2, 2, 2}, {1, 1, 1}},
    {"TransposedOutputPadding", "ConvTranspose", "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]",
     {1, 4, 3, 3}, {4, 3, 3, 3}, {1, 3, 6, 6}, {1, 1}, {2, 2}, {1, 1}},
    {"TransposedSameLower", "ConvTranspose", R"(strides=[2,2], auto_pad="SAME_LOWER")",
     {1, 4, 3, 3}, {4, 3, 3, 3}, {1, 3, 6, 6}, {1, 1}, {2, 2}, {1, 1}},
    {"TransposedSameUpper", "ConvTranspose", R"(strides=[2,2], auto_pad="SAME_UPPER")",
     {1, 4, 3, 3}, {4, 3, 3, 3}, {1, 3, 6, 6}, {0, 0}, {2, 2}, {1, 1}},
}), [](const auto& info) { return info.param.name; });
// clang-format on

// `c` is a conv whose result is `x` again, so that what follows it can be checked alone.
struct AfterConv : TextModel {
  AfterConv(int64_t channels, int64_t groups, const std::string& extraInputs, const std::string& nodes)
      : TextModel(fmt::format("(float[1,{0},8,8] x, float[{0},{1},3,3] w {2}) => (float y) {{"
                              "  c = Conv <pads=[1,1,1,1], group={3}> (x, w) {4} }}",
                              channels, channels / groups, extraInputs, groups, nodes)),
        x(noise({1, channels, 8, 8})) {
    const int64_t perGroup = channels / groups;
    Tensor& weight = options.constants["w"] = Tensor(DType::F32, {channels, perGroup, 3, 3});
    for (int64_t c = 0; c < channels; ++c) weight.setDouble((c * perGroup + c % perGroup) * 9 + 4, 1);
  }

  testing::AssertionResult givesEach(int64_t channels, const std::function<double(int64_t)>& element) {
    Tensor y(DType::F32, {1, channels, 8, 8});
    for (int64_t i = 0; i < y.size(); ++i) y.setDouble(i, element(i));
    return gives({x}, {y});
  }

  Tensor x;
};

TEST(AfterAConv, AFactorBroadcastsByItsShape) {
  for (const auto& [shape, period] :
       std::vector<std::pair<Ints, int64_t>>{{{8, 1, 1}, 64}, {{8}, 1}, {{1, 1, 8, 8}, 1}, {{1}, 1}}) {
    AfterConv model(8, 1, fmt::format(", float[{}] f", join(shape, ",")), "r = Relu(c) y = Mul(r, f)");
    const Tensor factor = model.options.constants["f"] = noise(shape, 3);
    EXPECT_TRUE(model.givesEach(8, [&](int64_t i) {
      return std::max(model.x.getDouble(i), 0.0) * factor.getDouble(i / period % factor.size());
    })) << join(shape, "x");
  }
}

TEST(AfterAConv, AConstantThatVariesByPixelIsNoBias) {
  AfterConv model(8, 2, ", float[1,8,8,8] b", "y = Add(c, b)");
  const Tensor addend = model.options.constants["b"] = noise({1, 8, 8, 8}, 3);
  EXPECT_TRUE(model.givesEach(8, [&](int64_t i) { return model.x.getDouble(i) + addend.getDouble(i); }));
}

TEST(AfterAConv, ASliceStepCountsSingleChannels) {
  AfterConv model(16, 1, "",
                  "one = Constant <value_ints=[1]> () two = Constant <value_ints=[2]> ()"
                  "end = Constant <value_ints=[99]> () y = Slice(c, one, end, one, two)");
  EXPECT_TRUE(
      model.givesEach(8, [&](int64_t i) { return model.x.getDouble((i / 64 * 2 + 1) * 64 + i % 64); }));
}

TEST(AfterAConv, LrnReachesFurtherForwardThanBack) {
  for (const auto& [channels, size] :
       std::vector<std::pair<int64_t, int64_t>>{{16, 2}, {16, 5}, {7, 4}, {7, 5}}) {
    AfterConv model(channels, 1, "", fmt::format("y = LRN <size={}, alpha=2.0> (c)", size));
    EXPECT_TRUE(model.givesEach(channels,
                                [&](int64_t i) {
                                  double squares = 0;
                                  for (int64_t j = i - (size - 1) / 2 * 64; j <= i + size / 2 * 64; j += 64) {
                                    if (j >= 0 && j < model.x.size())
                                      squares += std::pow(model.x.getDouble(j), 2);
                                  }
                                  return model.x.getDouble(i) / std::pow(1 + 2 * squares / size, 0.75);
                                }))
        << channels << " channels, size " << size;
  }
}

TEST(ConvInteger, IsExactPastFloat32) {
  TextModel model("(uint8[1,65,3,3] x, uint8[1,65,3,3] w) => (int32 y) { y = ConvInteger(x, w) }");
  const Tensor full = Tensor::ofInts(DType::U8, {1, 65, 3, 3}, Ints(585, 255));
  EXPECT_TRUE(
      model.gives({full, full}, {Tensor::ofInts(DType::I32, {1, 1, 1, 1}, {int64_t{585} * 255 * 255})}));
}

TEST(Pooling, CeilModeAveragesWhatAWindowCoversAtAnySize) {
  TextModel model(
      "(float[1,1,n] x) => (float y) { y = AveragePool <kernel_shape=[2], strides=[2], pads=[1,1], "
      "ceil_mode=1> (x) }");
  // At 3, a third window would start in the padding.
  EXPECT_TRUE(model.gives({floats({1, 1, 3}, {2, 4, 8})}, {floats({1, 1, 2}, {2, 6})}));
  EXPECT_TRUE(model.gives({floats({1, 1, 4}, {2, 4, 8, 3})}, {floats({1, 1, 3}, {2, 6, 3})}));
}

TEST(Pooling, AnOverhangIsNotPadding) {
  TextModel model(
      "(float[1,1,3] x) => (float y) {"
      "  y = AveragePool <kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1> (x) }");
  EXPECT_TRUE(model.gives({floats({1, 1, 3}, {2, 4, 8})}, {floats({1, 1, 2}, {3, 8})}));
}

TEST(Pooling, KeepsItsValueForItsOtherReaders) {
  TextModel model(R"((float[1,1,4] x) => (float p, float y) {
    p = MaxPool <kernel_shape=[2], strides=[2]> (x)  r = Relu(p)  y = Add(r, p) })");
  EXPECT_TRUE(model.gives({floats({1, 1, 4}, {-3, -2, 1, 5})},
                          {floats({1, 1, 2}, {-2, 5}), floats({1, 1, 2}, {-2, 10})}));
}

TEST(Pooling, ZerosFromAPadTakePartInTheMaximum) {
  TextModel model(R"((float[1,1,2] x) => (float y, float own) <int64[6] pads = {0,0,1,0,0,1}> {
    padded = Pad(x, pads)  y = MaxPool <kernel_shape=[2]> (padded)  own = MaxPool <kernel_shape=[2], pads=[1,1]> (x) })");
  EXPECT_TRUE(model.gives({floats({1, 1, 2}, {-3, -2})},
                          {floats({1, 1, 3}, {0, -2, 0}), floats({1, 1, 3}, {-3, -2, -2})}));
}

TEST(Pooling, UnpoolingRestoresAnOddSize) {
  TextModel model(R"((float[1,2,3] x) => (float y) {
    p, at = MaxPool <kernel_shape=[2], strides=[2]> (x)  s = Shape(x)
    y = MaxUnpool <kernel_shape=[2], strides=[2]> (p, at, s) })");
  EXPECT_TRUE(model.gives({ramp({1, 2, 3})}, {floats({1, 2, 3}, {0, 1, 0, 0, 4, 0})}));
}

TEST(Pooling, StoredIndicesCountInTheOutputShape) {
  TextModel model(R"((float[1,2,1] x) => (float y) <int64[1,2,1] at = {1, 4}, int64[3] s = {1, 2, 3}> {
    y = MaxUnpool <kernel_shape=[2], strides=[2]> (x, at, s) })");
  EXPECT_TRUE(model.gives({floats({1, 2, 1}, {7, 8})}, {floats({1, 2, 3}, {0, 7, 0, 0, 8, 0})}));
}

TEST(Pooling, RegionsTakeTheirMaximumAndAnEmptyOneGivesZero) {
  TextModel model(
      "(float[1,1,4,4] x, float[2,5] r) => (float y) { y = MaxRoiPool <pooled_shape=[2,1]> (x, r) }");
  EXPECT_TRUE(model.gives({ramp({1, 1, 4, 4}), floats({2, 5}, {0, 0, 0, 2, 3, 0, 9, 9, 9, 9})},
                          {floats({2, 1, 2, 1}, {6, 14, 0, 0})}));
}

}  // namespace
}  // namespace kiln::test
