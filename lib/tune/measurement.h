// What `kiln-measure` found out about a trial module, beside the module that tuning started from.
#pragma once

#include <string>
#include <vector>

namespace kiln::tune {

struct Measurement {
  std::string failure;
  /// Against the module without Winograd, the worst of the outputs.
  double startError = 0, trialError = 0;
  /// The device is a simulator, whose times say nothing of a real one.
  bool simulated = false;
  /// The seconds of each kernel in each run. The two modules ran in turn.
  std::vector<std::vector<double>> start, trial;
  std::string device;  ///< Its name, if it is an OpenCL one.
};

/// Reads the file that `kiln-measure` writes beside a trial module, which has a line for each repeat.
std::vector<Measurement> readMeasurements(const std::string& trialPath);

/// Runs the program at `runner` on one trial.
Measurement measure(const std::string& runner, const std::string& trialPath, int threads);

struct Ratio {
  double value, noise;
};
/// The median of trial[i] / start[i]. Pairing the runs cancels a machine's drift.
Ratio pairedRatio(const std::vector<double>& trial, const std::vector<double>& start);

}  // namespace kiln::tune
