// kiln tune
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>

#include "lib/support/error.h"
#include "lib/support/temporary_folder.h"
#include "lib/tune/tuner.h"
#include "tools/cli/compile_flags.h"
#include "tools/cli/display.h"
#include "tools/cli/own_files.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

volatile std::sig_atomic_t interrupted = 0;

void finishOnInterrupt() {
  static void (*onSecondInterrupt)(int) = nullptr;
  onSecondInterrupt = std::signal(SIGINT, [](int) {
    interrupted = 1;
    std::signal(SIGINT, onSecondInterrupt);
  });
}

class Progress {
 public:
  explicit Progress(double budget) : budget_(budget) {}

  double elapsed() const { return std::chrono::duration<double>(Clock::now() - began_).count(); }

  void show(int trials, double gain) {
    constexpr int kWidth = 30;
    constexpr double kSecondsPerLine = 10;
    const double done = std::min(elapsed() / budget_, 1.0);
    const std::string status =
        fmt::format("{} trials, {:.0f} s left, {:.1f}% saved", trials, budget_ * (1 - done), 100 * gain);
    if (onTerminal_) {
      std::fprintf(stderr, "\r\033[K[%-*s] %s", kWidth,
                   std::string(static_cast<size_t>(done * kWidth), '#').c_str(), status.c_str());
    } else if (elapsed() >= nextLine_) {
      std::fprintf(stderr, "%s\n", status.c_str());
      nextLine_ = elapsed() + kSecondsPerLine;
    }
  }

  void clear() const {
    if (onTerminal_) std::fputs("\r\033[K", stderr);
  }

 private:
  Clock::time_point began_ = Clock::now();
  double budget_;
  double nextLine_ = 0;
  bool onTerminal_ = isatty(STDERR_FILENO) != 0;
};

void printResults(const tune::Tuner& tuner) {
  std::vector<Row> rows = {{"node", "count", "before ms", "after ms", "tried", "implementation"}};
  for (const tune::Workload& workload : tuner.workloads()) {
    const tune::Variant& winner = workload.winner();
    rows.push_back({displayName(workload.name), std::to_string(workload.nodes.size()),
                    fmt::format("{:.3f}", 1e3 * workload.seconds),
                    fmt::format("{:.3f}", 1e3 * workload.seconds * workload.winningRatio()),
                    std::to_string(workload.tried.size()),
                    winner == workload.start ? "as before" : tune::toString(winner)});
  }
  printTable(rows, "lrrrrl");
}

void parseShard(const std::string& text, tune::TuneOptions& options) {
  char extra = 0;
  if (std::sscanf(text.c_str(), "%6d/%6d%c", &options.shard, &options.shards, &extra) != 2 ||
      options.shard < 1 || options.shard > options.shards) {
    fail("cannot read --shard {}; write it like 2/8, counting from 1", text);
  }
  --options.shard;
}

void search(tune::Tuner& tuner, Progress& progress, double budget) {
  finishOnInterrupt();
  tuner.interrupted = [] { return interrupted != 0; };
  // Stops in time for one more trial, which checks the winners together.
  double trialSeconds = 0;
  for (int trials = 1; interrupted == 0 && (trials == 1 || progress.elapsed() + 2 * trialSeconds < budget);
       ++trials) {
    const double before = progress.elapsed();
    if (!tuner.step()) break;
    trialSeconds = progress.elapsed() - before;
    progress.show(trials, tuner.gain());
  }
  const double ratio = interrupted != 0 ? 0 : tuner.finish();
  progress.clear();
  printResults(tuner);
  if (ratio > 0) fmt::print("The tuned model takes {:.1f}% of the untuned one's time.\n", 100 * ratio);
}

}  // namespace

int tune(const TuneArguments& arguments) {
  Progress progress(arguments.seconds);
  const TemporaryFolder scratch;
  const std::string runner = fs::read_symlink("/proc/self/exe").replace_filename("kiln-measure");
  const std::string& exchange =
      arguments.exportFolder.empty() ? arguments.importFolder : arguments.exportFolder;
  tune::TuneOptions options{
      .compile = toOptions(arguments.flags),
      .recordsPath = arguments.records,
      .folder = exchange.empty() ? scratch.path() : exchange,
      .measure = [&](const std::string& trial) { return tune::measure(runner, trial, arguments.threads); },
      .warn =
          [&](const std::string& message) {
            progress.clear();
            std::fprintf(stderr, "warning: %s\n", message.c_str());
          }};
  if (options.compile.typicalThreads == 0) options.compile.typicalThreads = arguments.threads;
  options.compile.import.repeatsDraws = true;  // Trials are compared by their outputs.
  parseShard(arguments.shard, options);
  requireTuningRecords(arguments.records);
  claimTrialFolder(exchange);
  claimDumpFolder(options.compile.dumpDir);
  std::error_code error;
  if (!arguments.exportFolder.empty()) fs::create_directories(exchange, error);

  tune::Tuner tuner(importModel(arguments.model, options.compile.import), options);
  if (tuner.workloads().empty()) {
    fmt::print("The model has no op with a schedule, so there is nothing to tune.\n");
  } else if (!arguments.importFolder.empty()) {
    tuner.importTrials();
    printResults(tuner);
  } else {
    tuner.writeBaselines();
    arguments.exportFolder.empty() ? search(tuner, progress, arguments.seconds)
                                   : tuner.exportTrials(arguments.trials);
  }
  return kSuccess;
}

}  // namespace kiln::cli
