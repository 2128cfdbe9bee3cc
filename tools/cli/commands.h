// The subcommands. Each has a file of its own, takes its parsed arguments, and returns an exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kiln::cli {

enum ExitStatus { kSuccess = 0, kBadInput = 1, kBadUsage = 2, kBug = 70 };

/// Of `compile` and `verify`.
struct WindowFlags {
  std::string package;  ///< Empty without --window.
  std::optional<double> overlap;
  std::string blend;
  std::vector<int64_t> mirroredAxes;
  std::vector<std::string> ensemble;
  bool argmax = false;
  std::string padding;
  std::optional<double> paddingValue;
  std::string scan;  ///< A JSON file, or empty.
};

/// What `compile`, `verify` and `tune` share.
struct CompileFlags {
  std::string target = "cpu";
  std::string arch;
  std::string os;
  std::string precision = "fp32";
  std::vector<std::string> inputShapes, dims, constants, disabledPasses, forcedImpls, keptInFp32;
  std::vector<std::string> tvmInputShapes;
  int level = 3;
  double maxWeightGrowth = 0;
  std::string seedInput;
  int typicalThreads = 0;
  bool plainWeights = false;
  std::string dumpDir, cacheDir;
  WindowFlags windows;
};

/// What `compile` and `verify` share.
struct RecordFlags {
  std::string path;
  bool required = false;
};

struct CompileArguments {
  std::string model;
  std::string output;
  CompileFlags flags;
  RecordFlags records;
  std::string name = "model";
  std::string soname;
  bool separateWeights = false;
  int64_t flashBudget = 0, ramBudget = 0;
  std::string manifest, depfile;
  bool listPasses = false, timePasses = false;
  std::vector<std::string> printBefore, printAfter;
  std::string stopAfter, profile;
};

struct TuneArguments {
  std::string model;
  std::string records;
  CompileFlags flags;
  double seconds = 300;
  int threads = 0;
  std::string shard = "1/1";
  std::string exportFolder, importFolder;
  int trials = 8;
};

struct VerifyArguments {
  std::vector<std::string> models;
  CompileFlags flags;
  RecordFlags records;
  std::vector<std::string> inputs;
  unsigned seed = 0;
  double tolerance = -1;  ///< Negative: by the precision.
  bool kernels = false, json = false;
  std::string caseFolder;
};

/// What `run` and `bench` share.
struct ModuleArguments {
  std::string path;
  std::vector<std::string> inputs;
  int threads = 0;
  int device = 0;
  int platform = 0;
};

struct RunArguments {
  ModuleArguments module;
  std::string output;
};

struct BenchArguments {
  ModuleArguments module;
  std::vector<std::string> dims;
  double seconds = 2;
  bool profile = false;
  bool json = false;
  std::string trace;
};

struct InspectArguments {
  std::string path;
  bool json = false;
};

int compile(const CompileArguments& arguments);
int verify(const VerifyArguments& arguments);
int tune(const TuneArguments& arguments);
int run(const RunArguments& arguments);
int bench(const BenchArguments& arguments);
int inspect(const InspectArguments& arguments);

/// Parses the words after the program's name, and runs the subcommand that they ask for.
int dispatch(std::vector<std::string> words);

}  // namespace kiln::cli
