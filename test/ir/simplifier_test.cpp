#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "lib/ir/loop_builder.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

// An expression beside its values on many assignments, worked out without the simplifier.
struct Sampled {
  Expr expr;
  std::vector<int64_t> values;
};

int64_t floorDivide(int64_t a, int64_t b) { return (a - (a % b + b) % b) / b; }

TEST(Simplifier, KeepsTheValueAndTheRangeOfRandomExpressions) {
  constexpr int kSamples = 24;
  std::mt19937 random(1);
  const auto below = [&](int64_t n) { return static_cast<int64_t>(random() % n); };
  for (int trial = 0; trial < 400; ++trial) {
    const Expr width = makeSymbol("width", {1, 12}, 4);
    const Expr height = makeSymbol("height", {1, INT32_MAX}, 4);
    std::vector<Sampled> leaves = {{width},
                                   {height},
                                   {makeCounter("x", width)},
                                   {makeCounter("y", height)},
                                   {makeCounter("c", 6)},
                                   {makeVar("free", DType::Index)},
                                   {laneIndex(4)}};
    for (int sample = 0; sample < kSamples; ++sample) {
      const int64_t w = 1 + below(12);
      const int64_t h = 1 + below(12);
      auto leaf = leaves.begin();
      for (const int64_t value : {w, h, below(w), below(h), below(6), below(41) - 20, below(4)})
        leaf++->values.push_back(value);
    }
    std::vector<Sampled> pool = leaves;
    for (int step = 0; step < 14; ++step) {
      const auto number = [&](int64_t n) { return Sampled{n, std::vector<int64_t>(kSamples, n)}; };
      const Sampled a = pool[pool.size() - 1 - below(std::min<int64_t>(std::ssize(pool), 7))];
      const Sampled b = below(2) == 0 ? pool[below(std::ssize(pool))] : number(below(17) - 4);
      const Sampled d = below(3) == 0 ? leaves[below(2)] : number(std::array{2, 3, 4, 6, 8, 12}[below(6)]);
      const auto combine = [&](Expr e, const Sampled& other, auto function) {
        Sampled result{e};
        for (int i = 0; i < kSamples; ++i) result.values.push_back(function(a.values[i], other.values[i]));
        return result;
      };
      Sampled next;
      switch (below(9)) {
        case 0:
        case 1: next = combine(a.expr + b.expr, b, std::plus()); break;
        case 2: next = combine(a.expr - b.expr, b, std::minus()); break;
        case 3: next = combine(a.expr * d.expr, d, std::multiplies()); break;
        case 4: next = combine(a.expr / d.expr, d, floorDivide); break;
        case 5:
          next = combine(a.expr % d.expr, d, [](int64_t x, int64_t y) { return x - floorDivide(x, y) * y; });
          break;
        case 6:
          next = combine(min(a.expr, b.expr), b, [](int64_t x, int64_t y) { return std::min(x, y); });
          break;
        case 7:
          next = combine(max(a.expr, b.expr), b, [](int64_t x, int64_t y) { return std::max(x, y); });
          break;
        default: next = combine(select(a.expr < b.expr, 1, 0), b, std::less());
      }
      for (int i = 0; i < kSamples; ++i) {
        const int64_t value = evaluate(
            next.expr, [&](Expr leaf) { return std::ranges::find(leaves, leaf, &Sampled::expr)->values[i]; });
        ASSERT_EQ(value, next.values[i]) << toString(next.expr) << " from " << toString(a.expr) << ", "
                                         << toString(b.expr) << ", " << toString(d.expr);
        ASSERT_TRUE(value >= next.expr->range.min && value <= next.expr->range.max) << toString(next.expr);
      }
      pool.push_back(next);
    }
  }
}

TEST(Simplifier, UndoesUnflatteningWithSymbolicSizes) {
  const Exprs extents = {makeSymbol("n", {0, INT32_MAX}, 1), makeSymbol("h", {0, INT32_MAX}, 9) / 2 + 1, 7};
  const Expr flat = makeCounter("i", product(extents));
  EXPECT_EQ(flatten(unflatten(flat, extents), extents), flat);
}

TEST(Simplifier, FindsThatLanesStayWithinARow) {
  const Expr vector = makeCounter("v", 100);
  const Expr position = vector * 8 + laneIndex(8);
  EXPECT_EQ(position / 64, vector / 8);
  EXPECT_EQ(position % 64, vector % 8 * 8 + laneIndex(8));
  EXPECT_EQ((position < 64)->lanes, 1);
  EXPECT_EQ(position < 800, Expr(true));
}

TEST(Simplifier, ComparesLanesWithoutDividingThem) {
  const Expr x = makeVar("free", DType::Index) + laneIndex(8);
  const Expr end = makeSymbol("end", {0, INT32_MAX}, 9);
  EXPECT_EQ(x / 3 < end, x < end * 3);
  for (int64_t value = -20; value < 20; ++value) {
    const auto holds = [&](Expr e) {
      return evaluate(e, [&](Expr leaf) { return leaf == end ? 2 : leaf->lanes > 1 ? 0 : value; }) != 0;
    };
    EXPECT_EQ(holds(x / 3 + 1 <= end), floorDivide(value, 3) + 1 <= 2) << value;
    EXPECT_EQ(holds(x / 3 + 4 >= end), floorDivide(value, 3) + 4 >= 2) << value;
  }
}

TEST(Simplifier, SeesThatTwoWaysOfHalvingAgree) {
  const Expr size = makeSymbol("size", {1, INT32_MAX}, 224);
  EXPECT_EQ(((size + 2 - 3) / 2 + 1 - 1) / 2 + 1, (size - 1) / 4 + 1);
  EXPECT_EQ(exactDiv(size * (size + 1) * 768, size * 64), 12 * size + 12);
}

TEST(Simplifier, TakesALeakyReluForAMaximumOnlyWhereThatIsExact) {
  const Expr x = makeVar("x", DType::F32);
  EXPECT_EQ(select(x < 0, x * 0.25, x), max(x * 0.25, x));
  for (const double slope : {-0.25, 0.0, 1.5}) EXPECT_EQ(select(x < 0, x * slope, x)->op, Op::Select);
  EXPECT_EQ(select(x < 1, x * 0.25, x)->op, Op::Select);
}

TEST(LoopVerifier, RefusesAVariableOutsideItsLoop) {
  const auto buffer = std::make_shared<BufferDecl>(BufferDecl{"out", DType::I32, Scope::Global, 4});
  LoopBuilder code;
  Expr escaped;
  code.loop("i", 4, [&](Expr i) { code.store(buffer, escaped = i, 1); });
  Function function{.buffers = {buffer},
                    .block = makeCounter("block", 1),
                    .thread = makeCounter("thread", 1),
                    .body = code.finish()};
  verify(function);
  function.body.emplace_back(stmt::Store{{buffer, escaped}, constant(DType::I32, 2)});
  EXPECT_THROW(verify(function), InternalError);
}

}  // namespace
}  // namespace kiln
