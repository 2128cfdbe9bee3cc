// Models whose sizes are built from one another, layer after layer. The work must grow with the layers alone.
#include <gmock/gmock.h>

#include "lib/driver/compiler.h"
#include "lib/graph/text.h"
#include "lib/support/text.h"
#include "test/onnx/text_model.h"

namespace kiln::test {
namespace {

// `layer` makes t{1} from t{0}.
std::string chain(int layers, const std::string& inputs, const std::string& constants,
                  const std::string& layer) {
  std::string body;
  for (int i = 0; i < layers; ++i) body += fmt::format(fmt::runtime(layer), i, i + 1) + "\n";
  return fmt::format("({}) => (float t{}) <{}> {{ {} }}", inputs, layers, constants, body);
}

// Expressions are numbered as they are made, so this counts work without a clock.
int64_t expressionsToLower(const TextModel& model) {
  const auto count = [] { return makeVar("mark", DType::Index)->id; };
  const int64_t before = count();
  Compilation compilation({});
  compilation.start(model.import());
  compilation.runPasses();
  compilation.lower();
  return count() - before + std::ssize(toString(compilation.model.graph));
}

constexpr const char* kBounds =
    "int64[1] one = {1}, int64[1] back = {-1}, int64[1] zero = {0}, int64[1] far = {-5000}";

TEST(LongModels, CropsAddUp) {
  TextModel model(chain(100, "float[n] t0", kBounds, "t{1} = Slice(t{0}, one, back)"));
  EXPECT_EQ(model.outputShape(), "[max(n - 200, 0)]");
  EXPECT_TRUE(model.gives({ramp({202})}, {floats({2}, {100, 101})}));
  EXPECT_TRUE(model.gives({ramp({150})}, {floats({0}, {})}));
}

TEST(LongModels, CroppedResidualsKeepPlainSizes) {
  const std::string constants = std::string(kBounds) + ", int64[1] axis = {2}, float[1,1,3] w = {0,1,0}";
  TextModel model(chain(6, "float[1,1,n] t0", constants,
                        "s{0} = Slice(t{0}, one, back, axis) c{0} = Conv(t{0}, w) t{1} = Add(s{0}, c{0})"));
  EXPECT_EQ(model.outputShape(), "[1, 1, n - 12]");
  EXPECT_TRUE(model.gives({ramp({1, 1, 14})}, {floats({1, 1, 2}, {6 * 64, 7 * 64})}));
}

class Layers : public testing::TestWithParam<const char*> {};

TEST_P(Layers, CostInProportionToTheirNumber) {
  const auto cost = [](int layers) {
    return expressionsToLower(
        TextModel(chain(layers, "float[n] t0, float[m] other, int64[1] k", kBounds, GetParam())));
  };
  EXPECT_LT(cost(240), 5 * cost(60));
}

INSTANTIATE_TEST_SUITE_P(
    LongModels, Layers,
    testing::Values(
        "t{1} = Slice(t{0}, one, back)", "t{1} = Slice(t{0}, back, far, zero, back)",
        "t{1} = Slice(t{0}, k, back)", "a{0} = Slice(t{0}, far, back) t{1} = Slice(a{0}, one, k)",
        "a{0} = Slice(t{0}, one, back) t{1} = Add(a{0}, other)",
        "s{0} = Shape(t{0}) h{0} = Shape(other) e{0} = Sub(s{0}, h{0}) t{1} = Slice(t{0}, one, e{0})"));

TEST(LongModels, AnAbbreviatedSizeIsRightReadableAndSurvivesADump) {
  TextModel model(
      chain(20, "float[n] t0, float[m] other", kBounds,
            "s{0} = Shape(t{0}) h{0} = Shape(other) e{0} = Sub(s{0}, h{0}) t{1} = Slice(t{0}, one, e{0})"));
  EXPECT_THAT(model.outputShape(), testing::HasSubstr("f(n, m)"));
  EXPECT_LT(model.outputShape().size(), 100);
  EXPECT_TRUE(model.gives({ramp({62}), ramp({2})}, {floats({2}, {20, 21})}));
  const Model imported = model.import();
  const std::string text = GraphText(imported.graph).file(imported.outputNames, "import");
  EXPECT_EQ(toString(parseModel(text).model.graph), toString(imported.graph));
}

TEST(LongModels, AConcatOfManySizes) {
  const auto concatOf = [](int parts) {
    const Ints numbers = firstAxes(parts);
    return fmt::format("({}) => (float y) {{ y = Concat <axis=1> ({}) }}",
                       join(numbers, ", ", [](int64_t i) { return fmt::format("float[2,n{0}] x{0}", i); }),
                       join(numbers, ", ", [](int64_t i) { return fmt::format("x{}", i); }));
  };
  EXPECT_LT(expressionsToLower(TextModel(concatOf(400))), 5 * expressionsToLower(TextModel(concatOf(100))));
  Tensors parts;
  std::vector<double> row;
  for (int i = 0; i < 40; ++i) {
    parts.push_back(floats({2, i % 3}, std::vector<double>(i % 3 * size_t{2}, i)));
    row.insert(row.end(), i % 3, i);
  }
  EXPECT_TRUE(TextModel(concatOf(40)).gives(parts, {floats({2, std::ssize(row)}, joined(row, row))}));
}

}  // namespace
}  // namespace kiln::test
