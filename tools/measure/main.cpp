// kiln-measure: times trial modules for `kiln tune`. It holds no compiler, so it can go to the device alone.
//
// Each TRIAL.so is compared with start.so and direct.so beside it, in a child process with a time limit, and
// the result goes to TRIAL.so.json. With --repeat, each of its lines is from a process of its own.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>
#include <nlohmann/json.hpp>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "lib/module/inputs.h"
#include "lib/module/module.h"
#include "lib/module/tensor_files.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

constexpr int kFewestRuns = 6;
constexpr int kMostRuns = 200;
constexpr double kEnoughSeconds = 0.5;
// A GPU's driver may compile a trial as it loads, while it has the baselines in its cache.
constexpr unsigned kDriverSeconds = 120;

double secondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

bool isSimulator() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver != nullptr && dlsym(driver, "kilnSimLiveObjects") != nullptr;
}

/// The one that a module of OpenCL runs on by default: the first of the first platform.
std::string openClDevice() {
  void* loader = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (loader == nullptr) return "";
#define KILN_OPENCL(name) reinterpret_cast<decltype(&name)>(dlsym(loader, #name))
  cl_platform_id platform = nullptr;
  cl_device_id device = nullptr;
  std::array<char, 1024> name{};
  KILN_OPENCL(clGetPlatformIDs)(1, &platform, nullptr);
  KILN_OPENCL(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr);
  KILN_OPENCL(clGetDeviceInfo)(device, CL_DEVICE_NAME, name.size() - 1, name.data(), nullptr);
  return name.data();
}

std::vector<NamedTensor> expectedOutputs(const fs::path& folder, const std::vector<Tensor>& inputs,
                                         KilnOptions options) {
  const fs::path module = folder / "direct.so";
  const fs::path cache = folder / "direct.npz";
  if (fs::exists(cache) && fs::last_write_time(cache) > fs::last_write_time(module)) return readNpz(cache);
  std::vector<NamedTensor> outputs;
  for (Tensor& output : Module(module, options).run(inputs))
    outputs.push_back({std::to_string(outputs.size()), std::move(output)});
  writeNpz(cache, outputs);
  return outputs;
}

double worstError(const Inference& inference, const std::vector<NamedTensor>& expected) {
  constexpr double kWhollyWrong = 1e30;  // JSON has no infinity.
  double worst = 0;
  const std::vector<Tensor> outputs = inference.outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& right = expected.at(i).tensor;
    worst = std::max(worst,
                     outputs[i].shape() == right.shape() ? relativeError(outputs[i], right) : kWhollyWrong);
  }
  return std::min(worst, kWhollyWrong);
}

Json kernelSeconds(Inference& inference) {
  Json seconds = Json::array();
  for (const KilnTiming& timing : inference.profile())
    seconds.push_back(static_cast<double>(timing.duration_ns) * 1e-9);
  return seconds;
}

// A failure of the baselines escapes: it is the machine's, not the trial's.
Json compare(const fs::path& trialPath, KilnOptions options) {
  Module startModule(trialPath.parent_path() / "start.so", options);
  const std::vector<PortInfo>& ports = startModule.info().inputs;
  const std::vector<Tensor> inputs = completeInputs(ports, GivenInputs(ports.size()));
  const std::vector<NamedTensor> expected = expectedOutputs(trialPath.parent_path(), inputs, options);
  Inference start(startModule, inputs);
  Clock::time_point began = Clock::now();
  start.run();
  const bool isCpu = startModule.info().target.starts_with("cpu");
  alarm((isCpu ? 10 : kDriverSeconds) + static_cast<unsigned>(30 * kFewestRuns * secondsSince(began)));

  try {
    Module trialModule(trialPath, options);
    Inference trial(trialModule, inputs);
    trial.run();
    Json result = {{"start_error", worstError(start, expected)},
                   {"trial_error", worstError(trial, expected)},
                   {"simulated", isSimulator()},
                   {"device", openClDevice()}};
    began = Clock::now();
    for (int run = 0; run < kFewestRuns || (run < kMostRuns && secondsSince(began) < kEnoughSeconds); ++run) {
      result["start"].push_back(kernelSeconds(start));
      result["trial"].push_back(kernelSeconds(trial));
    }
    return result;
  } catch (const UserError& error) {
    return {{"failure", error.what()}};
  }
}

void save(const std::string& trialPath, const Json& result) {
  const std::string path = trialPath + ".json", earlier = fs::exists(path) ? readFile(path) : "";
  writeFile(path, earlier + result.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n");
}

bool measureInChild(const std::string& trialPath, KilnOptions options) {
  const pid_t child = fork();
  if (child < 0) fail("cannot start a process: {}", std::strerror(errno));
  if (child == 0) {
    save(trialPath, compare(fs::absolute(trialPath), options));
    std::_Exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (!WIFSIGNALED(status)) return WEXITSTATUS(status) == 0;
  const int signal = WTERMSIG(status);
  save(trialPath, {{"failure", signal == SIGALRM ? "it passed the time limit"
                                                 : fmt::format("it crashed: {}", strsignal(signal))}});
  return true;
}

bool measure(const std::string& trialPath, KilnOptions options, int repeats) {
  fs::remove(trialPath + ".json");
  for (int i = 0; i < repeats; ++i) {
    if (!measureInChild(trialPath, options)) return false;
  }
  return true;
}

}  // namespace
}  // namespace kiln

int main(int argc, char** argv) {
  std::vector<std::string> words(argv + 1, argv + argc);
  KilnOptions options{};
  int repeats = 1;
  while (words.size() >= 2 && (words[0] == "--threads" || words[0] == "--repeat")) {
    (words[0] == "--threads" ? options.threads : repeats) = std::atoi(words[1].c_str());
    words.erase(words.begin(), words.begin() + 2);
  }
  if (words.empty() || words[0].starts_with('-') || repeats < 1) {
    std::fputs(
        "usage: kiln-measure [--threads N] [--repeat N] TRIAL.so...\n"
        "Times the trials that `kiln tune --export` wrote.\n",
        stderr);
    return 2;
  }
  try {
    for (const std::string& trial : words) {
      if (!kiln::measure(trial, options, repeats)) return 1;
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
