// kiln-segment: runs a module that was compiled with --scan on NIfTI files.
#include <CLI/CLI.hpp>

#include <chrono>
#include <csignal>
#include <future>

#include "tools/segment/cases.h"
#include "tools/segment/segmenter.h"
#include "tools/segment/system.h"

namespace kiln::segment {
namespace {

struct Arguments {
  std::string module, input, output;
  bool writesVolumes = false, skipsDone = false;
  KilnOptions options{.size = sizeof(KilnOptions)};
};

// A signal stops the run at its next report of progress, so that no partial file stays behind.
volatile std::sig_atomic_t receivedSignal = 0;

void noteSignal(int signal) {
  receivedSignal = signal;
  std::signal(signal, SIG_DFL);
}

/// Shows a scan's progress on a terminal, until it is destroyed.
class ProgressLine {
 public:
  explicit ProgressLine(std::string title) : title_(std::move(title)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (width_ > 0) std::fprintf(stderr, "\r%*s\r", width_, "");
  }

  void show(double fraction) {
    if (!errorsGoToTerminal()) return;
    // Unlike printf, fmt shows UTF-8 on Windows's console.
    const std::string line = fmt::format("\r{}: {:3.0f}%", title_, 100 * fraction);
    fmt::print(stderr, "{}", line);
    width_ = static_cast<int>(line.size());
  }

 private:
  std::string title_;
  int width_ = 0;
};

void write(const fs::path& path, bool isGzipped, const std::function<void(NewFile&)>& fill) {
  withFile(path, [&] {
    NewFile file(path, isGzipped);
    fill(file);
    file.commit();
  });
}

void segmentOne(Segmenter& segmenter, const Case& job, Scan scan, const std::string& title,
                bool writesVolumes) {
  withFile(job.labels,
           [&] { NewFile(job.labels, false); });  // A folder that is not writable fails before the run.
  ProgressLine line(title);
  const Labels labels = withFile(job.channels.begin()->second, [&] {
    return segmenter.run(scan, [&](double fraction) {
      line.show(fraction);
      return receivedSignal == 0;
    });
  });
  write(job.labels, job.isGzipped(), [&](NewFile& file) {
    writeLabels(file, scan.geometry, labels.data, labels.bytesEach, scan.placement);
  });
  if (!writesVolumes) return;
  const std::string volumes = segmenter.measure(labels, scan.geometry);
  write(job.volumes(), false, [&](NewFile& file) { file.write(volumes.data(), volumes.size()); });
}

/// Returns the exit status.
int segmentAll(const Arguments& arguments) {
  const fs::path module = pathOf(arguments.module);
  Segmenter segmenter = withFile(module, [&] { return Segmenter(module, arguments.options); });
  std::vector<Case> cases =
      findCases(pathOf(arguments.input), pathOf(arguments.output), segmenter.format().channels);
  const size_t skipped = std::erase_if(cases, [&](const Case& job) {
    return arguments.skipsDone && fs::exists(job.labels) &&
           (!arguments.writesVolumes || fs::exists(job.volumes()));
  });
  if (skipped > 0) fmt::print("{} of {} scans are done already\n", skipped, skipped + cases.size());

  const auto startReading = [&](size_t number) {
    if (number == cases.size()) return std::future<Scan>();
    return std::async(std::launch::async,
                      [&, number] { return readScan(cases[number].files(), segmenter.format()); });
  };
  std::future<Scan> next = startReading(0);
  int failures = 0;
  for (size_t i = 0; i < cases.size() && receivedSignal == 0; ++i) {
    const auto start = std::chrono::steady_clock::now();
    next.wait();
    std::future<Scan> current = std::exchange(next, startReading(i + 1));
    const std::string title = fmt::format("[{}/{}] {}", i + 1, cases.size(), textOf(cases[i].labels));
    try {
      segmentOne(segmenter, cases[i], current.get(), title, arguments.writesVolumes);
      fmt::print("{}: {:.1f} s\n", title,
                 std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
      std::fflush(stdout);
    } catch (const UserError& error) {
      fmt::print(stderr, "error: {}\n", error.what());
      ++failures;
    } catch (const std::bad_alloc&) {
      fmt::print(stderr, "error: {}: there is not enough memory for it\n",
                 textOf(cases[i].channels.begin()->second));
      ++failures;
    }
  }
  if (failures > 0 && cases.size() > 1)
    fmt::print(stderr, "error: {} of {} scans failed\n", failures, cases.size());
  return receivedSignal != 0 ? 128 + receivedSignal : failures > 0 ? 1 : 0;
}

int run(int argc, char** argv) {
  constexpr int kUsageStatus = 2;
  CLI::App app("Segments NIfTI scans with a module from `python -m kiln.nnunet`.", "kiln-segment");
  Arguments arguments;
  app.set_version_flag("--version", "kiln-segment " KILN_VERSION);
  app.add_option("module", arguments.module, "The compiled model")->required();
  app.add_option("-i,--input", arguments.input, "A scan, or a folder of CASE_0000.nii.gz and so on")
      ->required();
  app.add_option("-o,--output", arguments.output, "A .nii.gz or .nii file, or a folder for CASE.nii.gz")
      ->required();
  app.add_flag("--volumes", arguments.writesVolumes,
               "Also write each label's name and volume to CASE.volumes.json");
  app.add_flag("--skip-done", arguments.skipsDone, "Skip the scans whose results are there");
  app.add_option("--threads", arguments.options.threads, "For a CPU (default: one for each core)");
  app.add_option("--device", arguments.options.device, "The number of the GPU");
  app.add_option("--platform", arguments.options.platform, "The number of the OpenCL platform");
  try {
    const std::vector<std::string> words = argumentsInUtf8(argc, argv);
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));  // CLI11 takes them from the back.
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, noteSignal);
  return segmentAll(arguments);
}

}  // namespace
}  // namespace kiln::segment

int main(int argc, char** argv) {
  try {
    return kiln::segment::run(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
