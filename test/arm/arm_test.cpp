// Code for AArch64 and for the Cortex-M7, run under QEMU. KILN_ARM_CASE names another ONNX test folder.
#include <gmock/gmock.h>

#include <cstdlib>

#include "lib/driver/compiler.h"
#include "lib/graph/integer_ops.h"
#include "lib/module/tensor_files.h"
#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"
#include "test/harness/emulator.h"
#include "test/harness/quantized.h"
#include "test/harness/rounded.h"

namespace kiln::test {
namespace {

using namespace ops;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Emulated : public testing::Test {
 protected:
  explicit Emulated(CompileOptions options)
      : options(std::move(options)), cpu(makeTarget(this->options.target, this->options.arch).cpu) {}

  void SetUp() override {
    if (const std::string obstacle = emulatorObstacle(cpu); !obstacle.empty()) GTEST_SKIP() << obstacle;
  }

  CompileOptions with(const std::string& impl) const {
    CompileOptions forced = options;
    forced.selection.forced = {impl};
    return forced;
  }

  const std::string source = std::getenv("KILN_SOURCE_DIR");
  const CompileOptions options;
  const CpuSpec cpu;
  const TemporaryFolder folder;
};

struct Processor {
  const char* name;
  const char* target;
  const char* arch;
  const char* instruction;
};

class Arm : public Emulated, public testing::WithParamInterface<Processor> {
 protected:
  Arm() : Emulated({.target = GetParam().target, .arch = GetParam().arch}) {}
};

INSTANTIATE_TEST_SUITE_P(, Arm,
                         testing::Values(Processor{"NeoverseN1", "cpu", "neoverse-n1", "i8x4"},
                                         Processor{"NeoverseV1", "cpu", "neoverse-v1", "i8x"},
                                         Processor{"CortexA72", "cpu", "cortex-a72", "i16"},
                                         Processor{"CortexM7", "cortex-m7", "", "i8x4"}),
                         [](const auto& info) { return info.param.name; });

TEST_P(Arm, IntegerKernelsAreExact) {
  expectExactConvs(with("direct"), std::string("direct.int8.") + GetParam().instruction);
  expectExactDepthwiseConvs(with("depthwise"), "depthwise.int8");
  expectExactMatmuls(options, std::string("packed.int8.") + GetParam().instruction);
}

TEST_P(Arm, FloatSchedulesAreRight) {
  Case c;
  const Val x = c.input({1, 12, 7, 9});
  c.output(convolve(x, c.weight({10, 12, 3, 3}), {.strides = {2, 2}}));
  c.output(convolve(x, c.weight({12, 1, 3, 3}), {.groups = 12}));
  c.output(convTranspose(x, c.weight({12, 5, 2, 2}), {{2, 2}, {2, 2}, {1, 1}, {0, 0}, {14, 18}}));
  c.output(softmax(matmul(c.input({5, 1100}), c.weight({1100, 7})) * 0.1, {1}));
  c.output(matmul(x, c.input({12, 9, 4})));
  EXPECT_TRUE(c.matches(options));
  EXPECT_EQ(c.kernelsUsing("cpu.conv."), 3);
  EXPECT_EQ(c.kernelsUsing("cpu.matmul."), 2);
}

TEST_P(Arm, TheDemoNetworkIsRight) {
  const char* other = std::getenv("KILN_ARM_CASE");
  const std::string model = other != nullptr ? other : source + "/models/demo3d";
  const Plan plan = compile(importModel(model + "/model.onnx"), options, folder.file("model.a"));
  const EmulatedRun run = emulate(plan, cpu, folder, {readTensorFile(model + "/test_data_set_0/input_0.pb")});
  EXPECT_LT(relativeError(run.outputs[0], readTensorFile(model + "/test_data_set_0/output_0.pb")),
            kModelBound);
}

struct AArch64 : Emulated {
  AArch64() : Emulated({.arch = "aarch64"}) {}
};

TEST_F(AArch64, WinogradIsRightOnFloatsAndExactOnBytes) {
  Case c;
  c.output(convolve(c.input({1, 10, 4, 7, 9}), c.weight({9, 10, 3, 3, 3})));
  c.output(convolve(centered(c.input({1, 10, 7, 9}, DType::U8), c.input({}, DType::U8)),
                    cast(c.weight({9, 10, 3, 3}, DType::I8), DType::I32)));
  EXPECT_TRUE(c.matches(with("winograd")));
  EXPECT_EQ(c.kernelsUsing("winograd"), 2);
}

struct NeoverseV1 : Emulated {
  NeoverseV1() : Emulated({.arch = "neoverse-v1"}) {}
};

TEST_F(NeoverseV1, RoundedProductsAreWithinTheirBounds) {
  expectRoundedProducts({.arch = options.arch, .precision = "fp16"}, "int16.i16");
  expectRoundedProducts({.arch = options.arch, .precision = "fp16"}, "fp16.f16");
  expectRoundedProducts({.arch = options.arch, .precision = "bf16"}, "bf16.bf16x4x2");
}

struct CortexM7 : Emulated {
  CortexM7() : Emulated({.target = "cortex-m7"}) {}
};

TEST_F(CortexM7, TheExampleFirmwareGivesTheHostsAnswerInHalfTheInstructions) {
  Case c;
  addQuantizedNetwork(c);
  const Tensor expected = c.run()[0];
  const auto instructions = [&](const CompileOptions& how) {
    const Plan plan = compile({clone(c.model.graph), c.model.outputNames}, how, folder.file("model.a"));
    const EmulatedRun run = emulate(plan, cpu, folder, c.inputs, source + "/tools/example/cortex-m7/main.c");
    EXPECT_EQ(run.outputs[0], expected);
    fmt::print("{}", run.printed);
    return std::stoll(run.printed);
  };
  const int64_t scheduled = instructions(options);
  EXPECT_GT(scheduled, 0);
  EXPECT_LE(2 * scheduled, instructions(with("generic")));
}

TEST_F(CortexM7, RunsLoopsAndBranches) {
  Case c;
  const auto region = [](Val like, const std::function<Val(Val)>& body) {
    Graph graph;
    GraphBuilder g(graph);
    graph.results = {body(g.param(like->type)).value()};
    return graph;
  };
  const Val x = c.input({3});
  const Expr trip = makeSymbol("trip", {0, 3}, 1);
  const Val looped =
      loop(c.g, trip, 4, false, {x}, {},
           region(x, [&](Val y) { return y * 2 + cast(y.builder().dim(trip), DType::F32); }))[0];
  for (const int condition : {0, 1}) {
    c.output(ifElse(c.input(Tensor::ofInts(DType::Bool, {}, {condition})), {looped},
                    region(x, [](Val y) { return y + 1; }), region(x, [](Val y) { return -y; }))[0]);
  }
  EXPECT_TRUE(c.matches(options));
}

TEST_F(CortexM7, ReportsAnIndexOutOfRange) {
  Case c;
  c.output(take(c.input({4}), c.input(Tensor::ofInts(DType::I64, {1}, {(int64_t{1} << 32) + 1})), 0));
  EXPECT_THAT([&] { c.run(options); },
              ThrowsMessage<UserError>(HasSubstr("error: an index is out of range")));
}

TEST_F(CortexM7, RefusesWhatItCannotHold) {
  Case c;
  const Val table = c.weight({3000});
  table->name = "table";
  c.output(c.input({3000}) + table);
  const auto within = [&](int64_t flash, int64_t ram) {
    return [&, flash, ram] {
      c.run({.target = "cortex-m7", .module = {.flashBudget = flash, .ramBudget = ram}});
    };
  };
  EXPECT_NO_THROW(within(13000, 25000)());
  EXPECT_THAT(within(12000, 0),
              ThrowsMessage<UserError>(AllOf(HasSubstr("--flash-budget"), HasSubstr("'table' (12.0 kB)"))));
  EXPECT_THAT(within(0, 23999),
              ThrowsMessage<UserError>(AllOf(HasSubstr("--ram-budget"), HasSubstr("'x1' (12.0 kB)"))));
  c.output(-c.input({c.symbol("batch", 2), 3}));
  EXPECT_THAT(within(0, 0), ThrowsMessage<UserError>(HasSubstr("--input-shape x2=32x3")));
}

}  // namespace
}  // namespace kiln::test
