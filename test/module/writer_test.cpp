// The module as a file: its bytes, its metadata and its header.
#include <gmock/gmock.h>

#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "test/module/plans.h"

namespace kiln {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(ModuleFile, IsReproducible) {
  const TestModule first(addBiasPlan()), second(addBiasPlan());
  EXPECT_TRUE(readFile(first.path) == readFile(second.path));
}

TEST(ModuleFile, DescribesItselfOnAnyMachine) {
  const TestModule file(addBiasPlan(), {.buildOptions = {{"-O", "3"}}}, makeTarget("cpu", "neoverse-n1"));
  const ModuleInfo info = readModuleInfo(file.path);
  EXPECT_EQ(info.target, "cpu:neoverse-n1");
  EXPECT_THAT(info.cpuFeatures, testing::Contains("dotprod"));
  EXPECT_EQ(info.outputs.at(0).name, "y */\"\n");
  EXPECT_EQ(info.inputs.at(0).dims.at(0).typical, 3);
  EXPECT_EQ(info.kernels.at(1).nodes.at(0), "Add_1");
  EXPECT_EQ(info.buildOptions.at(0).second, "3");
}

TEST(ModuleFile, CutOrForeignIsAnError) {
  const TestModule file(addBiasPlan());
  const std::string whole = readFile(file.path);
  for (size_t size = whole.size() - 1; size > 4; size = size * 7 / 8) {
    writeFile(file.path, whole.substr(0, size));
    EXPECT_THAT([&] { Module module(file.path); }, ThrowsMessage<UserError>(HasSubstr("cut short")));
  }
  writeFile(file.path, "<html>");
  for (const std::string& path : {file.path, file.folder.path(), std::string(KILN_PROGRAM)}) {
    EXPECT_THAT([&] { readModuleInfo(path); }, ThrowsMessage<UserError>(HasSubstr("not a Kiln module")));
  }
}

TEST(ModuleFile, FindsWeightsBehindLargeOnes) {
  Plan plan = addBiasPlan();
  plan.storages.push_back(plan.storages[1]);
  plan.storages.push_back(plan.storages[1]);
  plan.storages[1].constant = Tensor(DType::U8, {(9 << 20) + 1});
  for (Step& step : plan.steps) {
    if (auto* launch = std::get_if<step::Launch>(&step)) launch->buffers[1].storage = 4 + launch->kernel;
  }
  const TestModule file(plan);
  Module module(file.path);
  EXPECT_EQ(module.info().weightBytes, (9 << 20) + 2 * kStorageAlignment);  // The two biases are one.
  const Tensor x = seededTensor(DType::F32, {3, kWidth}, 1);
  EXPECT_EQ(module.run({x})[0], expectedSums(x));
}

TEST(ModuleFile, TheCExampleNeedsOnlyItsHeader) {
  const TestModule file(addBiasPlan());
  for (const char* flags : {"-DKILN_OWN_DLPACK", "-include dlpack/dlpack.h"}) {
    const Outcome outcome =
        shell(fmt::format("cd {} && {} -std=c99 -Wall -Werror {} -I. '{}/tools/example/run_module.c' "
                          "./model.so -o example && ./example",
                          file.folder.path(), KILN_CLANG, flags, std::getenv("KILN_SOURCE_DIR")));
    EXPECT_EQ(outcome.text, "y */\"\n: 3 5\n");
    EXPECT_EQ(outcome.status, 0);
  }
}

TEST(ModuleFile, TwoLinkIntoOneProgram) {
  const TestModule sums(addBiasPlan(), {.name = "sums"});
  const TestModule counts(sequencePlan([](Expr i, Expr) { return i; }), {.name = "counts"});
  const std::string source = fmt::format(R"(
    #include "{}/model.h"
    #include "{}/model.h"
    int main() {{
      KilnPort a, b;
      sums_describe_input(0, &a), counts_describe_input(0, &b);
      return a.name[0] == 'x' && b.name[0] == 'n' ? 0 : 1;
    }})",
                                         sums.folder.path(), counts.folder.path());
  writeFile(sums.folder.file("both.cpp"), source);
  const Outcome outcome = shell(fmt::format("cd {} && {} both.cpp {} {} -o both && ./both",
                                            sums.folder.path(), KILN_CLANG, sums.path, counts.path));
  EXPECT_EQ(outcome.status, 0) << outcome.text;
}

}  // namespace
}  // namespace kiln
