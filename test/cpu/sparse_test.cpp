#include "test/harness/pruned.h"
#include "test/harness/unguarded.h"

namespace kiln::test {
namespace {

using namespace ops;

TEST(CpuSparse, IsChosenForPrunedWeightsAndFusesItsEpilogue) {
  for (const auto& [rows, columns, keepOneIn] : {std::tuple(1, 16, 10), {4, 4, 20}, {32, 32, 8}, {1, 1, 0}}) {
    Case c;
    const Val x = c.input({2, c.symbol("m", 11), 200});
    c.output(max(
        matmul(tanh(x), c.g.constant(pruned({200, 250}, rows, columns, keepOneIn))) + c.weight({250}), 0));
    EXPECT_TRUE(c.matches());
    EXPECT_TRUE(c.matches(unguarded()));
    EXPECT_EQ(c.impls, std::vector<std::string>{"cpu.matmul.bsr"}) << rows << "x" << columns;
  }
}

TEST(CpuSparse, ServesAPointwiseConv) {
  Case c;
  c.output(convolve(c.input({2, 90, 5, 7}), c.g.constant(pruned({70, 90, 1, 1}, 16, 1, 10))));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("conv.bsr"), 1);
}

TEST(CpuSparse, IsPassedOverWhenZerosFormNoBlocks) {
  Case c;
  c.output(matmul(c.input({64, 128}), c.g.constant(pruned({128, 128}, 1, 1, 2))));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("bsr"), 0);
  EXPECT_TRUE(c.matches(forcing("bsr")));
}

}  // namespace
}  // namespace kiln::test
