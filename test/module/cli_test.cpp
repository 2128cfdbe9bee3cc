// kiln run, bench and inspect.
#include <gmock/gmock.h>

#include "lib/module/inputs.h"
#include "lib/module/tensor_files.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "test/module/plans.h"

namespace kiln {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

struct ModuleCommands : testing::Test {
  ModuleCommands() { writeNpz(file.folder.file("x.npz"), {{"x", x}}); }

  Outcome kiln(const std::string& words) const {
    return shell(fmt::format("cd {} && '{}' {}", file.folder.path(), KILN_PROGRAM, words));
  }

  TestModule file{addBiasPlan()};
  Tensor x = seededTensor(DType::F32, {4, kWidth}, 1);
};

TEST_F(ModuleCommands, RunSavesOutputsByName) {
  EXPECT_THAT(kiln("run --input x=x.npz model.so -o out.npz --threads 2"),
              FieldsAre(0, HasSubstr("f32[4, 5]")));
  EXPECT_THAT(readNpz(file.folder.file("out.npz")), ElementsAre(FieldsAre("y */\"\n", expectedSums(x))));
}

TEST_F(ModuleCommands, ExitStatusTellsBadInputFromBadUsage) {
  EXPECT_THAT(kiln("run model.so"), FieldsAre(1, HasSubstr("add --input x=FILE")));
  EXPECT_THAT(kiln("run model.so --input z=x.npz"), FieldsAre(1, HasSubstr("no input 'z'")));
  EXPECT_THAT(kiln("run model.so --input x=absent.npy"), FieldsAre(1, HasSubstr("absent.npy")));
  EXPECT_THAT(kiln("bench absent.so"), FieldsAre(1, HasSubstr("absent.so")));
  EXPECT_THAT(kiln("run model.so --threads 0"), FieldsAre(2, HasSubstr("--threads")));
  EXPECT_THAT(kiln("bnch"), FieldsAre(2, HasSubstr("did you mean 'bench'")));
  EXPECT_THAT(kiln("--help"), FieldsAre(0, HasSubstr("inspect")));
}

TEST_F(ModuleCommands, BenchTimesEachKernel) {
  EXPECT_THAT(kiln("bench model.so --seconds 0.01 --json"),
              FieldsAre(0, AllOf(HasSubstr("\"median_ms\""), HasSubstr("\"load_ms\""),
                                 HasSubstr("\"activation_bytes\""))));
  EXPECT_THAT(kiln("bench model.so --seconds 0 --profile --trace trace.json"),
              FieldsAre(0, HasSubstr("second  test.add")));
  EXPECT_THAT(readFile(file.folder.file("trace.json")), HasSubstr("\"name\":\"second\""));
}

TEST_F(ModuleCommands, InspectShowsPortsAndKernels) {
  EXPECT_THAT(kiln("inspect model.so"), FieldsAre(0, AllOf(HasSubstr("x f32[rows, 5]"), HasSubstr("Add_1"))));
  EXPECT_THAT(kiln("inspect model.so --json"), FieldsAre(0, HasSubstr("\"impl\": \"test.add\"")));
}

}  // namespace
}  // namespace kiln
