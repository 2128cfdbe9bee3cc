#include "lib/tune/measurement.h"

#include <nlohmann/json.hpp>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstring>

#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/statistics.h"
#include "lib/support/text.h"

namespace kiln::tune {
namespace {

Measurement parseMeasurement(const std::string& line, const std::string& path) {
  try {
    const auto json = nlohmann::json::parse(line);
    if (json.contains("failure")) return {.failure = json.at("failure")};
    Measurement measurement{"",
                            json.at("start_error"),
                            json.at("trial_error"),
                            json.at("simulated"),
                            json.at("start"),
                            json.at("trial"),
                            json.value("device", "")};
    if (measurement.start.empty() || measurement.start.size() != measurement.trial.size())
      fail("{} holds no pairs of runs", path);
    return measurement;
  } catch (const nlohmann::json::exception& error) {
    fail("{} is not a result of kiln-measure: {}", path, error.what());
  }
}

}  // namespace

std::vector<Measurement> readMeasurements(const std::string& trialPath) {
  const std::string path = trialPath + ".json";
  std::vector<Measurement> all;
  for (const std::string& line : split(readFile(path), '\n')) {
    if (!line.empty()) all.push_back(parseMeasurement(line, path));
  }
  if (all.empty()) fail("{} is empty; run kiln-measure again", path);
  return all;
}

Measurement measure(const std::string& runner, const std::string& trialPath, int threads) {
  std::vector<std::string> words = {runner, "--threads", std::to_string(threads), trialPath};
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t child = 0;
  if (const int error = posix_spawn(&child, runner.c_str(), nullptr, nullptr, arguments.data(), environ)) {
    fail("cannot start '{}': {}; it is installed beside kiln", runner, std::strerror(error));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFSIGNALED(status)) return {.failure = "the runner was stopped"};
  if (WEXITSTATUS(status) != 0)
    fail("cannot measure on this machine; export the trials with --export and measure them on the device");
  return readMeasurements(trialPath)[0];
}

Ratio pairedRatio(const std::vector<double>& trial, const std::vector<double>& start) {
  constexpr double kClockTick = 1e-9;
  std::vector<double> ratios;
  for (size_t run = 0; run < trial.size(); ++run)
    ratios.push_back((trial[run] + kClockTick) / (start[run] + kClockTick));
  const double middle = median(ratios);
  for (double& ratio : ratios) ratio = std::fabs(ratio - middle);
  // For normal scatter, this many median deviations make the standard error of a median of one sample.
  constexpr double kDeviationsPerError = 1.86;
  return {middle, kDeviationsPerError * median(ratios) / std::sqrt(ratios.size())};
}

}  // namespace kiln::tune
