// kiln bench
#include <nlohmann/json.hpp>

#include <algorithm>
#include <chrono>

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
#include "tools/cli/roofline.h"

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

double billionsPerSecond(double amount, double ms) { return ms > 0 ? amount / ms / 1e6 : 0; }

/// One kernel in one run, with all the trips of the loops around it.
struct KernelTime {
  const KernelInfo& kernel;
  double ms = 0;  ///< The median.
  int64_t trips = 0;
  double shareOfRun = 0;
  std::optional<double> shareOfLimit;

  double gflops() const { return billionsPerSecond(kernel.flops * static_cast<double>(trips), ms); }
  double gbytes() const { return billionsPerSecond(kernel.bytes * static_cast<double>(trips), ms); }
  bool isSlow() const { return shareOfRun > 0.02 && shareOfLimit.value_or(1) < 0.25; }
};

struct Measurements {
  double loadMs = 0, firstRunMs = 0;
  std::vector<double> runMs;
  std::vector<KernelTime> kernels;  ///< Empty without --profile.
  int64_t activationBytes = 0;
  std::optional<Roofline> roofline;  ///< If a CPU module was profiled.
  Sizes sizes;                       ///< Of the symbols in the inputs that were made up.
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

std::vector<KernelTime> timeKernels(Inference& inference, const ModuleInfo& info, double seconds,
                                    const std::optional<Roofline>& roofline) {
  std::vector<std::vector<double>> samples(info.kernels.size());
  repeatFor(seconds, [&] {
    const std::vector<KilnTiming> timings = inference.profile();
    for (size_t i = 0; i < timings.size(); ++i)
      samples.at(i).push_back(static_cast<double>(timings[i].duration_ns) / 1e6);
  });
  std::vector<KernelTime> times;
  double total = 0;
  for (size_t i = 0; i < samples.size(); ++i)
    total += times.emplace_back(KernelTime{info.kernels[i], median(samples[i])}).ms;
  inference.observe([&](int kernel) { ++times.at(kernel).trips; });
  for (KernelTime& time : times) {
    if (time.ms == 0) continue;
    time.shareOfRun = time.ms / total;
    if (roofline)
      time.shareOfLimit = roofline->leastMs(time.kernel) * static_cast<double>(time.trips) / time.ms;
  }
  return times;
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
  if (const auto& limit = measured.roofline) {
    report["roofline"] = {{"gflops", limit->flops},
                          {"cache_gbytes_per_second", limit->cacheBytes},
                          {"memory_gbytes_per_second", limit->memoryBytes}};
  }
  for (const KernelTime& time : measured.kernels) {
    report["kernels"].push_back({{"name", time.kernel.name},
                                 {"impl", time.kernel.impl},
                                 {"config", time.kernel.config},
                                 {"nodes", time.kernel.nodes},
                                 {"median_ms", time.ms},
                                 {"trips", time.trips},
                                 {"gflops", time.gflops()},
                                 {"gbytes_per_second", time.gbytes()},
                                 {"share_of_limit", time.shareOfLimit ? Json(*time.shareOfLimit) : Json()},
                                 {"is_slow", time.isSlow()}});
  }
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void printProfile(const Measurements& measured) {
  std::vector<Row> rows = {{"ms", "%", "GFLOP/s", "GB/s", "of limit", "kernel", "impl", "config"}};
  double total = 0, traffic = 0;
  for (const KernelTime& time : measured.kernels) {
    total += time.ms;
    traffic += time.kernel.bytes * static_cast<double>(time.trips);
    rows.push_back({fmt::format("{:.3f}", time.ms), fmt::format("{:.1f}", 100 * time.shareOfRun),
                    fmt::format("{:.1f}", time.gflops()), fmt::format("{:.1f}", time.gbytes()),
                    time.shareOfLimit ? fmt::format("{:.0f}%", 100 * *time.shareOfLimit) : "",
                    displayName(time.kernel.name), time.kernel.impl, time.kernel.config});
  }
  rows.push_back({fmt::format("{:.3f}", total), "", "", "", "", "total"});
  printTable(rows, "rrrrrlll");
  if (const auto& limit = measured.roofline) {
    fmt::print("limits: {:.0f} GFLOP/s in f32, {:.1f} GB/s in cache, {:.1f} GB/s in memory\n", limit->flops,
               limit->cacheBytes, limit->memoryBytes);
    fmt::print("traffic: {} a run, which would take {:.3f} ms from memory\n",
               displayBytes(static_cast<int64_t>(traffic)), traffic / limit->memoryBytes / 1e6);
  }
  for (const KernelTime& time : measured.kernels) {
    if (!time.isSlow()) continue;
    fmt::print("slow: {} takes {:.0f}% of the time, at {:.0f}% of its limit\n", displayName(time.kernel.name),
               100 * time.shareOfRun, 100 * time.shareOfLimit.value_or(0));
  }
  fmt::print("\n");
}

void printText(const Measurements& measured) {
  if (!measured.kernels.empty()) printProfile(measured);
  fmt::print("median {:.3f} ms (min {:.3f}, max {:.3f}, {} runs)\n", median(measured.runMs),
             std::ranges::min(measured.runMs), std::ranges::max(measured.runMs), measured.runMs.size());
  fmt::print("load {:.3f} ms, first run {:.3f} ms, activations {}\n", measured.loadMs, measured.firstRunMs,
             displayBytes(measured.activationBytes));
  if (!measured.sizes.empty()) fmt::print("with {}\n", displayName(kiln::toString(measured.sizes)));
}

bool hasTypicalSizes(const std::vector<PortInfo>& ports, const std::vector<Tensor>& inputs) {
  return std::ranges::equal(ports, inputs, [](const PortInfo& port, const Tensor& input) {
    return std::ranges::equal(port.dims, input.shape(), {}, &DimInfo::typical);
  });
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
    const std::vector<Tensor> inputs = completeInputs(info.inputs, given, 0, measured.sizes);
    Inference inference(module, inputs);
    measured.firstRunMs = timeRun(inference);
    repeatFor(arguments.seconds, [&] { measured.runMs.push_back(timeRun(inference)); });
    measured.activationBytes = module.activationBytes();
    // A module counts its kernels' work at the typical sizes, so only those can be held against a limit.
    if (arguments.profile && info.target.starts_with("cpu") && hasTypicalSizes(info.inputs, inputs))
      measured.roofline =
          Roofline::measure(arguments.module.threads > 0 ? arguments.module.threads : availableCores());
    if (arguments.profile)
      measured.kernels = timeKernels(inference, info, arguments.seconds, measured.roofline);
    if (!arguments.trace.empty()) saveTrace(arguments.trace, info, inference.profile());
  };
  withContext(arguments.module.path, [&] { blamingGuesses(guessed, measure); });
  arguments.json ? printJson(info, measured) : printText(measured);
  return kSuccess;
}

}  // namespace kiln::cli
