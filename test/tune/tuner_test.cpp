// The search runs against made-up measurements, so no test depends on this machine's speed.
#include "lib/tune/tuner.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>

#include "lib/driver/backends.h"
#include "lib/driver/compiler.h"
#include "lib/graph/integer_ops.h"
#include "lib/graph/low_bit_ops.h"
#include "lib/module/module_info.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"
#include "test/harness/harness.h"

namespace kiln::tune {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string sourceFile(const std::string& name) {
  return std::string(std::getenv("KILN_SOURCE_DIR")) + "/" + name;
}

class Tuning : public testing::Test {
 protected:
  Tuning() {
    const Val x = c.input({1, 16, 12, 12});
    c.output(test::convolve(test::convolve(x, c.weight({16, 16, 3, 3})), c.weight({8, 16, 1, 1})));
  }

  using Seconds = std::function<double(const KernelInfo&)>;

  // A kernel that `seconds` gives a negative time crashes.
  Tuner makeTuner(const Seconds& seconds, int shard = 0, int shards = 1) {
    const auto measure = [this, seconds](const std::string& trial) {
      Measurement measurement{.start = {{}}, .trial = {{}}};
      for (const KernelInfo& kernel : readModuleInfo(folder.file("start.so")).kernels)
        measurement.start[0].push_back(seconds(kernel));
      for (const KernelInfo& kernel : readModuleInfo(trial).kernels) {
        if (measurement.trial[0].emplace_back(seconds(kernel)) < 0) measurement.failure = "it crashed";
      }
      return measurement;
    };
    return {{clone(c.model.graph), c.model.outputNames},
            {test::forcing("direct"), records, folder.path(), shard, shards, measure, warn}};
  }

  static void runTrials(Tuner& tuner, int count) {
    tuner.writeBaselines();
    while (count-- > 0) ASSERT_TRUE(tuner.step());
  }

  static double winogradIsFaster(const KernelInfo& kernel) {
    return kernel.impl.find("winograd") != std::string::npos ? 0.5 : 1;
  }

  test::Case c;
  TemporaryFolder folder;
  std::string records = folder.file("records.jsonl");
  std::vector<std::string> warnings;
  Warn warn = [this](const std::string& message) { warnings.push_back(message); };
};

TEST_F(Tuning, AWinnerIsKeptResumedAndFoundByCompile) {
  Tuner first = makeTuner(winogradIsFaster);
  runTrials(first, 2);
  EXPECT_EQ(first.gain(), 0) << "two trials are too few to win";
  Tuner resumed = makeTuner(winogradIsFaster);
  runTrials(resumed, 1);
  EXPECT_LT(resumed.finish(), 0.9);

  CompileOptions options;
  const RecordedChoices choices(records, true, options, warn);
  EXPECT_TRUE(c.matches(options));
  EXPECT_EQ(choices.covered(), 2);
  EXPECT_THAT(c.impls, testing::Contains(HasSubstr("winograd")));
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(Tuning, ALeadWithinTheNoiseIsNotKept) {
  Workload workload{.start = {"start"}};
  workload.tried[{"lucky"}].ratios = {0.7, 1.1, 0.95};
  EXPECT_EQ(workload.winner().impl, "start");
  workload.tried[{"steady"}].ratios = {0.93, 0.94, 0.92};
  EXPECT_EQ(workload.winner().impl, "steady");
}

TEST_F(Tuning, ACrashIsTracedToItsVariant) {
  Tuner tuner = makeTuner([](const KernelInfo& kernel) { return winogradIsFaster(kernel) < 1 ? -1 : 1; });
  runTrials(tuner, 6);
  ASSERT_FALSE(warnings.empty());
  EXPECT_THAT(warnings, testing::Each(HasSubstr("discarded cpu.conv.winograd")));
  EXPECT_EQ(tuner.gain(), 0);
}

TEST_F(Tuning, AShardLeavesTheOtherWorkloadsAlone) {
  Tuner tuner = makeTuner(winogradIsFaster, 1, 2);
  runTrials(tuner, 1);
  CompileOptions options;
  const RecordedChoices choices(records, true, options, warn);
  EXPECT_THAT([&] { c.run(options); },
              testing::ThrowsMessage<UserError>(
                  HasSubstr("no usable record for conv(f32[1x16x12x12], const f32[16x16x3x3])")));
}

TEST_F(Tuning, RecordsOfFormatOneLoadAmidDamagedAndForeignLines) {
  std::string line = readFile(sourceFile("test/tune/records_v1.jsonl"));
  line.pop_back();
  const auto changed = [&](const std::string& from, const std::string& to) {
    return std::string(line).replace(line.find(from), from.size(), to);
  };
  writeFile(records, "\xEF\xBB\xBF" + line + "\r\n" + changed("x86-64", "znver3") + "\n" +
                         changed("\"schedules\":1", "\"schedules\":0") + "\n" + line.substr(0, 70));
  CompileOptions options{.arch = "x86-64"};
  const RecordedChoices choices(records, false, options, warn);
  EXPECT_TRUE(c.matches(options));
  EXPECT_EQ(c.kernelsUsing("winograd.f3x2"), 1);
  EXPECT_EQ(choices.covered(), 1);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("damaged"), HasSubstr("tune again"), HasSubstr("for target")));

  writeFile(records, changed("\"rows\":5", "\"rows\":500"));
  const RecordedChoices illegal(records, false, options, warn);
  EXPECT_TRUE(c.matches(options));
  EXPECT_THAT(warnings.back(), HasSubstr("not legal"));
}

TEST_F(Tuning, RecordsForTheNearestThreadCountWin) {
  const Record released =
      readRecords(sourceFile("test/tune/records_v1.jsonl"), "cpu:x86-64 fp32", warn).at(0);
  std::vector<Record> all = {released, released, released};
  all[0].threads = 2, all[0].variant.config["tile0"] = 2;
  all[1].threads = 32, all[1].variant.config["tile0"] = 4;
  appendRecords(records, all);
  for (const auto& [threads, tile] : {std::pair(3, "f2x2"), {24, "f4x2"}}) {
    CompileOptions options{.arch = "x86-64", .typicalThreads = threads};
    const RecordedChoices choices(records, false, options, warn);
    EXPECT_TRUE(c.matches(options));
    EXPECT_EQ(c.kernelsUsing(tile), 1);
  }
}

// Those of the first release named a GPU's tile by the knobs "winograd0", "winograd1"...
TEST_F(Tuning, TheGpusReleasedNamesOfTileKnobsAreMigrated) {
  const Record record =
      readRecords(sourceFile("test/tune/released_records.jsonl"), "opencl fp32", warn).at(0);
  EXPECT_EQ(kiln::toString(record.variant.config), "tile0=2,tile1=4,tile_k=8");
  EXPECT_EQ(record.start, "opencl.conv.winograd:tile0=4,tile_k=8");
}

TEST_F(Tuning, AReleasedRecordOfTheHaloConvStillApplies) {
  test::Case wide;
  const Val sums = test::convolve(wide.input({1, 128, 8, 8, 8}), wide.weight({128, 128, 3, 3, 3}));
  const Record record =
      readRecords(sourceFile("test/tune/released_records.jsonl"), "cuda:sm_90 fp16", warn).at(0);
  EXPECT_EQ(record.workload, workloadKey(*sums->producer));
  const auto backend = makeBackend({.target = "cuda", .arch = "sm_90", .precision = "fp16"});
  EXPECT_TRUE(isLegal(record.variant, *sums->producer, *backend, {}));
}

TEST_F(Tuning, ReleasedRecordsNameEveryKindOfWorkloadAndTheirInstructions) {
  using namespace ops;
  test::Case all;
  const Val bytes = all.input({1, 8, 6, 6}, DType::U8), zero = all.input({}, DType::U8);
  const Val conv = test::convolve(all.input({1, 8, 6, 6}), all.weight({8, 8, 3, 3}));
  all.output(conv);
  all.output(integerConv(*conv->producer, bytes, all.weight({8, 8, 3, 3}, DType::I8), zero));
  all.output(matmul(all.input({all.symbol("rows", 5), 32}), all.weight({32, 16})));
  all.output(integerMatmul(all.input({4, 32}, DType::U8), all.weight({32, 16}, DType::I8), zero));
  all.output(lowBitMatmul(all.input({4, 32}), all.weight({16, 4}, DType::I32), all.weight({16, 1}),
                          all.weight({1, 1}, DType::U8), 4, 32));
  CompileOptions options{.arch = "x86-64"};
  const std::string released = sourceFile("test/tune/released_records.jsonl");
  const RecordedChoices choices(released, true, options, warn);
  EXPECT_TRUE(all.matches(options));
  EXPECT_EQ(choices.covered(), 5);
  EXPECT_THAT(all.impls, testing::IsSupersetOf({"cpu.conv.direct.int8.i8x4", "cpu.matmul.packed.int8.u8x4"}));

  const Val queries = all.input({2, 8, 16});
  EXPECT_EQ(workloadKey(*attention(queries, all.input({2, 16, 8}), queries, 0.25)->producer),
            readRecords(released, "opencl fp32", warn).at(1).workload);
}

TEST_F(Tuning, BuiltInRecordsComeAfterTheUsersAndBeforeTheEstimates) {
  const std::string large =
      "conv(f32[1x16x12x12], const f32[16x16x3x3]) dilations=1x1 groups=1 kernel=3x3 pads=1x1 size=12x12 "
      "strides=1x1";
  const std::string small =
      "conv(f32[1x16x12x12], const f32[8x16x1x1]) dilations=1x1 groups=1 kernel=1x1 pads=0x0 size=12x12 "
      "strides=1x1";
  const auto kept = [](const std::string& target, const std::string& workload, int64_t outputs) {
    return Record{Record::Kind::Kept, target, workload, {"adreno.conv.strips", {{"outputs", outputs}}}};
  };
  const auto configsWith = [&](const std::vector<Record>& builtIn, const std::vector<Record>& users) {
    const TemporaryFolder files;
    appendRecords(files.file("built_in"), builtIn);
    appendRecords(files.file("users"), users);
    CompileOptions options{"adreno"};
    followBuiltInRecords(options, readFile(files.file("built_in")));
    const RecordedChoices choices(files.file("users"), false, options, warn);
    std::vector<std::string> configs;
    for (const KernelSummary& kernel :
         compile({clone(c.model.graph), c.model.outputNames}, options, files.file("m.so")).kernels) {
      if (!kernel.config.empty()) configs.push_back(kernel.config);
    }
    return configs;
  };
  const std::vector<std::string> estimated = configsWith({}, {});
  const std::vector<Record> shipped = {kept("adreno fp32", large, 7), kept("adreno fp32", small, 7)};
  EXPECT_THAT(estimated, testing::Each(testing::Ne("outputs=7")));
  EXPECT_THAT(configsWith(shipped, {}), ElementsAre("outputs=7", "outputs=7"));
  EXPECT_THAT(configsWith(shipped, {kept("adreno fp32", small, 4)}), ElementsAre("outputs=7", "outputs=4"));
  EXPECT_EQ(configsWith({kept("adreno fp32 simulated", large, 7), kept("adreno fp32", small, 99)}, {}),
            estimated);
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(Tuning, BuiltInRecordsHoldOnlyCurrentWinnersOfRealGpus) {
  const std::string pattern =
      fmt::format(R"(^\{{"format":{},"schedules":{},"target":"cuda:[a-z_0-9,]+ [a-z0-9]+",.*"kind":"kept")",
                  kRecordFormat, kScheduleVersion);
  appendRecords(records, {{Record::Kind::Kept, "cuda:sm_90 fp16"},
                          {Record::Kind::Trial, "cuda:sm_90 fp16"},
                          {Record::Kind::Kept, "cuda:sm_90 fp16 simulated"}});
  const auto isShippable = testing::ContainsRegex(pattern);
  EXPECT_THAT(split(readFile(records), '\n'), testing::Contains(isShippable).Times(1));
  for (const std::string& line : split(builtInRecords(), '\n')) {
    if (!line.empty()) EXPECT_THAT(line, isShippable);
  }
}

TEST(TuningWithKeptNodes, OffersRoundedOperandsOnlyToTheOthers) {
  test::Case c;
  for (const int64_t columns : {64, 128}) {
    c.g.origins = {"dense" + std::to_string(columns)};
    c.output(ops::matmul(c.input({64, 64}), c.weight({64, columns})));
  }
  const TemporaryFolder folder;
  const CompileOptions options{
      .target = "cuda", .arch = "sm_80", .precision = "fp16", .selection = {.keptInFp32 = {"dense64"}}};
  Tuner tuner(std::move(c.model), {options, folder.file("records.jsonl"), folder.path()});
  tuner.writeBaselines();
  tuner.exportTrials(1);
  const std::vector<KernelInfo> start = readModuleInfo(folder.file("start.so")).kernels;
  const std::vector<KernelInfo> trial = readModuleInfo(folder.file("trial0.so")).kernels;
  EXPECT_EQ(trial.front().impl, "cuda.matmul.tf32x3.tiled");
  EXPECT_EQ(trial.back().impl, "cuda.matmul.mma.tiled");
  EXPECT_NE(trial.back().config, start.back().config);
}

int runInShell(const std::string& words) {
  return std::system(fmt::format("PATH='{0}/bin':$PATH; MODEL='{1}'; {2}", KILN_BUILD,
                                 sourceFile("models/demo3d/model.onnx"), words)
                         .c_str());
}

TEST_F(Tuning, TrialsGoOutToARunnerAndComeBack) {
  const std::string tune = fmt::format("kiln tune \"$MODEL\" -o {} ", records);
  ASSERT_EQ(runInShell(fmt::format(
                "{0} --export {1} --trials 2 && kiln-measure --repeat 3 {1}/trial*.so && {0} --import {1}",
                tune, folder.path())),
            0);
  std::map<std::pair<std::string, Variant>, int> measurements;
  for (const Record& record : readRecords(records, targetKey(makeTarget("cpu")), warn)) {
    if (record.kind == Record::Kind::Trial) ++measurements[{record.workload, record.variant}];
  }
  EXPECT_THAT(measurements,
              testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(testing::Pair(testing::_, 3))));
  EXPECT_EQ(runInShell(fmt::format("kiln compile \"$MODEL\" --tuning-records {} --require-records -o {}",
                                   records, folder.file("m.so"))),
            0);
}

TEST_F(Tuning, WorksOnOpenCl) {
  ASSERT_EQ(runInShell(fmt::format("kiln tune \"$MODEL\" --target opencl --time 0 -o {}", records)), 0);
  const std::string target = targetKey(makeTarget("opencl"));
  Record record = readRecords(records, target, warn).at(0);
  EXPECT_EQ(record.kind, Record::Kind::Trial);
  EXPECT_NE(record.device, "");

  // The last device named is the file's, and a record that names none serves any.
  for (const char* device : {"", "another"}) {
    record.device = device;
    appendRecords(records, {record});
  }
  EXPECT_THAT(readRecords(records, target, warn),
              ElementsAre(testing::Field(&Record::device, ""), testing::Field(&Record::device, "another")));
  EXPECT_NE(runInShell(fmt::format("kiln tune \"$MODEL\" --target opencl --time 0 -o {} 2>{}", records,
                                   folder.file("log"))),
            0);
  EXPECT_THAT(readFile(folder.file("log")), HasSubstr(R"(records of the device "another")"));
}

TEST_F(Tuning, RecordsOfSomeOfItsGpusServeAModule) {
  const std::string own = targetKey(makeTarget("cuda"));
  for (const std::string target :
       {own.c_str(), "cuda:sm_75,sm_80 fp32", "cuda:sm_90 fp32", "cuda:sm_89 fp32", "cuda:sm_90 fp16"})
    appendRecords(records, {{Record::Kind::Kept, target}});
  const auto isFor = [](const std::string& target) { return testing::Field(&Record::target, target); };
  EXPECT_THAT(readRecords(records, own, warn),
              ElementsAre(isFor("cuda:sm_75,sm_80 fp32"), isFor("cuda:sm_90 fp32"), isFor(own)));
  EXPECT_THAT(readRecords(records, "cuda:sm_86,sm_120 fp32", warn), ElementsAre(isFor(own)));
}

TEST_F(Tuning, ASimulatorsTimesAreNotAGpus) {
  if (!std::filesystem::exists(KILN_BUILD "/cuda-sim/libcuda.so.1"))
    GTEST_SKIP() << "the CUDA test driver is not built";
  ASSERT_EQ(
      runInShell(fmt::format(
          "LD_LIBRARY_PATH='{}/cuda-sim' kiln tune \"$MODEL\" --target cuda --arch sm_80 --time 0 -o {}",
          KILN_BUILD, records)),
      0);
  const std::string gpu = targetKey(makeTarget("cuda", "sm_80"));
  EXPECT_THAT(readRecords(records, gpu, warn), ElementsAre());
  EXPECT_FALSE(readRecords(records, gpu + " simulated", warn).empty());
}

}  // namespace
}  // namespace kiln::tune
