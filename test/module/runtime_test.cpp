// The runtime inside a module, through its C interface.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/support/error.h"
#include "test/module/plans.h"

namespace kiln {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

auto refuses(const std::string& part) { return testing::ThrowsMessage<UserError>(HasSubstr(part)); }
Tensor rowsOf(int64_t rows, int64_t width = kWidth) { return seededTensor(DType::F32, {rows, width}, rows); }
Tensor scalar(int64_t value) { return Tensor::ofInts(DType::I64, {}, {value}); }

DLTensor viewOf(const Tensor& tensor) {
  return {tensor.bytes(),
          {kDLCPU, 0},
          tensor.rank(),
          {kDLFloat, 32, 1},
          const_cast<int64_t*>(tensor.shape().data())};
}

TEST(Runtime, RunsEveryBlockOnAnyNumberOfThreads) {
  const TestModule file(addBiasPlan());
  for (const int threads : {1, 2, 3, 9}) {
    Module module(file.path, {.threads = threads});
    for (int round = 0; round < 20; ++round) {
      for (const int64_t rows : {1, 0, 2, 8, 1000, 131}) {
        ASSERT_EQ(module.run({rowsOf(rows)})[0], expectedSums(rowsOf(rows)))
            << threads << " threads, " << rows;
      }
    }
  }
}

TEST(Runtime, ContextsAreIndependent) {
  const TestModule file(addBiasPlan());
  std::vector<std::jthread> users;
  for (int user = 0; user < 4; ++user) {
    users.emplace_back([&, x = rowsOf(100 + user)] {
      Module module(file.path, {.threads = 2});
      for (int round = 0; round < 30; ++round) ASSERT_EQ(module.run({x})[0], expectedSums(x));
    });
  }
}

TEST(Runtime, AForkedChildRunsAndLeaves) {
  const TestModule file(addBiasPlan());
  auto module = std::make_unique<Module>(file.path, KilnOptions{.threads = 3});
  module->run({rowsOf(50)});
  for (const bool childRuns : {true, false}) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      const bool isRight = !childRuns || module->run({rowsOf(50)})[0] == expectedSums(rowsOf(50));
      module.reset();
      _exit(isRight ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

TEST(Runtime, DescribesItsPorts) {
  const TestModule file(addBiasPlan());
  const Module module(file.path);
  KilnPort port{};
  ASSERT_EQ(module.api().describe_port(KILN_OUTPUT, 0, &port), KILN_OK);
  EXPECT_STREQ(port.name, "y */\"\n");
  EXPECT_THAT(std::vector(port.shape, port.shape + port.ndim), ElementsAre(-1, kWidth));
  KilnDim dim{};
  ASSERT_EQ(module.api().describe_dim(KILN_INPUT, 0, 0, &dim), KILN_OK);
  EXPECT_STREQ(dim.name, "rows");
  EXPECT_THAT((Ints{dim.min, dim.typical, dim.max}), ElementsAre(0, 3, 100000));
  EXPECT_EQ(module.api().describe_port(KILN_INPUT, 1, &port), KILN_INVALID_ARGUMENT);
}

TEST(Runtime, RefusesWrongShapes) {
  const TestModule file(addBiasPlan());
  Module module(file.path);
  EXPECT_THAT([&] { module.run({rowsOf(2, 4)}); },
              refuses("input 'x' has shape [2, 4], but the model expects [rows, 5] where axis 1 is 5"));
  EXPECT_THAT([&] { module.run({Tensor(DType::F32, {5})}); }, refuses("has shape [5]"));
  EXPECT_THAT([&] { module.run({rowsOf(100001)}); }, refuses("rows is from 0 to 100000"));
  EXPECT_THAT([&] { module.run({rowsOf(7)}); }, refuses("7 rows of 5 are unlucky"));
  EXPECT_EQ(module.run({rowsOf(2)})[0], expectedSums(rowsOf(2)));
}

TEST(Runtime, RefusesWrongTensors) {
  const TestModule file(addBiasPlan());
  Module module(file.path);
  const Tensor x = rowsOf(2), y = rowsOf(2), other = rowsOf(3);
  int64_t columnMajor[] = {1, 2}, dense[] = {kWidth, 1};
  const auto messageAfter = [&](const std::function<void(DLTensor&, DLTensor&)>& spoil) -> std::string {
    DLTensor input = viewOf(x), output = viewOf(y);
    spoil(input, output);
    return module.api().run(module.context(), &input, &output, nullptr) == KILN_OK
               ? "ok"
               : module.api().last_error(module.context());
  };
  EXPECT_EQ(messageAfter([&](auto& in, auto&) { in.strides = dense; }), "ok");
  EXPECT_THAT(messageAfter([&](auto& in, auto&) { in.strides = columnMajor; }), HasSubstr("strides [1, 2]"));
  EXPECT_THAT(messageAfter([](auto& in, auto&) { in.dtype.bits = 64; }),
              HasSubstr("is float64, but the model expects float32"));
  EXPECT_THAT(messageAfter([](auto& in, auto&) { in.byte_offset = 2; }), HasSubstr("not aligned"));
  EXPECT_THAT(messageAfter([](auto& in, auto&) { in.data = nullptr; }), HasSubstr("has no data"));
  EXPECT_THAT(messageAfter([](auto& in, auto&) { in.device.device_type = kDLCUDA; }),
              HasSubstr("cannot reach"));
  EXPECT_THAT(messageAfter([](auto& in, auto& out) { out.data = in.data, out.byte_offset = 36; }),
              HasSubstr("overlaps input 'x'"));
  EXPECT_THAT(messageAfter([&](auto&, auto& out) { out = viewOf(other); }),
              HasSubstr("these inputs give it [2, 5]"));
}

TEST(Runtime, LendsItsOwnMemoryButNotToAnInput) {
  const TestModule file(addBiasPlan());
  Module module(file.path);
  DLTensor output{};
  for (const Tensor& x : {rowsOf(2), rowsOf(90000)}) {
    const DLTensor input = viewOf(x);
    module.check(module.api().run(module.context(), &input, &output, nullptr));
    EXPECT_EQ(output.shape[0], x.shape()[0]);
    EXPECT_EQ(memcmp(output.data, expectedSums(x).bytes(), x.byteSize()), 0);
  }
  const DLTensor fedBack = output;
  EXPECT_THAT([&] { module.check(module.api().run(module.context(), &fedBack, &output, nullptr)); },
              refuses("overlaps"));
}

TEST(Runtime, MemoryStaysFlatAsShapesChange) {
  const TestModule file(addBiasPlan());
  Module module(file.path);
  module.run({rowsOf(500)});
  const int64_t bytes = module.activationBytes();
  EXPECT_GE(bytes, 500 * kWidth * 4);
  for (int64_t rows = 10; rows <= 500; rows += 10) module.run({rowsOf(rows)});
  EXPECT_EQ(module.activationBytes(), bytes);
}

TEST(Runtime, LoopsAndGrowsAnOutput) {
  const TestModule file(sequencePlan([](Expr i, Expr) { return i * i; }));
  Module module(file.path);
  EXPECT_TRUE(module.info().outputs[0].dependsOnData);
  EXPECT_THAT(module.run({scalar(-4)})[0].toInts(), ElementsAre(0, 1, 4, 9));
  EXPECT_THAT(module.run({scalar(0)})[0].shape(), ElementsAre(0));
  const Ints squares = module.run({scalar(3000)})[0].toInts();
  ASSERT_EQ(squares.size(), 3000);
  for (int64_t i = 0; i < 3000; ++i) ASSERT_EQ(squares[i], i * i);
}

TEST(Runtime, ArithmeticAgreesWithTheCompiler) {
  const auto formula = [](Expr i, Expr n) {
    const Expr x = i * 7 - 40;
    return 100 * (x / i + x % i + select((x < n && !eq(i, 2)) || n <= i + 1, min(x, n), max(x, i * 9)));
  };
  const TestModule file(sequencePlan(formula));
  const Ints values = Module(file.path).run({scalar(12)})[0].toInts();
  const Expr i = makeSymbol("i", {}, 1), n = makeSymbol("n", {}, 1);
  for (int64_t k = 0; k < 12; ++k)
    EXPECT_EQ(values.at(k), evaluate(formula(i, n), [&](Expr v) { return v == i ? k : 12; }));
}

TEST(Runtime, AnOverflowIsAnErrorOnlyWhereItIsUsed) {
  const TestModule file(
      sequencePlan([](Expr i, Expr n) { return select(n < 5, i, i * n * (int64_t{1} << 60)); }));
  Module module(file.path);
  EXPECT_THAT(module.run({scalar(4)})[0].toInts(), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT([&] { module.run({scalar(5)}); }, refuses("overflows"));
}

TEST(Runtime, ReportsAFaultAndRecovers) {
  const TestModule file(sequencePlan([](Expr i, Expr) { return i; }));
  Module module(file.path);
  EXPECT_THAT([&] { module.run({scalar(20)}); }, refuses("thirteen came up"));
  EXPECT_THAT(module.run({scalar(2)})[0].toInts(), ElementsAre(0, 1));
}

TEST(Runtime, ProfilesAndObservesEachOperation) {
  const TestModule file(addBiasPlan());
  Module module(file.path);
  Inference inference(module, {rowsOf(4)});
  const std::vector<KilnTiming> timings = inference.profile();
  EXPECT_EQ(timings.at(1).launches, 1);
  EXPECT_GE(timings[1].start_ns, timings[0].start_ns + timings[0].duration_ns);

  std::vector<Tensor> seen;
  inference.observe([&](int operation) { seen.push_back(module.readStorage(operation == 0 ? 3 : 2)); });
  ASSERT_EQ(seen.size(), 2);
  for (const int k : {0, 1})
    EXPECT_EQ(memcmp(seen[k].bytes(), expectedSums(rowsOf(4), k + 1).bytes(), 80), 0);
  EXPECT_THAT([&] { inference.observe([](int) { fail("enough"); }); }, refuses("enough"));
  EXPECT_THAT([&] { module.readStorage(3); }, refuses("only an observer"));
}

TEST(Runtime, RefusesACpuThatLacksAFeature) {
  Target target = makeTarget("cpu");
  target.cpu.features.emplace_back(target.cpu.isX86() ? "neon" : "avx2");
  const TestModule file(addBiasPlan(), {}, target);
  EXPECT_THAT([&] { Module module(file.path); }, refuses("this CPU lacks " + target.cpu.features.back()));
}

}  // namespace
}  // namespace kiln
