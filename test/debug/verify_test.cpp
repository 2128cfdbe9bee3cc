// kiln verify and kiln inspect.
#include <set>

#include "lib/debug/verifier.h"
#include "lib/support/temporary_folder.h"
#include "test/debug/workbench.h"

namespace kiln::test {
namespace {

using testing::_;
using Verify = Workbench;

/// A compile whose plan can be damaged before it becomes a module.
struct Sabotage {
  explicit Sabotage(const std::string& path) : path(path) {
    compiled.load(path);
    imported = clone(compiled.model.graph);
    compiled.runPasses();
    compiled.lower();
  }

  step::Launch& launchOf(int kernel) {
    for (Step& step : compiled.plan.steps) {
      if (auto* launch = std::get_if<step::Launch>(&step); launch != nullptr && launch->kernel == kernel)
        return *launch;
    }
    throw std::out_of_range("no such kernel");
  }

  Verdict check(const std::string& caseFolder = "") {
    compiled.write(folder.file("model.so"));
    Module module(folder.file("model.so"));
    const DataSet data =
        seededDataSet(imported, module.info().inputs, GivenInputs(imported.params.size()), 0);
    const Verifier verifier{imported, compiled, module, 1e-4};
    Verdict verdict = verifier.check(data, true);
    if (!caseFolder.empty()) verifier.saveFirstWrong(verdict, data, path, {}, caseFolder);
    return verdict;
  }

  std::string path;
  TemporaryFolder folder;
  Compilation compiled{{}};
  Graph imported;
};

TEST_F(Verify, BlamesOnlyTheKernelWithAWrongWeight) {
  Sabotage sabotage(demo + "/model.onnx");
  Plan& plan = sabotage.compiled.plan;
  // The second kernel to read a sizeable constant gets it 10% too large.
  std::vector<std::pair<int, int>> readers;
  walk(plan.steps, [&](const Step& step) {
    const auto* launch = std::get_if<step::Launch>(&step);
    for (size_t i = 0; launch != nullptr && i < launch->buffers.size(); ++i) {
      if (plan.storages[launch->buffers[i].storage].constant.size() > 200)
        readers.emplace_back(launch->kernel, launch->buffers[i].storage);
    }
  });
  const auto [kernel, storage] = readers.at(1);
  for (float& weight : plan.storages[storage].constant.as<float>()) weight *= 1.1F;

  const Verdict verdict = sabotage.check(folder.file("case"));
  EXPECT_FALSE(verdict.passes());
  ASSERT_NE(verdict.firstWrong(), nullptr);
  EXPECT_EQ(verdict.firstWrong()->kernel, kernel);
  for (const KernelError& each : verdict.kernels)
    EXPECT_EQ(each.error > 1e-5, each.kernel == kernel) << each.tensor;
  EXPECT_THAT(kiln("verify case"), FieldsAre(0, HasSubstr(verdict.firstWrong()->tensor), _));
  EXPECT_THAT(kiln("inspect case/model.onnx").out, testing::ContainsRegex("Conv +1\n"));
}

TEST_F(Verify, BlamesAKernelThatDoesNotRun) {
  const TextModel model(kLayers);
  for (const char* tensor : {"first", "second", "y"}) {
    Sabotage sabotage(model.path());
    int kernel = 0;
    for (int i = 0; i < std::ssize(sabotage.compiled.sites); ++i) {
      if (sabotage.compiled.sites[i].group->output()->name == tensor) kernel = i;
    }
    sabotage.launchOf(kernel).blocks = 0;
    const Verdict verdict = sabotage.check();
    ASSERT_NE(verdict.firstWrong(), nullptr) << tensor;
    EXPECT_EQ(verdict.firstWrong()->tensor, tensor);
  }
}

// 0.75 / s is a hair below a tie in float64 and on it in F32, so the two round differently.
constexpr const char* kTie = R"((float[1] unused) => (uint8 bytes, float y) {
  x = Constant <value = float[2] {0.75, 0.3}> ()
  s = Constant <value = float {0.1}> ()
  nought = Sub(unused, unused)  real = Add(x, nought)
  bytes = QuantizeLinear(real, s)  y = DequantizeLinear(bytes, s)
})";

TEST_F(Verify, ExcusesARoundingTieButNotAWrongStep) {
  const TextModel model(kTie);
  const Verdict tied = Sabotage(model.path()).check();
  EXPECT_GT(tied.outputs[0].error, 0.1);
  EXPECT_TRUE(tied.passes());
  EXPECT_TRUE(tied.outputs[0].differsByTies);

  Sabotage sabotage(model.path());
  for (Storage& storage : sabotage.compiled.plan.storages) {
    if (storage.constant.size() == 2) storage.constant = floats({2}, {0.75, 0.4});
  }
  EXPECT_FALSE(sabotage.check().passes());
}

TEST_F(Verify, FindsAnFp16OverflowAndSavesIt) {
  write("m.onnx", serialize(kOverflow));
  EXPECT_THAT(kiln("verify m.onnx -O0 --save-case small"),
              FieldsAre(1, AllOf(HasSubstr("square f16[4, 32]"), HasSubstr("inf at [0, ")), _));
  EXPECT_THAT(kiln("verify small --json"), FieldsAre(1, HasSubstr("\"actual\": \"inf\""), _));
  EXPECT_THAT(kiln("inspect small/model.onnx").out,
              AllOf(HasSubstr("large f16[4, 32]"), Not(HasSubstr("MatMul"))));
}

TEST_F(Verify, MeasuresEachTripOfALoop) {
  write("m.onnx", serialize(kLoop));
  write("trips.txt", "graph() {\n%n: i64[] = constant() value={3}\nreturn %n\n}\noutputs \"trips\"");
  ASSERT_THAT(kiln("compile trips.txt && '" KILN_PROGRAM "' run trips.so -o trips.npz"), FieldsAre(0, _, _));
  const Outcome outcome = kiln("verify m.onnx --input trips=trips.npz --kernels");
  EXPECT_THAT(outcome, FieldsAre(0, testing::ContainsRegex("(Sin.*){3}"), _));
}

TEST_F(Verify, ChecksEveryDataSetOfEveryPath) {
  ASSERT_EQ(shell(fmt::format("cp -r '{}' c && cd c && cp -r test_data_set_0 test_data_set_1 && "
                              "cp test_data_set_1/input_0.pb test_data_set_1/output_0.pb",
                              demo))
                .status,
            0);
  EXPECT_THAT(kiln("verify absent.onnx c -O1"),
              FieldsAre(1,
                        AllOf(HasSubstr("ok   c (test_data_set_0)"), HasSubstr("FAIL c (test_data_set_1)"),
                              HasSubstr("No kernel alone")),
                        HasSubstr("absent.onnx")));
}

TEST_F(Verify, SeedsIndicesThatCoverTheirTable) {
  const TextModel model(
      "(float[7, 2] table, int64[100] ids) => (float[100, 2] y) { y = Gather(table, ids) }");
  const std::vector<PortInfo> ports = {{"table", DType::F32, {{"", 7, 7, 7}, {"", 2, 2, 2}}},
                                       {"ids", DType::I64, {{"", 100, 100, 100}}}};
  const Ints ids = seededDataSet(model.import().graph, ports, GivenInputs(2), 0).inputs[1].toInts();
  EXPECT_THAT(std::set(ids.begin(), ids.end()), testing::ElementsAre(0, 1, 2, 3, 4, 5, 6));
}

using Inspect = Workbench;

TEST_F(Inspect, DescribesAModel) {
  write("m.onnx", serialize("(float[2, 8] x, float[8, 5] w) => (float[2, 5] y) { y = MatMul(x, w) }"));
  EXPECT_THAT(kiln("inspect m.onnx --json"),
              FieldsAre(0, AllOf(HasSubstr("\"flops\": 160"), HasSubstr("\"MatMul\": 1")), ""));
  write("m.onnx", serialize("(float[rows] x) => (float[rows] y) { y = Frobnicate(x) }"));
  EXPECT_THAT(kiln("inspect m.onnx").out,
              AllOf(HasSubstr("x f32[rows]"), testing::ContainsRegex("unsupported +Frobnicate")));
}

TEST_F(Workbench, AClosedErrorStreamChangesNoStatus) {
  write("m.onnx", serialize(kLayers));
  EXPECT_EQ(kiln("compile m.onnx -O0 2>&-").status, 0);
  EXPECT_EQ(kiln("compile absent.onnx 2>&-").status, 1);
  EXPECT_EQ(kiln("compile 2>/dev/full").status, 2);
  EXPECT_EQ(kiln("inspect m.so >&-").status, 1);
}

}  // namespace
}  // namespace kiln::test
