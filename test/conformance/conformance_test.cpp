// Runs ONNX's backend test data, and the regression cases beside it, on the reference evaluator and on
// compiled modules. Every case must pass, or be refused as refusals.txt says.
//
//   KILN_ONNX_TESTS          the folder onnx/backend/test/data of an ONNX checkout, or "none"
//   KILN_CONFORMANCE_TARGET  the target to compile for; cpu by default
//   KILN_CONFORMANCE_ARCH    its --arch
//   KILN_CONFORMANCE_STRIDE  n, to run every nth case
//   KILN_CONFORMANCE_FILTER  text that the path of a case's model must hold
//   KILN_WINE_ODDS           n, to run one in n of ONNX's cases from a DLL too; 40 by default
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "lib/driver/compiler.h"
#include "lib/module/module.h"
#include "lib/reference/evaluator.h"
#include "lib/support/file.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"
#include "lib/target/cpu_spec.h"
#include "test/conformance/cases.h"
#include "test/conformance/wine.h"

namespace kiln::test {
namespace {

constexpr int kShards = 4;

std::string setting(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

// For each case that Kiln refuses, words that the message must hold.
std::map<std::string, std::string> knownRefusals() {
  std::map<std::string, std::string> refusals;
  std::string words;
  for (const std::string& line : split(readFile(KILN_CASES "/refusals.txt"), '\n')) {
    if (line.starts_with("> ")) words = line.substr(2);
    if (!line.empty() && !line.starts_with("> ") && !line.starts_with("#")) refusals[line] = words;
  }
  return refusals;
}

// Their expected values come from NumPy's random generator.
bool isRandom(const OnnxCase& test) {
  return test.name.starts_with("test_bernoulli") || (test.name.starts_with("test_training_dropout") &&
                                                     test.name.find("zero_ratio") == std::string::npos);
}

struct Suite {
  std::string folder;
  size_t leastCases;  ///< So that data which failed to unpack cannot pass for a clean run.
  bool usesLayerBound = false;
};

std::string onnxData() { return setting("KILN_ONNX_TESTS", KILN_UNPACKED_ONNX_TESTS); }

std::vector<Suite> suites() {
  const std::string onnx = onnxData();
  std::vector<Suite> all = {{KILN_CASES "/field", 13, true},
                            {KILN_CASES "/regressions", 51, true},
                            {KILN_CASES "/exported", 13, true}};
  if (std::filesystem::exists(onnx))
    all.insert(all.end(), {{onnx + "/node", 1613}, {onnx + "/pytorch-operator", 35}, {onnx + "/light", 9}});
  return all;
}

std::vector<OnnxCase> allCases() {
  std::vector<OnnxCase> cases;
  for (const Suite& suite : suites()) {
    const std::vector<OnnxCase> found = findCases(suite.folder);
    EXPECT_GE(found.size(), suite.leastCases) << suite.folder;
    for (const OnnxCase& test : found) cases.emplace_back(test).usesLayerBound = suite.usesLayerBound;
  }
  std::erase_if(cases, isRandom);
  return cases;
}

class Conformance : public testing::TestWithParam<int> {
 protected:
  static void runShard(const Runner& runner, std::vector<OnnxCase> cases = allCases()) {
    const std::string filter = setting("KILN_CONFORMANCE_FILTER", "");
    std::erase_if(cases,
                  [&](const OnnxCase& test) { return test.modelPath.find(filter) == std::string::npos; });
    const size_t stride = std::max(std::stoi(setting("KILN_CONFORMANCE_STRIDE", "1")), 1);
    const std::map<std::string, std::string> refusals = knownRefusals();
    std::map<Verdict, int> counts;
    for (size_t i = GetParam() * stride; i < cases.size(); i += kShards * stride) {
      const Outcome outcome = runCase(cases[i], runner);
      ++counts[outcome.verdict];
      const auto refusal = refusals.find(cases[i].name);
      if (refusal == refusals.end()) {
        if (outcome.verdict != Verdict::Passed) ADD_FAILURE() << cases[i].name << ": " << outcome.message;
      } else if (outcome.verdict != Verdict::Refused ||
                 outcome.message.find(refusal->second) == std::string::npos) {
        ADD_FAILURE() << cases[i].name << " is listed as refused with '" << refusal->second << "', but gave '"
                      << outcome.message << "'";
      }
    }
    EXPECT_GE(counts[Verdict::Passed] + counts[Verdict::Refused], cases.size() / (kShards * stride));
    fmt::print("{} passed, {} refused, {} wrong, {} crashed\n", counts[Verdict::Passed],
               counts[Verdict::Refused], counts[Verdict::Wrong], counts[Verdict::Crashed]);
  }
};

// Without it the shards run only the repository's own cases, which a green run should not hide.
TEST(OnnxTestData, IsPresent) {
  if (std::getenv("KILN_ONNX_TESTS") == nullptr && !std::filesystem::exists(onnxData()))
    GTEST_SKIP() << "ONNX's test data is missing; set KILN_ONNX_TESTS to a folder of it";
  EXPECT_TRUE(onnxData() == "none" || std::filesystem::exists(onnxData() + "/node")) << onnxData();
}

TEST_P(Conformance, Reference) {
  runShard([](const Model& model, const std::vector<Tensor>& inputs) {
    return evaluate(model.graph, inputs, {.wide = false});
  });
}

TEST_P(Conformance, Compiled) {
  runShard([](Model model, const std::vector<Tensor>& inputs) {
    const TemporaryFolder folder;
    compile(std::move(model),
            {.target = setting("KILN_CONFORMANCE_TARGET", "cpu"),
             .arch = setting("KILN_CONFORMANCE_ARCH", ""),
             .verifyEach = true},
            folder.file("case.so"));
    return Module(folder.file("case.so")).run(inputs);
  });
}

TEST_P(Conformance, UnderWine) {
  if (!wineObstacle().empty()) GTEST_SKIP() << wineObstacle();
  std::vector<OnnxCase> sample = allCases();
  std::mt19937 random(1);
  const int odds = std::max(std::stoi(setting("KILN_WINE_ODDS", "40")), 1);
  std::erase_if(sample, [&](const OnnxCase& test) { return !test.usesLayerBound && random() % odds != 0; });
  const Runner runner = [](Model model, const std::vector<Tensor>& inputs) {
    const TemporaryFolder folder;
    const std::string arch = setting("KILN_CONFORMANCE_ARCH", hostCpu().has("avx2") ? "x86-64-v3" : "x86-64");
    compile(std::move(model), {.arch = arch, .os = "windows"}, folder.file("case.dll"));
    return runUnderWine(folder.file("case.dll"), inputs);
  };
  runShard(runner, sample);
}

INSTANTIATE_TEST_SUITE_P(Shards, Conformance, testing::Range(0, kShards));

}  // namespace
}  // namespace kiln::test
