#include "test/conformance/cases.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "lib/onnx/importer.h"
#include "lib/onnx/summary.h"
#include "lib/onnx/tensor_file.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/narrow_float.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;

constexpr double kRelativeTolerance = 1e-3;
constexpr double kAbsoluteTolerance = 1e-7;
constexpr double kLayerBound = 1e-5;

// Ten values of these cases are 0 in exact arithmetic, but ONNX's files hold NumPy's float32 rounding error
// of 1.9e-7 there, which is more than their own tolerance.
Tensor expectedOutput(const OnnxCase& test, const std::string& dataPrefix, size_t index) {
  Tensor expected = readTensorProto(fmt::format("{}output_{}.pb", dataPrefix, index));
  if (test.name == "test_dft_inverse" || test.name == "test_dft_inverse_opset19") {
    for (int64_t i = 101; i < 120; i += 2) expected.setDouble(i, 0);
  }
  return expected;
}

// The indices of this case count in a smaller shape than its output's, which ONNX 1.24 corrected.
Tensor storedInput(const OnnxCase& test, const std::string& file) {
  Tensor input = readTensorProto(file);
  if (test.name == "test_maxunpool_export_with_output_shape" && file.ends_with("input_1.pb")) {
    for (int64_t i = 0; i < input.size(); ++i) input.setInt(i, input.getInt(i) / 4 * 5 + input.getInt(i) % 4);
  }
  return input;
}

// A light model has no input file. ONNX's runner gives it evenly spaced numbers from 0 to 1.
Tensor rampFor(const Value& param) {
  Tensor ramp(param.dtype(), toInts(param.shape()));
  for (int64_t i = 0; i < ramp.size(); ++i) ramp.setDouble(i, static_cast<double>(i) / ramp.size());
  return ramp;
}

Model importWithConstants(const OnnxCase& test, const std::map<std::string, std::string>& inputFiles) {
  ImportOptions options;
  while (true) {
    try {
      return importModel(test.modelPath, options);
    } catch (const UserError& error) {
      const size_t given = options.constants.size();
      for (const auto& [name, file] : inputFiles) {
        const bool asked = std::string_view(error.what()).find("--const " + name + "=") != std::string::npos;
        if (asked) options.constants[name] = readTensorProto(file);
      }
      if (options.constants.size() == given) throw;
    }
  }
}

bool agree(const Tensor& actual, const Tensor& expected, int64_t i) {
  const DType dtype = expected.dtype();
  if (!isFloat(dtype)) return actual.getInt(i) == expected.getInt(i);
  const double got = actual.getDouble(i);
  const double want = expected.getDouble(i);
  if (!std::isfinite(want)) return got == want || (std::isnan(got) && std::isnan(want));
  const double twoUnits =
      bitsOf(dtype) == 16 ? std::ldexp(2, std::ilogb(want) - floatFormatOf(dtype).mantissaBits) : 0;
  return std::fabs(got - want) <=
         std::max(kAbsoluteTolerance + kRelativeTolerance * std::fabs(want), twoUnits);
}

// Empty if there is none.
std::string differenceOf(const OnnxCase& test, const Tensor& actual, const Tensor& expected) {
  const auto typeOf = [](const Tensor& x) { return toString(TensorType{x.dtype(), toShape(x.shape())}); };
  if (typeOf(actual) != typeOf(expected))
    return fmt::format("is {}, not {}", typeOf(actual), typeOf(expected));
  if (test.usesLayerBound && isFloat(expected.dtype())) {
    const double error = relativeError(actual, expected);
    return error < kLayerBound ? "" : fmt::format("has relative error {}", error);
  }
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (!agree(actual, expected, i))
      return fmt::format("has {} at {}, not {}", actual.getDouble(i), i, expected.getDouble(i));
  }
  return "";
}

Outcome runOn(const OnnxCase& test, const std::string& dataPrefix, const Runner& runner) {
  std::map<std::string, std::string> inputFiles;
  for (int i = 0; const auto& input : summarizeModel(test.modelPath).inputs) {
    inputFiles[input.name] = fmt::format("{}input_{}.pb", dataPrefix, i++);
  }
  Model model;
  try {
    model = importWithConstants(test, inputFiles);
  } catch (const UserError& error) {
    return {Verdict::Refused, std::string(error.what()).substr(test.modelPath.size() + 2)};
  }
  verify(model.graph);
  std::vector<Tensor> inputs;
  for (const auto& param : model.graph.params) {
    const std::string& file = inputFiles.at(param->name);
    inputs.push_back(fs::exists(file) ? storedInput(test, file) : rampFor(*param));
  }
  const size_t outputCount = model.outputNames.size();
  const std::vector<Tensor> outputs = runner(std::move(model), inputs);
  for (size_t i = 0; i < outputCount; ++i) {
    const std::string difference = differenceOf(test, outputs.at(i), expectedOutput(test, dataPrefix, i));
    if (!difference.empty()) return {Verdict::Wrong, fmt::format("output {} {}", i, difference)};
  }
  return {Verdict::Passed};
}

}  // namespace

std::vector<OnnxCase> findCases(const std::string& folder) {
  std::vector<OnnxCase> cases;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing)) {
    const fs::path& path = entry.path();
    if (path.extension() == ".onnx") {
      cases.push_back({path.stem(), path, {(path.parent_path() / path.stem()).string() + "_"}});
    } else if (fs::exists(path / "model.onnx")) {
      const auto dataSet = [&](int number) { return path / fmt::format("test_data_set_{}/", number); };
      OnnxCase& test = cases.emplace_back(OnnxCase{path.filename(), path / "model.onnx"});
      for (int i = 0; i == 0 || fs::exists(dataSet(i)); ++i) test.dataPrefixes.push_back(dataSet(i));
    }
  }
  std::ranges::sort(cases, {}, &OnnxCase::name);
  return cases;
}

Outcome runCase(const OnnxCase& test, const Runner& runner) {
  const TemporaryFolder folder;
  const pid_t child = fork();
  KILN_CHECK(child >= 0);
  if (child == 0) {
    Outcome outcome{Verdict::Passed};
    try {
      for (const std::string& dataPrefix : test.dataPrefixes) {
        if (outcome.verdict == Verdict::Passed) outcome = runOn(test, dataPrefix, runner);
      }
    } catch (const std::exception& error) {
      outcome = {Verdict::Crashed, error.what()};
    }
    writeFile(folder.file("outcome"), static_cast<char>(outcome.verdict) + outcome.message);
    _exit(0);
  }
  int status = 0;
  KILN_CHECK(waitpid(child, &status, 0) == child);
  if (status != 0) return {Verdict::Crashed, fmt::format("the process ended with wait status {}", status)};
  const std::string outcome = readFile(folder.file("outcome"));
  return {static_cast<Verdict>(outcome[0]), outcome.substr(1)};
}

}  // namespace kiln::test
