#include "tools/cli/tvm_spellings.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "lib/support/error.h"
#include "lib/support/text.h"
#include "lib/target/target.h"

namespace kiln::cli {
namespace {

// These steer TVM's schedules, and say nothing about what the machine can run.
constexpr std::array kHints = {
    "device", "keys",      "max_num_threads", "max_shared_memory_per_block", "max_threads_per_block",
    "model",  "num-cores", "thread_warp_size"};

/// A kind, and then options of the form -NAME=VALUE.
struct TvmTarget {
  std::string kind;
  std::map<std::string, std::string> options;

  explicit TvmTarget(const std::string& text) {
    for (const std::string& word : split(text, ' ')) {
      if (kind.empty()) {
        kind = word;
      } else if (!word.empty()) {
        const size_t name = word.find_first_not_of('-'), equals = word.find('=');
        if (name == 0 || equals == std::string::npos) fail("write '{}' like -mcpu=skylake-avx512", word);
        options[word.substr(name, equals - name)] = word.substr(equals + 1);
      }
    }
  }

  /// Empty if the option is not there.
  std::string take(const std::string& name) {
    const auto option = options.extract(name);
    return option ? option.mapped() : "";
  }
};

/// Sets `os` if the triple names Windows.
std::string takeCpu(TvmTarget& target, std::string& os) {
  const std::string triple = target.take("mtriple"), family = triple.substr(0, triple.find('-'));
  const auto names = [&](const char* system) { return triple.find(system) != std::string::npos; };
  const bool isArm = family == "aarch64" || family == "arm64";
  const bool isWindows = names("windows") || names("win32") || names("mingw");
  if (!triple.empty() && ((!isArm && family != "x86_64") || !(names("linux") || (isWindows && !isArm))))
    fail("-mtriple must be Linux on x86_64 or aarch64, or Windows on x86_64");
  if (!triple.empty() && !os.empty() && isWindows != (os == "windows"))
    fail("{} is not a triple for {}", triple, os);
  if (isWindows) os = "windows";
  std::string arch = target.take("mcpu");
  if (arch == "native" || arch == "generic") arch.clear();
  if (arch.empty() && !triple.empty() && !isWindows) arch = isArm ? "aarch64" : "x86-64";
  if (names("android")) arch += "-android";

  const CpuSpec cpu = makeTarget("cpu", arch, "fp32", 0, os).cpu;
  if (!triple.empty() && cpu.isX86() == isArm) fail("{} is not a CPU for {}", arch, triple);
  for (const std::string& attribute : split(target.take("mattr"), ',')) {
    if (!attribute.empty() && !(attribute[0] == '+' && cpu.has(attribute.substr(1))))
      fail("Kiln takes its instructions from the CPU's name; drop {} from -mattr, and give -mcpu", attribute);
  }
  return arch;
}

void translateTarget(CompileFlags& flags) {
  TvmTarget target(flags.target);
  std::string arch;
  if (target.kind == "llvm") {
    target.kind = "cpu";
    arch = takeCpu(target, flags.os);
  } else if (target.kind == "cuda") {
    arch = target.take("arch");
  } else if (target.kind == "opencl" && target.take("device") == "adreno") {
    target.kind = "adreno";
  } else if (const std::string hint = suggestion(target.kind, {"llvm"}); !hint.empty()) {
    fail("unknown target '{}'{}", target.kind, hint);
  } else {
    makeTarget(target.kind);  // An unknown kind is worth more words than its options.
  }
  for (const char* hint : kHints) target.take(hint);
  if (!target.options.empty())
    fail("Kiln has nothing like -{} for this target; leave it out", target.options.begin()->first);
  if (!arch.empty() && !flags.arch.empty()) fail("it names the architecture already; drop --arch");
  if (!arch.empty()) flags.arch = arch;
  flags.target = target.kind;
}

/// "x:[1, 3] y:[2]" gives "x=1x3" and "y=2". A name may hold colons.
std::vector<std::string> translateShapes(std::string_view text) {
  std::vector<std::string> shapes;
  for (size_t name = 0; (name = text.find_first_not_of(" ,")) != std::string_view::npos;) {
    const size_t open = text.find('[', name), colon = text.rfind(':', open), close = text.find(']', open);
    if (close == std::string_view::npos || colon == std::string_view::npos ||
        text.find_first_not_of(' ', colon + 1) != open ||
        text.find_first_not_of("0123456789, ", open + 1) != close) {
      fail("write it like \"x:[1,3,224,224] mask:[1,77]\"");
    }
    std::string sizes(text.substr(open + 1, close - open - 1));
    std::erase(sizes, ' ');
    std::ranges::replace(sizes, ',', 'x');
    shapes.push_back(fmt::format("{}={}", text.substr(name, colon - name), sizes));
    text.remove_prefix(close + 1);
  }
  return shapes;
}

}  // namespace

CompileFlags withoutTvmSpellings(CompileFlags flags) {
  if (flags.target == "llvm" || flags.target.find(' ') != std::string::npos)
    withContext("--target " + quote(flags.target), [&] { translateTarget(flags); });
  for (const std::string& text : std::exchange(flags.tvmInputShapes, {})) {
    std::ranges::move(withContext("--input-shapes " + quote(text), [&] { return translateShapes(text); }),
                      std::back_inserter(flags.inputShapes));
  }
  return flags;
}

}  // namespace kiln::cli
