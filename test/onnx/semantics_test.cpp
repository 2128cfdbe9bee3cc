// The corners of ONNX's ops that are easy to get wrong, with answers worked out from the specification.
#include <cmath>
#include <complex>
#include <numbers>

#include "lib/support/text.h"
#include "test/onnx/text_model.h"

namespace kiln::test {
namespace {

TEST(Integers, DivisionIsExactAndTruncatesWhetherFoldedOrNot) {
  const Tensor a = longs({3}, {9007199254740993, -7, 7});
  const Tensor b = longs({3}, {1, 2, -2});
  const std::string text = "(int64[3] a, int64[3] b) => (int64 y) { y = Div(a, b) }";
  const Tensors quotients = {longs({3}, {9007199254740993, -3, -3})};
  EXPECT_TRUE(TextModel(text).gives({a, b}, quotients));
  TextModel folded(text);
  folded.options.constants = {{"a", a}, {"b", b}};
  EXPECT_TRUE(folded.gives({}, quotients));
}

TEST(Integers, PowersAreExact) {
  TextModel model("(int64[4] a, int64[4] b) => (int64 y) { y = Pow(a, b) }");
  EXPECT_TRUE(model.gives({longs({4}, {3, -1, 5, 0}), longs({4}, {39, -3, -1, 0})},
                          {longs({4}, {4052555153018976267, -1, 0, 1})}));
}

TEST(Indices, CountFromTheEndOfTheirOwnAxis) {
  TextModel model(R"((float[2,3] x, int64[1,2] i, float[1] u) => (float a, float b, float c, float d) {
    a = Gather <axis=1> (x, i)  b = GatherElements <axis=1> (x, i)  c = GatherND(x, i)  d = ScatterND(x, i, u) })");
  EXPECT_TRUE(model.gives({ramp({2, 3}), longs({1, 2}, {-1, -2}), floats({1}, {9})},
                          {floats({2, 1, 2}, {2, 1, 5, 4}), floats({1, 2}, {2, 1}), floats({1}, {4}),
                           floats({2, 3}, {0, 1, 2, 3, 9, 5})}));
  EXPECT_TRUE(model.failsOn({ramp({2, 3}), longs({1, 2}, {0, 3}), floats({1}, {9})}, "out of range"));
}

TEST(Indices, ANegativeClassCountsBackFromTheDepth) {
  TextModel model(
      "(int64[2] i) => (float y) <int64 depth = {3}, float[2] v = {0, 1}> { y = OneHot(i, depth, v) }");
  EXPECT_TRUE(model.gives({longs({2}, {-1, 7})}, {floats({2, 3}, {0, 0, 1, 0, 0, 0})}));
}

TEST(Quantization, RoundsTiesToEvenBeforeTheZeroPoint) {
  for (const DType dtype : {DType::F32, DType::F16}) {
    TextModel model(
        fmt::format("({0}[5] x, {0} s) => (uint8 y) <uint8 z = {{1}}> {{ y = QuantizeLinear(x, s, z) }}",
                    dtype == DType::F32 ? "float" : "float16"));
    EXPECT_TRUE(
        model.gives({Tensor::ofDoubles(dtype, {5}, {1, 3, 5, 3.5, 900}), Tensor::ofDoubles(dtype, {}, {2})},
                    {Tensor::ofInts(DType::U8, {5}, {1, 3, 3, 3, 255})}));
  }
}

TEST(Reshape, AZeroCopiesADimUnlessAllowed) {
  EXPECT_TRUE(
      TextModel("() => (float y) <float[2,1,2] x = {0,1,2,3}, int64[2] s = {0,-1}> { y = Reshape(x, s) }")
          .gives({}, {ramp({2, 2})}));
  EXPECT_TRUE(
      TextModel("(float[2,0] x) => (float y) <int64[2] s = {0,2}> { y = Reshape <allowzero=1> (x, s) }")
          .gives({ramp({2, 0})}, {ramp({0, 2})}));
}

TEST(Slice, SteppingBackTowardsALaterEndIsEmpty) {
  TextModel model(
      "(float[5] x) => (float y) <int64[1] s = {1}, int64[1] e = {3}, int64[1] a = {0}, int64[1] d = {-1}> { "
      "y = Slice(x, s, e, a, d) }");
  EXPECT_TRUE(model.gives({ramp({5})}, {ramp({0})}));
}

TEST(Resize, NearestClampsAndBreaksTiesDownwards) {
  TextModel floors(
      R"((float[2] x) => (float y) <float[1] s = {2}> { y = Resize <nearest_mode="floor"> (x, , s) })");
  EXPECT_TRUE(floors.gives({ramp({2})}, {floats({4}, {0, 0, 0, 1})}));
  TextModel ties("(float[n] x) => (float y) <float[1] s = {1.5}> { y = Resize(x, , s) }");
  EXPECT_TRUE(ties.gives({ramp({4})}, {floats({6}, {0, 0, 1, 2, 2, 3})}));
}

TEST(Resize, ByAWholeFactorIsAView) {
  TextModel model(R"((float[1,h] x) => (float y) <float[2] s = {1,2}> { y = Upsample(x, s) })", 9);
  EXPECT_EQ(model.count("gather"), 0);
  EXPECT_TRUE(model.gives({ramp({1, 2})}, {floats({1, 4}, {0, 0, 1, 1})}));
}

TEST(Activations, TheSigmoidOfZeroIsExactlyOneHalf) {
  TextModel model("(double[2] x) => (double y) { s = Sigmoid(x) y = Round(s) }");
  EXPECT_TRUE(model.gives({Tensor::ofDoubles(DType::F64, {2}, {0, 1})},
                          {Tensor::ofDoubles(DType::F64, {2}, {0, 1})}));
}

TEST(Activations, KeepTheirDigitsNearZero) {
  for (const std::string op : {"Elu", "Asinh", "Atanh", "Sinh"}) {
    EXPECT_TRUE(TextModel("(float x) => (float y) { y = " + op + "(x) }")
                    .gives({floats({}, {-1e-7})}, {floats({}, {-1e-7})}))
        << op;
  }
}

TEST(Softmax, SpansAllLaterAxesBeforeOpset13) {
  const std::string text = "(float[1,2,2] x) => (float y) { y = Softmax <axis=1> (x) }";
  const Tensor zeros(DType::F32, {1, 2, 2});
  EXPECT_TRUE(TextModel(text, 11).gives({zeros}, {floats({1, 2, 2}, {0.25, 0.25, 0.25, 0.25})}));
  EXPECT_TRUE(TextModel(text, 13).gives({zeros}, {floats({1, 2, 2}, {0.5, 0.5, 0.5, 0.5})}));
}

TEST(Recurrent, AShortSequenceStopsAtItsOwnEndInBothDirections) {
  TextModel model(R"((float[t,2,1] x, int32[2] n) => (float y, float h) <float[2,1,1] w = {1,1}> {
    y, h = RNN <direction="bidirectional", activations=["Relu", "Relu"]> (x, w, w, , n) })");
  EXPECT_TRUE(model.gives(
      {floats({3, 2, 1}, {1, 10, 2, 20, 3, 30}), Tensor::ofInts(DType::I32, {2}, {3, 2})},
      {floats({3, 2, 2, 1}, {1, 10, 6, 30, 3, 30, 5, 20, 6, 0, 3, 0}), floats({2, 2, 1}, {6, 30, 6, 30})}));
}

TEST(Recurrent, AnEmptySequenceEndsInTheZeroState) {
  TextModel model(R"((float[1,2,1] x, int32[2] n) => (float h) <float[1,1,1] w = {1}> {
    y, h = RNN <activations=["Relu"]> (x, w, w, , n, x) })");
  EXPECT_TRUE(model.gives({floats({1, 2, 1}, {3, 4}), Tensor::ofInts(DType::I32, {2}, {0, 1})},
                          {floats({1, 2, 1}, {0, 8})}));
}

TEST(Dft, ALongTransformSplitsAndMatchesTheSum) {
  constexpr int64_t kLength = 1200;
  TextModel model("(float[1,1200,2] x) => (float y) { y = DFT(x) }");
  const Tensor x = noise({1, kLength, 2});
  const Tensor y(DType::F32, x.shape());
  for (int64_t k = 0; k < kLength; ++k) {
    std::complex<double> sum;
    for (int64_t j = 0; j < kLength; ++j) {
      sum += std::complex(x.getDouble(2 * j), x.getDouble(2 * j + 1)) *
             std::polar(1.0, -2 * std::numbers::pi * j * k / kLength);
    }
    y.as<std::complex<float>>()[k] = sum;
  }
  EXPECT_EQ(model.count("matmul"), 8);
  EXPECT_TRUE(model.gives({x}, {y}));
}

std::pair<double, double> meanAndVariance(const Tensor& x) {
  double sum = 0;
  double squares = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    sum += x.getDouble(i);
    squares += std::pow(x.getDouble(i), 2);
  }
  return {sum / x.size(), squares / x.size() - std::pow(sum / x.size(), 2)};
}

TEST(Random, DrawsFollowTheirDistributionsAndTheirSeeds) {
  TextModel model(R"((float[n] p) => (float u, float g, float b, float d, int32 m, float same, float other)
      <float[1,2] logits = {0, 1.0986123}, float ratio = {0.5}, int64 one = {1}> {
    u = RandomUniformLike <low=1.0, high=3.0, seed=1.0> (p)
    g = RandomNormal <mean=2.0, scale=3.0, shape=[40000]> ()
    b = Bernoulli(p)
    training = Cast <to=9> (one)
    d = Dropout(p, ratio, training)
    m = Multinomial <sample_size=40000> (logits)
    same = RandomUniform <low=1.0, high=3.0, seed=1.0, shape=[40000]> ()
    other = RandomUniformLike <low=1.0, high=3.0, seed=2.0> (p) })");
  model.options.repeatsDraws = true;
  const Tensor p = floats({40000}, std::vector(40000, 0.25));
  const Tensors y = model.compiled({p});
  const std::vector<std::pair<double, double>> moments = {
      {2, 1.0 / 3}, {2, 9}, {0.25, 0.1875}, {0.25, 0.0625}, {0.75, 0.1875}};
  for (size_t i = 0; i < moments.size(); ++i) {
    const auto [mean, variance] = moments[i];
    EXPECT_NEAR(meanAndVariance(y[i]).first, mean, 4 * std::sqrt(variance / 40000)) << i;
    EXPECT_NEAR(meanAndVariance(y[i]).second, variance, 0.03 * variance) << i;
  }
  EXPECT_EQ(y[0], y[5]);
  EXPECT_GT(relativeError(y[0], y[6]), 0.3);
  EXPECT_TRUE(model.gives({p}, y));
}

// A fused op must give what its definition in standard ops gives.
void expectSameAs(const std::string& fused, const std::string& expanded) {
  const auto text = [](const std::string& nodes) {
    return "(float[2,4,4] x, float[4,4,1] w, float[4] b) => (float y) <float half = {0.5}> {" + nodes + "}";
  };
  const Tensors inputs = {noise({2, 4, 4}, 1), noise({4, 4, 1}, 2), noise({4}, 3)};
  EXPECT_TRUE(TextModel(text(fused)).gives(inputs, TextModel(text(expanded)).reference(inputs))) << fused;
}

TEST(MicrosoftOps, MatchTheirExpansions) {
  expectSameAs("y = com.microsoft.Gelu(x)", "y = Gelu(x)");
  expectSameAs("y = com.microsoft.BiasGelu(x, b)", "s = Add(x, b) y = Gelu(s)");
  expectSameAs("y = com.microsoft.FastGelu(x, b)", R"(s = Add(x, b) y = Gelu <approximate="tanh"> (s))");
  expectSameAs("y = com.microsoft.QuickGelu <alpha=0.5> (x)",
               "s = Mul(x, half) g = Sigmoid(s) y = Mul(x, g)");
  expectSameAs("y = com.microsoft.SkipLayerNormalization <epsilon=0.1> (x, x, b, b, b)",
               "s = Sum(x, x, b) y = LayerNormalization <epsilon=0.1> (s, b, b)");
  expectSameAs("y = com.microsoft.FusedMatMul <alpha=0.5, transB=1> (x, x)",
               "t = Transpose <perm=[0,2,1]> (x) p = MatMul(x, t) y = Mul(p, half)");
  expectSameAs(
      R"(y = com.microsoft.FusedConv <activation="HardSigmoid", activation_params=[0.3, 0.4]> (x, w, b, x))",
      "c = Conv(x, w, b) s = Add(c, x) y = HardSigmoid <alpha=0.3, beta=0.4> (s)");
}

// `nodes` read the bytes q, or their real values r, and leave bytes in z.
std::string onBytes(const std::string& nodes) {
  return "s = Constant <value = float {0.0078125}> () o = Constant <value = uint8 {121}> () "
         "q = QuantizeLinear(x, s, o) r = DequantizeLinear(q, s, o) " +
         nodes + " y = Cast <to=1> (z)";
}

TEST(MicrosoftOps, OnBytesMatchTheFloatOpQuantized) {
  const auto expect = [](const std::string& fused, const std::string& real) {
    expectSameAs(onBytes("z = com.microsoft." + fused),
                 onBytes("f = " + real + " z = QuantizeLinear(f, s, o)"));
  };
  expect("QLinearAdd(q, s, o, q, s, o, s, o)", "Add(r, r)");
  expect("QLinearMul(q, s, o, q, s, o, s, o)", "Mul(r, r)");
  expect("QLinearSigmoid(q, s, o, s, o)", "Sigmoid(r)");
  expect("QLinearLeakyRelu <alpha=0.25> (q, s, o, s, o)", "LeakyRelu <alpha=0.25> (r)");
  expect("QLinearSoftmax <axis=1, opset=13> (q, s, o, s, o)", "Softmax <axis=1> (r)");
  expect("QLinearGlobalAveragePool(q, s, o, s, o)", "GlobalAveragePool(r)");
  expect("QLinearAveragePool <kernel_shape=[2]> (q, s, o, s, o)", "AveragePool <kernel_shape=[2]> (r)");
  expect("QLinearConcat <axis=2> (s, o, q, s, o, q, s, o)", "Concat <axis=2> (r, r)");
  expectSameAs(onBytes("m = Flatten(q) c = Constant <value = int32[2] {4096, -8192}> () "
                       "z = com.microsoft.QGemm <transB=1, alpha=0.125> (m, s, o, m, s, o, c, s, o)"),
               onBytes("m = Flatten(r) c = Constant <value = float[2] {0.25, -0.5}> () "
                       "f = Gemm <transB=1, alpha=0.125, beta=0.125> (m, m, c) z = QuantizeLinear(f, s, o)"));
}

TEST(Einsum, ContractsSeveralOperandsThroughMatrixProducts) {
  expectSameAs(R"(y = Einsum <equation="...ij,...kj,k->...i"> (x, x, b))",
               "t = Transpose <perm=[0,2,1]> (x) p = MatMul(x, t) y = MatMul(p, b)");
}

TEST(Gelu, KeepsTheDigitsOfItsTail) {
  TextModel model(R"((float[n] x) => (float y, float z) {
    y = Gelu(x)  z = Gelu <approximate="tanh"> (x) })");
  std::vector<double> points;
  for (int i = -48; i <= 96; ++i) points.push_back(i / 8.0);
  const Tensors results = model.compiled({floats({std::ssize(points)}, points)});
  for (int i = 0; i < std::ssize(points); ++i) {
    const double x = points[i], exact = x * std::erfc(-x / std::sqrt(2)) / 2;
    const double approximate = x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    const auto bound = [&](double y) { return std::min(3e-7 * std::abs(x), 3e-4 * std::abs(y)); };
    EXPECT_NEAR(results[0].getDouble(i), exact, bound(exact)) << x;
    EXPECT_NEAR(results[1].getDouble(i), approximate, bound(approximate)) << x;
  }
}

TEST(LogSoftmax, KeepsTheSmallLossOfAConfidentClass) {
  TextModel model("(float[2,3] x) => (float y) { y = LogSoftmax(x) }");
  const Tensor y = model.compiled({floats({2, 3}, {-18, 0, -18, 4, 4, -200})})[0];
  EXPECT_NEAR(y.getDouble(1) / (-2 * std::exp(-18)), 1, 1e-6);
  EXPECT_NEAR(y.getDouble(3), -std::log(2), 1e-7);
}

TEST(DynamicQuantizeLinear, GivesZerosAScaleOfOne) {
  TextModel model("(float[2] x) => (float scale) { y, scale, zero = DynamicQuantizeLinear(x) }");
  EXPECT_TRUE(model.gives({floats({2}, {0, 0})}, {floats({}, {1})}));
}

}  // namespace
}  // namespace kiln::test
