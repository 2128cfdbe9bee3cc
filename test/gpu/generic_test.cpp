// The map and row emitters. A case has several outputs, since each module costs a second to compile.
#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;

struct Generic : OnGpu {};
INSTANTIATE_TEST_SUITE_P(Gpu, Generic, testing::Values("sm_80", "opencl"), nameOfTarget);

TEST_P(Generic, FloatMath) {
  Case c;
  for (const DType dtype : {DType::F32, DType::F64}) {
    const Val x = c.input({3, 100}, dtype), y = c.input({100}, dtype);
    c.output(exp(x) * tanh(y) + erf(x) - sin(x) / (cos(y) + 2) + atan(-x));
    c.output(pow(abs(x), y) + log(sqrt(abs(x))) + round(x * 9) + floor(y * 5) + ceil(x * 3) + (x * 7) % 2 +
             min(x, y));
  }
  EXPECT_TRUE(c.matches(options()));
}

TEST_P(Generic, IntegersWrapAndDivide) {
  Case c;
  for (const DType dtype : {DType::I8, DType::U8, DType::I16, DType::U16, DType::I32, DType::U64}) {
    const Val a = cast(c.input({2, 24}, DType::I16), dtype), b = cast(c.input({24}, DType::I8), dtype);
    c.output(a * a * b + a / b - a % b + (abs(a) ^ b) + elementwise(Op::Shr, {a, b & 7}) +
             elementwise(Op::Shl, {a, b}));
    c.output((a < b) | !eq(a & 3, 0));
  }
  EXPECT_TRUE(c.matches(options()));
}

TEST_P(Generic, NarrowTypesTravelPacked) {
  Case c;
  for (const DType dtype : {DType::F16, DType::BF16, DType::F8E4M3FN, DType::I4, DType::Bool}) {
    c.output(cast(c.input({5, 16}) * 7, dtype));
    c.output(cast(c.input({3, 6}, dtype), DType::F32));
  }
  EXPECT_TRUE(c.matches(options(), 0));
}

TEST_P(Generic, Movement) {
  Case c;
  const Expr n = c.symbol("n", 37);
  const Val x = c.input({2, n, 45});
  c.output(transpose(x, {2, 0, 1}));
  c.output(concat({x, pad(x, c.g.scalar(DType::F32, 2), {0, 1, 0}, {0, 2, 0})}, 1));
  c.output(slice(x, {1, n - 1, 3}, {1, -1, 2}, {1, n, 20}));
  c.output(take(x, c.input(Tensor::ofInts(DType::I64, {3}, {-1, 0, 7})), 2));
  EXPECT_TRUE(c.matches(options(), 0));
}

TEST_P(Generic, AnIndexOutOfRangeFailsTheRun) {
  Case c;
  c.output(take(c.input({4, 3}), c.input(Tensor::ofInts(DType::I64, {2}, {1, 4})), 0));
  EXPECT_THROW(c.run(options()), UserError);
}

TEST_P(Generic, PoolsAndProcedures) {
  Case c;
  const Val x = c.input({2, 7, 9, 12});
  c.output(pool(x, {{1, 1, 3, 3}, {1, 1, 2, 2}, {1, 1, 1, 1}, {0, 0, 1, 1}, {2, 7, 5, 6}}, Reducer::Max));
  c.output(
      x /
      pow(pool(x * x, {{1, 5, 1, 1}, {1, 1, 1, 1}, {1, 1, 1, 1}, {0, 2, 0, 0}, x.shape()}, Reducer::Sum) + 1,
          0.75));
  c.output(cumulate(x, 2, Reducer::Sum));
  c.output(argSort(x, 3, 5, true));
  EXPECT_TRUE(c.matches(options()));
}

TEST_P(Generic, RowsOfAnyLengthAndLayout) {
  Case c;
  for (const Ints& shape : {Ints{5, 3}, Ints{9, 77}, Ints{3, 768}, Ints{2, 9001}}) {
    const Val x = c.input(toShape(shape));
    c.output(softmax(x * 3, {1}));
    c.output(normalize(x, {0}, 1e-2));
    c.output(argReduce(x, 1, Reducer::Max, false));
  }
  const Val volume = c.input({2, 300, c.symbol("n", 13)});
  c.output(reduce(volume, {1}, Reducer::Min));
  c.output(normalize(volume, {1, 2}, 1e-5));
  c.output(reduce(volume > 0.999, {1}, Reducer::Max));
  c.output(reduce(c.input({3, 0}), {1}, Reducer::Sum));
  EXPECT_TRUE(c.matches(options()));
}

TEST_P(Generic, AFewLongRowsAreSplitAmongBlocks) {
  Case c;
  const Val rows = c.input({2, 40'001});
  c.output(softmax(rows * 3, {1}));
  c.output(argReduce(rows, 1, Reducer::Min, true));
  c.output(normalize(c.input({20'000, 3}), {0}, 1e-5));
  EXPECT_TRUE(c.matches(options()));
  const TemporaryFolder folder;
  const Plan plan = compile({clone(c.model.graph), c.model.outputNames}, options(), folder.file("case.so"));
  walk(plan.steps, [](const Step& step) {
    if (const auto* launch = std::get_if<step::Launch>(&step)) EXPECT_GE(typicalValue(launch->blocks), 16);
  });
}

}  // namespace
}  // namespace kiln::test
