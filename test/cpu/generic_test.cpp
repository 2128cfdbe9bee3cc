// Matrix products, the generic emitters, and other processors than this one.
#include <cmath>

#include "lib/driver/compiler.h"
#include "lib/module/module.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/temporary_folder.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

using namespace ops;

TEST(CpuMatmul, IsRightForAwkwardSizes) {
  for (const auto& [m, k, n] : {std::tuple(1, 700, 90), {49, 1030, 17}, {200, 5, 1}, {7, 64, 300}}) {
    Case c;
    const Val x = c.input({2, c.symbol("m", m), k});
    c.output(matmul(x, c.weight({k, n})) + c.weight({n}));
    c.output(matmul(c.input({m, k}) * 2, transpose(c.input({3, n, k}), {0, 2, 1})));
    c.output(matmul(transpose(x, {0, 2, 1}), x));
    EXPECT_TRUE(c.matches());
    EXPECT_EQ(c.kernelsUsing("matmul.packed"), 3);
  }
}

TEST(CpuMatmul, GivesZerosForAnEmptySum) {
  Case c;
  const Expr k = c.symbol("k", 0);
  c.output(matmul(c.input({5, k}), c.input({k, 20})) + 1);
  EXPECT_TRUE(c.matches());
}

TEST(CpuTranspositions, AreExactForWholeAndCutSquares) {
  for (const auto& [channels, width] : {std::pair(32, 16), {9, 5}, {3, 21}, {70, 37}}) {
    Case c;
    const Val fixed = c.input({2, channels, 9, width});
    const Val symbolic = c.input({c.symbol("n", 2), c.symbol("c", channels), 9, c.symbol("w", width)});
    for (const Val x : {fixed, symbolic}) {
      for (const Ints& order : {Ints{0, 2, 3, 1}, {0, 3, 1, 2}, {1, 2, 3, 0}, {3, 2, 0, 1}, {0, 1, 3, 2}})
        c.output(transpose(x, order));
      c.output(transpose(cast(max(x, c.input({1, x.dim(1), 1, 1})), DType::F16), {0, 2, 3, 1}));
    }
    EXPECT_TRUE(c.matches({}, 0));
  }
}

TEST(CpuTranspositions, FollowAConvThatWouldScatterOverManyPages) {
  for (const auto& [size, copies] : {std::pair(12, 2), {6, 1}}) {
    Case c;
    c.output(convolve(c.input({1, 16, size, size, size}), c.weight({20, 16, 3, 3, 3})));
    EXPECT_TRUE(c.matches(forcing("winograd")));
    EXPECT_EQ(c.kernelsUsing("generic.map"), copies);
  }
}

TEST(CpuRows, AreRightAlongEveryChoiceOfAxes) {
  for (const Ints& axes : {Ints{0}, {1}, {2}, {0, 2}, {1, 2}}) {
    Case c;
    const Val x = c.input({3, 45, c.symbol("n", 37)});
    for (const Val y : {softmax(x * 9, axes), softmax(x, axes, true), normalize(x + 50, axes, 1e-5) * x,
                        reduce(x, axes, Reducer::Max), argReduce(round(x * 3), axes[0], Reducer::Min, true),
                        reduce(x > 0.9, axes, Reducer::Max)}) {
      c.output(y);
    }
    EXPECT_TRUE(c.matches({}, kModelBound));
  }
}

TEST(CpuRows, SumMillionsAccurately) {
  Case c;
  c.output(reduce(abs(c.input({3000000, 2})), {0}, Reducer::Sum));
  EXPECT_TRUE(c.matches());
}

TEST(CpuGather, FailsTheRunOnAnIndexOutOfRange) {
  Case c;
  c.output(take(c.input({4, 9}), c.input(Tensor::ofInts(DType::I64, {3}, {0, -4, 1LL << 40})), 0));
  EXPECT_THROW(c.run(), UserError);
}

Tensor probes(DType dtype) {
  std::vector<double> values = {0,   -0.0, INFINITY, -INFINITY, NAN,  1,    -1,  2,   -3,
                                0.5, 2.5,  1e-40,    1e-310,    88.7, -100, 709, -740};
  for (double size = 1e-6; size < 1e6; size *= 1.037) values.insert(values.end(), {size, -size});
  for (double size = 1e6; size < 1e308; size *= 3.1) values.insert(values.end(), {size, -size});
  values.push_back(0x1.6ac5b262ca1ffp849);  // No F64 lies nearer to a multiple of pi / 2.
  return Tensor::ofDoubles(dtype, {std::ssize(values)}, values);
}

// Element by element, since a norm would let the largest results hide the rest.
TEST(CpuMath, IsWithinAFewUnitsInTheLastPlace) {
  // glibc's own cosine of a double is 8 units off at the last probe.
  using Function = long double (*)(long double);
  const std::pair<Op, Function> functions[] = {
      {Op::Exp, std::exp},   {Op::Log, std::log},        {Op::Sin, std::sin}, {Op::Cos, std::cos},
      {Op::Atan, std::atan}, {Op::Tanh, std::tanh},      {Op::Erf, std::erf}, {Op::Floor, std::floor},
      {Op::Ceil, std::ceil}, {Op::Round, std::nearbyint}};
  for (const auto& [dtype, unit, tiny] :
       {std::tuple(DType::F32, 0x1p-23, 0x1p-149), {DType::F64, 0x1p-52, 0x1p-1074}}) {
    for (const char* arch : {"", "x86-64"}) {
      Case c;
      const Val x = c.input(probes(dtype));
      for (const auto& function : functions) c.output(elementwise(function.first, {x}));
      const std::vector<Tensor> results = c.run({.arch = arch});
      for (size_t f = 0; f < results.size(); ++f) {
        for (int64_t i = 0; i < results[f].size(); ++i) {
          const auto exact = static_cast<double>(functions[f].second(c.inputs[0].getDouble(i)));
          const double expected = Tensor::ofDoubles(dtype, {}, {exact}).getDouble(0);
          const double actual = results[f].getDouble(i);
          const bool agree = actual == expected || (std::isnan(actual) && std::isnan(expected)) ||
                             std::fabs(actual - expected) <= 4 * unit * std::fabs(expected) + tiny;
          ASSERT_TRUE(agree) << fmt::format("{}({}) is {}, not {}", nameOf(functions[f].first),
                                            c.inputs[0].getDouble(i), actual, expected);
        }
      }
    }
  }
}

TEST(CpuMath, PowersAndRemaindersFollowC) {
  const std::vector<double> values = {0, -0.0, INFINITY, -INFINITY, NAN,   1,    -1,
                                      2, -3,   0.5,      -7.25,     1e-40, 3e37, 10};
  const int64_t count = std::ssize(values);
  Case c;
  const Val x = c.input(Tensor::ofDoubles(DType::F32, {count, 1}, values));
  const Val y = c.input(Tensor::ofDoubles(DType::F32, {count}, values));
  c.output(pow(x, y));
  c.output(x % y);
  const std::vector<Tensor> results = c.run();
  for (int64_t i = 0; i < count * count; ++i) {
    const double a = c.inputs[0].getDouble(i / count);
    const double b = c.inputs[1].getDouble(i % count);
    for (const auto& [actual, exact] :
         {std::pair(results[0].getDouble(i), std::pow(a, b)), {results[1].getDouble(i), std::fmod(a, b)}}) {
      ASSERT_TRUE(std::isnan(exact) ? std::isnan(actual) : actual == static_cast<float>(exact))
          << a << ", " << b << ": " << actual;
    }
  }
}

TEST(CpuCasts, RoundAsTheReferenceDoes) {
  for (const DType from : {DType::F32, DType::F64}) {
    Case c;
    const Val x = c.input(probes(from));
    for (int to = 0; to < static_cast<int>(DType::Index); ++to) {
      for (const bool saturate : {false, true})
        c.output(cast(cast(x, static_cast<DType>(to), saturate), DType::F64));
    }
    EXPECT_TRUE(c.matches({}, 0));
    EXPECT_TRUE(c.matches({.arch = "x86-64"}, 0));
  }
}

void buildSmallNetwork(Case& c) {
  Val x = max(convolve(c.input({1, 3, 6, 14, 14}), c.weight({20, 3, 3, 3, 3}), {.strides = {1, 2, 2}}), 0);
  x = convolve(normalize(x, {2, 3, 4}, 1e-5), c.weight({40, 20, 3, 3, 3}));
  x = convolve(erf(x), c.weight({40, 1, 3, 3, 3}), {.groups = 40});
  c.output(softmax(matmul(reshape(mean(x, {2, 3, 4}), {1, 40}), c.weight({40, 10})), {1}));
}

TEST(CpuArchitectures, NarrowerVectorsAreRight) {
  Case c;
  buildSmallNetwork(c);
  EXPECT_TRUE(c.matches({.arch = "x86-64"}));
}

TEST(CpuThreads, AnyNumberGivesTheSameBits) {
  Case c;
  buildSmallNetwork(c);
  const Val x = c.input({c.symbol("n", 3), 24, c.symbol("h", 29), 31});
  c.output(convolve(convolve(x, c.weight({50, 24, 3, 3})), c.weight({200, 50, 3, 3}), {.strides = {2, 2}}));
  c.output(matmul(c.input({5, 300}), c.weight({300, 700})));
  ASSERT_TRUE(c.matches());
  const TemporaryFolder folder;
  compile(std::move(c.model), {}, folder.file("m.so"));
  const std::vector<Tensor> alone = Module(folder.file("m.so"), {.threads = 1}).run(c.inputs);
  for (const int threads : {2, 3, 7, 64}) {
    EXPECT_TRUE(Module(folder.file("m.so"), {.threads = threads}).run(c.inputs) == alone) << threads;
  }
}

TEST(CpuArchitectures, TheSameModelGivesTheSameBytes) {
  Case c;
  buildSmallNetwork(c);
  const TemporaryFolder folder;
  for (const char* arch : {"x86-64-v3", "skylake-avx512", "neoverse-n1"}) {
    for (const char* name : {"a.so", "b.so"})
      compile({clone(c.model.graph), c.model.outputNames}, {.arch = arch}, folder.file(name));
    EXPECT_TRUE(readFile(folder.file("a.so")) == readFile(folder.file("b.so"))) << arch;
  }
}

}  // namespace
}  // namespace kiln::test
