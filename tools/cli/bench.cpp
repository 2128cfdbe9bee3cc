// kiln bench
#include <nlohmann/json.hpp>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "lib/module/guessed_sizes.h"
#include "lib/module/integrity.h"
#include "lib/support/error.h"
#include "lib/support/output_file.h"
#include "lib/support/parallel.h"
#include "lib/support/protected_files.h"
#include "lib/support/statistics.h"
#include "lib/support/text.h"
#include "tools/cli/compile_flags.h"
#include "tools/cli/display.h"
#include "tools/cli/load.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::ordered_json;
constexpr int kFewestRuns = 3;

class Stopwatch {
 public:
  double milliseconds() const {
    return std::chrono::duration<double, std::milli>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

struct Measurements {
  double loadMs = 0, firstRunMs = 0;
  std::vector<double> runMs;
  std::vector<double> kernelMs;  ///< Medians; empty without --profile.
  int64_t activationBytes = 0;
  double copyRate = 0;  ///< In GB/s read and written; 0 unless a CPU module was profiled.
  Sizes sizes;          ///< Of the symbols in the inputs that were made up.
};

template <typename Action>
void repeatFor(double seconds, Action action) {
  const Stopwatch total;
  for (int64_t runs = 0; runs < kFewestRuns || total.milliseconds() < seconds * 1e3; ++runs) action();
}

double timeRun(Inference& inference) {
  const Stopwatch watch;
  inference.run();
  return watch.milliseconds();
}

std::vector<double> timeKernels(Inference& inference, double seconds) {
  std::vector<std::vector<double>> samples;
  repeatFor(seconds, [&] {
    const std::vector<KilnTiming> timings = inference.profile();
    samples.resize(timings.size());
    for (size_t i = 0; i < timings.size(); ++i)
      samples[i].push_back(static_cast<double>(timings[i].duration_ns) / 1e6);
  });
  std::vector<double> medians;
  std::ranges::transform(samples, std::back_inserter(medians), median);
  return medians;
}

void saveTrace(const std::string& path, const ModuleInfo& info, const std::vector<KilnTiming>& timings) {
  Json events = Json::array();
  for (size_t i = 0; i < timings.size(); ++i) {
    const KernelInfo& kernel = info.kernels.at(i);
    if (timings[i].launches == 0) continue;
    events.push_back(
        {{"name", kernel.name},
         {"cat", kernel.impl},
         {"ph", "X"},
         {"pid", 0},
         {"tid", 0},
         {"ts", static_cast<double>(timings[i].start_ns) / 1e3},
         {"dur", static_cast<double>(timings[i].duration_ns) / 1e3},
         {"args", {{"config", kernel.config}, {"nodes", kernel.nodes}, {"launches", timings[i].launches}}}});
  }
  writeFile(path, Json{{"traceEvents", events}}.dump() + "\n");
}

double billionsPerSecond(double amount, double ms) { return ms > 0 ? amount / ms / 1e6 : 0; }

// What plain copying reaches on as many threads, with buffers too large for the caches.
double measureCopyRate(int threads) {
  constexpr int64_t kBytes = 128 << 20;
  constexpr int kTrials = 3;
  const std::vector<char> from(kBytes, 1);
  std::vector<char> to(kBytes);
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Stopwatch watch;
    parallelFor(threads, [&](int64_t i) {
      std::copy_n(&from[kBytes / threads * i], kBytes / threads, &to[kBytes / threads * i]);
    });
    best = std::max(best, billionsPerSecond(2 * kBytes, watch.milliseconds()));
  }
  return best;
}

// A generic kernel has little arithmetic, so one that matters should keep up with memory.
bool isSlowGeneric(const ModuleInfo& info, const Measurements& measured, size_t kernel) {
  const double ms = measured.kernelMs[kernel];
  return info.kernels.at(kernel).impl.find(".generic.") != std::string::npos &&
         ms > 0.05 * std::reduce(measured.kernelMs.begin(), measured.kernelMs.end()) &&
         billionsPerSecond(info.kernels[kernel].bytes, ms) < measured.copyRate / 2;
}

void printJson(const ModuleInfo& info, const Measurements& measured) {
  Json report = {{"median_ms", median(measured.runMs)},
                 {"min_ms", std::ranges::min(measured.runMs)},
                 {"max_ms", std::ranges::max(measured.runMs)},
                 {"runs", measured.runMs.size()},
                 {"load_ms", measured.loadMs},
                 {"first_run_ms", measured.firstRunMs},
                 {"activation_bytes", measured.activationBytes},
                 {"target", info.target},
                 {"sizes", measured.sizes}};
  for (size_t i = 0; i < measured.kernelMs.size(); ++i) {
    const KernelInfo& kernel = info.kernels.at(i);
    const double ms = measured.kernelMs[i];
    report["kernels"].push_back({{"name", kernel.name},
                                 {"impl", kernel.impl},
                                 {"config", kernel.config},
                                 {"nodes", kernel.nodes},
                                 {"median_ms", ms},
                                 {"gflops", billionsPerSecond(kernel.flops, ms)},
                                 {"gbytes_per_second", billionsPerSecond(kernel.bytes, ms)},
                                 {"slow_generic", isSlowGeneric(info, measured, i)}});
  }
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void printProfile(const ModuleInfo& info, const Measurements& measured) {
  const std::vector<double>& kernelMs = measured.kernelMs;
  const double total = std::reduce(kernelMs.begin(), kernelMs.end());
  std::vector<Row> rows = {{"ms", "%", "GFLOP/s", "GB/s", "kernel", "impl", "config"}};
  for (size_t i = 0; i < kernelMs.size(); ++i) {
    const KernelInfo& kernel = info.kernels.at(i);
    const double ms = kernelMs[i];
    rows.push_back({fmt::format("{:.3f}", ms), fmt::format("{:.1f}", total > 0 ? 100 * ms / total : 0),
                    fmt::format("{:.1f}", billionsPerSecond(kernel.flops, ms)),
                    fmt::format("{:.1f}", billionsPerSecond(kernel.bytes, ms)), displayName(kernel.name),
                    kernel.impl, kernel.config});
  }
  rows.push_back({fmt::format("{:.3f}", total), "", "", "", "total"});
  printTable(rows, "rrrrlll");
  for (size_t i = 0; i < kernelMs.size(); ++i) {
    if (!isSlowGeneric(info, measured, i)) continue;
    fmt::print(
        "slow: {} is generic, takes over 5% of the time, and moves less than half of the {:.1f} GB/s that a "
        "copy does\n",
        displayName(info.kernels[i].name), measured.copyRate);
  }
  fmt::print("\n");
}

void printText(const ModuleInfo& info, const Measurements& measured) {
  if (!measured.kernelMs.empty()) printProfile(info, measured);
  fmt::print("median {:.3f} ms (min {:.3f}, max {:.3f}, {} runs)\n", median(measured.runMs),
             std::ranges::min(measured.runMs), std::ranges::max(measured.runMs), measured.runMs.size());
  fmt::print("load {:.3f} ms, first run {:.3f} ms, activations {}\n", measured.loadMs, measured.firstRunMs,
             displayBytes(measured.activationBytes));
  if (!measured.sizes.empty()) fmt::print("with {}\n", displayName(kiln::toString(measured.sizes)));
}

Sizes chosenSizes(const std::vector<std::string>& dims, const std::vector<PortInfo>& inputs,
                  const GivenInputs& given) {
  std::vector<std::string> symbols;
  for (const PortInfo& port : inputs) {
    for (const DimInfo& dim : port.dims) {
      if (!dim.name.empty() && std::ranges::count(symbols, dim.name) == 0) symbols.push_back(dim.name);
    }
  }
  const Sizes chosen = pinnedSizes(dims), shown = sizesShownBy(inputs, given);
  for (const auto& [name, size] : chosen) {
    if (std::ranges::count(symbols, name) == 0) {
      fail("--dim names '{}', but the module has no such symbol (it has {}){}", name,
           symbols.empty() ? "none" : join(symbols, ", "), suggestion(name, symbols));
    }
    if (shown.contains(name) && shown.at(name) != size)
      fail("--dim {}={} disagrees with an --input, in which it is {}", name, size, shown.at(name));
  }
  return chosen;
}

}  // namespace

int bench(const BenchArguments& arguments) {
  verifyChecksums(arguments.module.path);
  const Stopwatch loading;
  Module module = load(arguments.module);
  Measurements measured{.loadMs = loading.milliseconds()};
  const ModuleInfo& info = module.info();
  const GivenInputs given = readInputs(info.inputs, arguments.module.inputs);
  const Sizes chosen = chosenSizes(arguments.dims, info.inputs, given);
  const Sizes guessed = guessSizes(module, given, chosen);
  measured.sizes = chosen;
  measured.sizes.insert(guessed.begin(), guessed.end());
  requireReplaceable(arguments.trace);

  const auto measure = [&] {
    Inference inference(module, completeInputs(info.inputs, given, 0, measured.sizes));
    measured.firstRunMs = timeRun(inference);
    repeatFor(arguments.seconds, [&] { measured.runMs.push_back(timeRun(inference)); });
    measured.activationBytes = module.activationBytes();
    if (arguments.profile) measured.kernelMs = timeKernels(inference, arguments.seconds);
    if (arguments.profile && info.target.starts_with("cpu"))
      measured.copyRate =
          measureCopyRate(arguments.module.threads > 0 ? arguments.module.threads : availableCores());
    if (!arguments.trace.empty()) saveTrace(arguments.trace, info, inference.profile());
  };
  withContext(arguments.module.path, [&] { blamingGuesses(guessed, measure); });
  arguments.json ? printJson(info, measured) : printText(info, measured);
  return kSuccess;
}

}  // namespace kiln::cli
