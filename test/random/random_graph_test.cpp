// Seeded random graphs, compiled with everything on and compared with the reference evaluator, element by
// element. A seed also draws the data, any outliers in it, and whether the precision is fp32 or fp16.
// The seeds run from KILN_RANDOM_FIRST to below KILN_RANDOM_GRAPHS. KILN_RANDOM_TARGET sets the target, and
// KILN_RANDOM_ARCH its --arch.
#include "test/random/random_graph.h"

#include <cstdlib>

#include "lib/graph/text.h"
#include "lib/reference/evaluator.h"
#include "lib/support/text.h"

namespace kiln::test {
namespace {

/// An output of the module beside the reference's, where the outliers, if any, were NaN.
struct Comparison {
  const Tensor &actual, &expected;

  bool dependsOnOutlier(int64_t i) const { return std::isnan(expected.getDouble(i)); }
  std::string describe(int64_t i) const {
    return fmt::format("has {} at {}, not {}", actual.getDouble(i), i, expected.getDouble(i));
  }

  // Each returns what is wrong, or nothing.

  std::string ofIntegers(bool onlyWhereTrue) const {
    for (int64_t i = 0; i < actual.size(); ++i) {
      if (actual.getInt(i) != expected.getInt(i) && (!onlyWhereTrue || expected.getInt(i) != 0))
        return describe(i);
    }
    return "";
  }

  std::string ofSpreadNans() const {
    for (int64_t i = 0; i < actual.size(); ++i) {
      if (dependsOnOutlier(i) && !std::isnan(actual.getDouble(i))) return describe(i);
    }
    return "";
  }

  /// `leastScale` is for data whose results may all cancel.
  std::string ofOtherFloats(double bound, double leastScale) const {
    // The bound is on the root mean square of the errors, which single elements pass a few times over.
    constexpr double kPeakOverMean = 5;
    double count = 0, squares = 0, errors = 0;
    for (int64_t i = 0; i < actual.size(); ++i) {
      if (dependsOnOutlier(i)) continue;
      ++count;
      squares += std::pow(expected.getDouble(i), 2);
      errors += std::pow(actual.getDouble(i) - expected.getDouble(i), 2);
    }
    if (count == 0) return "";
    const double scale = std::max(std::sqrt(squares / count), leastScale);
    for (int64_t i = 0; i < actual.size(); ++i) {
      const double wanted = expected.getDouble(i),
                   allowed = kPeakOverMean * bound * (scale + std::abs(wanted));
      if (!dependsOnOutlier(i) && !(std::abs(actual.getDouble(i) - wanted) <= allowed)) return describe(i);
    }
    const double error = std::sqrt(errors / count);
    return error <= bound * scale ? "" : fmt::format("has error {:.3g}", error / scale);
  }
};

testing::AssertionResult matchesOnDrawnData(int seed, CompileOptions options) {
  RandomGraph graph(seed);
  Case& test = graph.test;
  std::mt19937 random(~static_cast<uint32_t>(seed));
  const bool isRounded = random() % 4 == 0;
  if (isRounded) options.precision = "fp16";
  const auto texture = random() % 2 == 0 ? Texture::Noise : static_cast<Texture>(1 + random() % 3);
  const Tensor clean = drawData(texture, test.inputs[0].shape(), random);
  const Ints places = random() % 2 == 0 ? drawPlaces(clean.shape(), random) : Ints{};
  const double outlier = drawOutlier(random);

  test.inputs[0] = withValueAt(clean, places, NAN);
  const std::vector<Tensor> expected = evaluate(test.model.graph, test.inputs);
  test.inputs[0] = withValueAt(clean, places, outlier);
  const std::vector<Tensor> actual = test.run(options);

  const double bound = isRounded ? errorBoundOf(Precision::Fp16) : kModelBound;
  const double leastScale = texture == Texture::Noise && places.empty() ? 0 : 0.1;
  for (size_t i = 0; i < actual.size(); ++i) {
    const Comparison output{actual[i], expected[i]};
    std::string fault;
    if (actual[i].shape() != expected[i].shape()) {
      fault = "has another shape";
    } else if (graph.exactOutputs.contains(i) || graph.tieOutputs.contains(i)) {
      fault = output.ofIntegers(graph.tieOutputs.contains(i));
    } else {
      fault = output.ofOtherFloats(bound, leastScale) + (std::isnan(outlier) ? output.ofSpreadNans() : "");
    }
    if (fault.empty()) continue;
    return testing::AssertionFailure()
           << fmt::format("output {} {}, in {} on texture {} with {} of {}, and kernels {}\n{}", i, fault,
                          isRounded ? "fp16" : "fp32", static_cast<int>(texture), places.size(), outlier,
                          join(test.impls, ", "), toString(test.model.graph));
  }
  return testing::AssertionSuccess();
}

constexpr int kShards = 4;

class RandomGraphs : public testing::TestWithParam<int> {};

TEST_P(RandomGraphs, MatchTheReference) {
  const char* count = std::getenv("KILN_RANDOM_GRAPHS");
  const char* first = std::getenv("KILN_RANDOM_FIRST");
  const char* target = std::getenv("KILN_RANDOM_TARGET");
  const char* arch = std::getenv("KILN_RANDOM_ARCH");
  const CompileOptions options{target != nullptr ? target : "cpu", arch != nullptr ? arch : ""};
  for (int seed = GetParam() + (first != nullptr ? std::atoi(first) : 0);
       seed < (count != nullptr ? std::atoi(count) : 200); seed += kShards) {
    try {
      EXPECT_TRUE(matchesOnDrawnData(seed, options)) << "seed " << seed;
    } catch (const std::exception& error) {
      ADD_FAILURE() << "seed " << seed << ": " << error.what();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, RandomGraphs, testing::Range(0, kShards));

}  // namespace
}  // namespace kiln::test
