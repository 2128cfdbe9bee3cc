#include "tools/cli/compile_flags.h"

#include <algorithm>
#include <charconv>

#include "lib/module/tensor_files.h"
#include "lib/support/error.h"
#include "lib/support/text.h"

namespace kiln::cli {
namespace {

/// A flag's value of the form NAME=SIZES, where the name may hold anything.
struct NamedSizes {
  std::string name;
  Ints sizes;

  NamedSizes(const std::string& text, char separator, std::string_view flag, std::string_view example) {
    const size_t equals = text.rfind('=');
    bool valid = equals != std::string::npos;
    name = text.substr(0, equals);
    for (const std::string& part : valid&& equals + 1 < text.size()
                                       ? split(text.substr(equals + 1), separator)
                                       : std::vector<std::string>{}) {
      const auto parsed = std::from_chars(part.data(), part.data() + part.size(), sizes.emplace_back());
      valid =
          valid && parsed.ec == std::errc() && parsed.ptr == part.data() + part.size() && sizes.back() >= 0;
    }
    if (!valid) fail("cannot read {} {}; write it like {}", flag, text, example);
  }
};

ImportOptions importOptions(const CompileFlags& flags) {
  ImportOptions options;
  for (const std::string& text : flags.inputShapes) {
    const NamedSizes shape(text, 'x', "--input-shape", "image=1x3x224x224");
    options.inputShapes[shape.name] = shape.sizes;
  }
  for (const std::string& text : flags.dims) {
    const auto [name, sizes] = NamedSizes(text, ':', "--dim", "batch=8 or batch=1:8:64");
    if ((sizes.size() != 1 && sizes.size() != 3) || !std::ranges::is_sorted(sizes)) {
      fail("--dim {} needs one size, or MIN:TYPICAL:MAX in rising order", text);
    }
    options.dims[name] = {sizes.front(), sizes[sizes.size() / 2], sizes.back()};
  }
  for (const std::string& text : flags.constants) {
    const size_t equals = text.rfind('=');
    if (equals == std::string::npos) fail("cannot read --const {}; write it like axes=axes.npy", text);
    options.constants[text.substr(0, equals)] =
        readTensorFile(text.substr(equals + 1), text.substr(0, equals));
  }
  return options;
}

// For `kiln inspect`. Paths are left out, so that the module's bytes do not depend on them.
std::vector<std::pair<std::string, std::string>> recordOf(const CompileFlags& flags) {
  std::vector<std::pair<std::string, std::string>> record = {{"-O", std::to_string(flags.level)}};
  for (const std::string& value : flags.inputShapes) record.emplace_back("--input-shape", value);
  for (const std::string& value : flags.dims) record.emplace_back("--dim", value);
  for (const std::string& value : flags.constants)
    record.emplace_back("--const", value.substr(0, value.rfind('=')));
  for (const std::string& value : flags.disabledPasses) record.emplace_back("--disable-pass", value);
  for (const std::string& value : flags.forcedImpls) record.emplace_back("--force-impl", value);
  for (const std::string& value : flags.keptInFp32) record.emplace_back("--keep-fp32", value);
  if (flags.maxWeightGrowth > 0)
    record.emplace_back("--max-weight-growth", fmt::format("{}", flags.maxWeightGrowth));
  return record;
}

}  // namespace

CompileOptions toOptions(const CompileFlags& flags) {
  CompileOptions options{.target = flags.target,
                         .arch = flags.arch,
                         .precision = flags.precision,
                         .import = importOptions(flags),
                         .level = flags.level,
                         .disabledPasses = flags.disabledPasses,
                         .selection = {.forced = flags.forcedImpls, .keptInFp32 = flags.keptInFp32},
                         .module = {.buildOptions = recordOf(flags)},
                         .dumpDir = flags.dumpDir};
  if (flags.maxWeightGrowth > 0) options.selection.maxWeightGrowth = flags.maxWeightGrowth;
  return options;
}

}  // namespace kiln::cli
