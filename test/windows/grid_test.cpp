// The ops that interpolate and flood a grid, and the taps of a scan's axis.
#include <fmt/core.h>

#include <cmath>

#include "lib/graph/grid_ops.h"
#include "lib/module/inputs.h"
#include "passes/graph/windows/taps.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

using namespace ops;

TEST(Resample, SumsTapsAlongEachAxisAndRepeatsTheEdges) {
  Case c;
  const Val x = c.input({3, c.symbol("height", 13), 21});
  const Val first = c.input(Tensor::ofDoubles(DType::I32, {11}, {-9, -1, 0, 2, 1, 5, 12, 19, 20, 40, 3}));
  for (const int axis : {0, 1, 2}) {
    c.output(resample(x, axis, first, c.input({2, 11})));
    c.output(resample(x, axis, first, c.input({c.symbol(fmt::format("taps{}", axis), 7), 11})) + 1);
  }
  EXPECT_TRUE(c.matches());
  EXPECT_TRUE(c.matches({.target = "opencl"}));
}

TEST(Sample, IsOneKernelThatReadsZerosOutsideAndPassesOnNans) {
  Case c;
  const Val x = c.input({2, 3, 4, c.symbol("height", 5), 6});
  Vals positions;
  for (int axis = 0; axis < 3; ++axis) positions.push_back(c.input({2, 1, 3, 2, 19}) * 3 + 2);
  const double odd[] = {NAN, INFINITY, -INFINITY, 1e30, -1, 1};
  for (size_t i = 0; i < std::size(odd); ++i) c.inputs[1 + i % 3].setDouble(7 * i, odd[i]);
  c.output(sample(x, positions) + 1);
  for (const char* target : {"cpu", "opencl"}) {
    EXPECT_TRUE(c.matches({.target = target}));
    EXPECT_EQ(c.impls.size(), 1);
  }
}

TEST(Flood, RunsFromTheEndsAndFromWetCellsToTheWalls) {
  Case c;
  c.output(flood(c.input(Tensor::ofDoubles(DType::U8, {11}, {1, 1, 0, 1, 1, 0, 1, 2, 1, 0, 1})), 0));
  const Val noise = c.input({7, 9, 19});
  const Val cells = cast(noise > -0.5, DType::U8) + cast(noise > 1.5, DType::U8);
  for (const int axis : {0, 1, 2}) c.output(flood(cells, axis));
  EXPECT_EQ(c.run()[0].toInts(), (Ints{2, 2, 0, 1, 1, 0, 2, 2, 2, 0, 2}));
  EXPECT_TRUE(c.matches());
  EXPECT_TRUE(c.matches({.target = "opencl"}));
}

// Away from the edges, where the source stops being a polynomial.
TEST(Taps, ASplineReproducesACubicAndALineALine) {
  constexpr int64_t kFrom = 40, kTo = 57;
  for (const int order : {1, 3}) {
    const auto polynomial = [&](double x) { return std::pow(x / 10 - 2, order); };
    std::vector<double> samples;
    for (int64_t i = 0; i < kFrom; ++i) samples.push_back(polynomial(static_cast<double>(i)));
    Case c;
    const Val x = c.input(Tensor::ofDoubles(DType::F32, {kFrom}, samples));
    c.output(Taps(c.g, kFrom, kTo, false, {.order = order}).apply(x, 0, 0, 0, kTo, std::identity()));
    const Tensor result = c.run()[0];
    for (int64_t i = 15; i < kTo - 15; ++i)
      EXPECT_NEAR(result.getDouble(i), polynomial((static_cast<double>(i) + 0.5) * kFrom / kTo - 0.5), 2e-6)
          << i;
  }
}

TEST(Taps, CountTheResultsThatAPartOfTheSourceSettles) {
  Graph graph;
  GraphBuilder g(graph);
  for (const auto& [from, to] : {std::pair{1, 9}, {9, 1}, {7, 7}, {12, 31}, {31, 12}, {10, 20}, {30, 10}}) {
    const Taps taps(g, from, to, false, {.order = 1});
    for (int64_t end = 0; end <= from; ++end) {
      int64_t settled = 0;
      for (int64_t i = 0; i < to; ++i) settled += taps.sourceOf(i, 1).value() < end;
      EXPECT_EQ(taps.countWithin(end).value(), settled) << from << " to " << to << ", until " << end;
    }
  }
}

}  // namespace
}  // namespace kiln::test
