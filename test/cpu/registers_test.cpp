// A register tile fills the processor's registers, so LLVM has to keep everything else out of its loop.
#include <gmock/gmock.h>

#include <filesystem>

#include "lib/driver/compiler.h"
#include "lib/support/file.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/text.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

/// The instructions from each label to a jump, where they are many multiply-adds and no other arithmetic.
std::vector<std::string> productLoopsIn(const std::string& assembly) {
  std::vector<std::string> loops;
  for (const std::string& block : split(assembly, ':')) {
    const auto count = [&](const char* mnemonic) {
      return std::ranges::count_if(split(block, '\n'),
                                   [&](const std::string& line) { return line.starts_with(mnemonic); });
    };
    if (count("\tvfmadd231ps") >= 24 && count("\tvaddps") == 0)
      loops.push_back(block.substr(0, block.find("\tj")));
  }
  return loops;
}

TEST(RegisterTile, KeepsItsSumsBesideWinogradsConstants) {
  Case c;
  c.output(convolve(c.input({1, 32, 8, 8, 8}), c.weight({48, 32, 3, 3, 3})));
  const TemporaryFolder folder;
  CompileOptions options = forcing("winograd.f4x2x4:rows=4,vectors=3,staged=1,block_tiles=16");
  options.arch = "znver3";
  options.dumpDir = folder.file("dump");
  compile({clone(c.model.graph), c.model.outputNames}, options, folder.file("model.so"));
  std::string assembly;
  for (const auto& file : std::filesystem::recursive_directory_iterator(options.dumpDir)) {
    if (file.path().extension() == ".s") assembly += readFile(file.path());
  }
  const auto spills = testing::ContainsRegex(R"(%ymm[0-9]+, [-0-9]*\(%rsp\))");
  EXPECT_THAT(productLoopsIn(assembly), testing::ElementsAre(testing::Not(spills)));
}

}  // namespace
}  // namespace kiln::test
