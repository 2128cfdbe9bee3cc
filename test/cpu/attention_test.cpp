#include <cmath>

#include "test/harness/harness.h"

namespace kiln::test {
namespace {

using namespace ops;

Val scoresOf(Case& c, const Shape& heads, Expr queries, Expr keys, int64_t depth) {
  const Val query = c.input(joined(heads, {queries, depth}));
  Ints swapped = firstAxes(query.rank());
  std::swap(swapped.end()[-1], swapped.end()[-2]);
  return matmul(query, transpose(c.input(joined(heads, {keys, depth})), swapped)) * 0.25;
}

void expectFused(Case& c, Val scores, const Shape& values) {
  c.output(matmul(softmax(scores, {scores.rank() - 1}), c.input(values)));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("attention.fused"), 1);
  EXPECT_EQ(c.impls.size() - c.kernelsUsing("map"), 1);
}

TEST(CpuAttention, TakesAwkwardAndSymbolicSizes) {
  for (const auto& [queries, keys, depth, width] : std::vector<std::array<int64_t, 4>>{
           {1, 1, 1, 1}, {37, 45, 8, 8}, {3, 1300, 20, 70}, {400, 17, 64, 3}}) {
    for (const bool symbolic : {false, true}) {
      Case c;
      const Expr keyCount = symbolic ? c.symbol("keys", keys) : keys;
      expectFused(c, scoresOf(c, {2, 3}, symbolic ? c.symbol("queries", queries) : queries, keyCount, depth),
                  {2, 1, keyCount, width});
    }
  }
}

TEST(CpuAttention, AddsAWindowsBiasAndMaskAsItGoes) {
  Case c;
  const Val biased = scoresOf(c, {8, 3}, 27, 27, 8) + c.weight({1, 3, 27, 27});
  const Val masked = reshape(reshape(biased, {2, 4, 3, 27, 27}) + c.input({1, 4, 1, 27, 27}), biased.shape());
  expectFused(c, masked, {8, 3, 27, 8});
  EXPECT_LE(c.impls.size(), 2);
}

TEST(CpuAttention, PassesOverAWholeChunkOfHiddenKeys) {
  Case c;
  const Val mask = select(c.g.iota({1200}, 0) < 700, -INFINITY, c.g.scalar(DType::F32, 0));
  expectFused(c, scoresOf(c, {}, 5, 1200, 16) + mask, {1200, 16});
}

TEST(CpuRows, AcrossManyPlanesGoThroughScratch) {
  for (const bool symbolic : {false, true}) {
    Case c;
    const Val x = c.input({2, 118, 5, symbolic ? c.symbol("h", 11) : 11, 13}) * 3;
    c.output(softmax(x, {1}) + 1);
    c.output(softmax(x, {1}, true));
    c.output(argReduce(x, 1, Reducer::Max, false));
    c.output(normalize(x, {1}, 1e-5));
    EXPECT_TRUE(c.matches());
  }
}

}  // namespace
}  // namespace kiln::test
