// What is the evaluator's own. ONNX's conformance data checks the ops' values.
#include "lib/reference/evaluator.h"

#include <gtest/gtest.h>

#include "lib/graph/ops.h"
#include "lib/support/error.h"

namespace kiln {
namespace {

using namespace ops;  // NOLINT(google-build-using-namespace)

class Evaluator : public testing::Test {
 protected:
  Tensor run(Val result, const std::vector<Tensor>& inputs = {}, const EvaluateOptions& options = {}) {
    graph.results = {result.value()};
    return evaluate(graph, inputs, options)[0];
  }
  Val ints(DType dtype, const Ints& values) {
    return g.constant(Tensor::ofInts(dtype, {std::ssize(values)}, values));
  }

  Graph graph;
  GraphBuilder g{graph};
};

TEST_F(Evaluator, WideRoundsOnlyAtANarrowingCast) {
  const Val sum = g.scalar(DType::F32, 1) + 0x1p-30;
  EXPECT_EQ(run(sum), Tensor::ofDoubles(DType::F64, {}, {1 + 0x1p-30}));
  EXPECT_EQ(run(sum, {}, {.wide = false}), Tensor::ofDoubles(DType::F32, {}, {1}));
  EXPECT_EQ(run(cast(sum, DType::F16)), Tensor::ofDoubles(DType::F64, {}, {1}));
  EXPECT_EQ(run(cast(g.scalar(DType::F16, 1) + 0x1p-14, DType::F32)).getDouble(0), 1 + 0x1p-14);
}

TEST_F(Evaluator, IntegersWrapAndNeverTrap) {
  EXPECT_EQ(run(ints(DType::I8, {127, -128}) + 1).toInts(), (Ints{-128, -127}));
  EXPECT_EQ(run(ints(DType::I64, {INT64_MIN, 5}) / ints(DType::I64, {-1, 0})).toInts(), (Ints{INT64_MIN, 0}));
  EXPECT_EQ(run(binary(Op::Shr, ints(DType::I16, {-8, 8}), 16)).toInts(), (Ints{-1, 0}));
  EXPECT_EQ(run(ints(DType::U64, {-1, 1}) > 2).toInts(), (Ints{1, 0}));
}

TEST_F(Evaluator, BindsSymbolsAndChecksInputsAndGuards) {
  const Expr n = makeSymbol("n", {1, 8}, 1);
  const Val a = g.param({DType::F32, {n}}, "a");
  const Val pairs = reshape(a + g.param({DType::F32, {n}}, "b"), {n / 2, 2});
  const auto sized = [&](int64_t first, int64_t second) {
    return run(pairs, {{DType::F32, {first}}, {DType::F32, {second}}});
  };
  EXPECT_EQ(sized(6, 6).shape(), (Ints{3, 2}));
  EXPECT_THROW(sized(6, 4), UserError);
  EXPECT_THROW(sized(10, 10), UserError);
  EXPECT_THROW(sized(3, 3), UserError);
}

TEST_F(Evaluator, ShowsEachValueToTheObserver) {
  const Val middle = -ints(DType::I32, {4});
  std::map<const Value*, int64_t> seen;
  run(middle * middle, {},
      {.observer = [&](const Value& value, const Tensor& x) { seen[&value] = x.getInt(0); }});
  EXPECT_EQ(seen.size(), 3);
  EXPECT_EQ(seen[middle.value()], -4);
}

TEST_F(Evaluator, ReshapesAndCopiesShareStorage) {
  const Tensor data(DType::F32, {2, 3});
  const Val x = g.constant(data);
  EXPECT_EQ(evaluateNode(*reshape(x, {6})->producer, {data})[0].bytes(), data.bytes());
  EXPECT_EQ(evaluateNode(*copy(x, {1, 0})->producer, {data})[0].bytes(), data.bytes());
}

TEST_F(Evaluator, AWalkSplitAmongThreadsCoversEveryElement) {
  const Val x = reshape(g.iota({int64_t{7} * 331 * 129}, 0), {7, 331, 129});
  const Tensor y = run(transpose(x, {2, 0, 1}));
  for (int64_t i = 0; i < y.size(); ++i) ASSERT_EQ(y.getInt(i), i % 2317 * 129 + i / 2317) << i;
}

}  // namespace
}  // namespace kiln
