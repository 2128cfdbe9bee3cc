// The machine code for AMX: on a processor that has it, and otherwise under an emulator.
#include <algorithm>

#include "lib/driver/compiler.h"
#include "lib/module/module.h"
#include "lib/reference/evaluator.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "lib/target/cpu_spec.h"
#include "test/cpu/amx_emulator.h"
#include "test/harness/quantized.h"

namespace kiln::test {
namespace {

using namespace ops;

class Amx : public testing::Test {
 protected:
  void SetUp() override {
    if (!hostCpu().has("avx512bf16"))
      GTEST_SKIP() << "the code around AMX's instructions needs AVX-512 with BF16";
  }

  /// Every product of the model sums over `steps` tiles.
  void expectRight(const std::string& precision, const std::vector<std::string>& forced, double bound,
                   int steps) {
    const TemporaryFolder folder;
    const std::string path = folder.file("model.so");
    const Plan plan = compile(
        {clone(c.model.graph), c.model.outputNames},
        {.arch = "sapphirerapids+amx", .precision = precision, .selection = {.forced = forced}}, path);
    const auto usesTiles = [](const KernelSummary& kernel) {
      return kernel.config.find("dot=10") != std::string::npos ||
             kernel.config.find("dot=11") != std::string::npos;
    };
    EXPECT_TRUE(std::ranges::any_of(plan.kernels, usesTiles));
    const bool emulates = !hostCpu().has("amx-tile");
    if (emulates) hideNeedForAmx(path);
    const AmxEmulator emulator;
    const Tensor result = Module(path, {.threads = 1, .skip_checksums = 1}).run(c.inputs)[0];
    EXPECT_LE(relativeError(result, evaluate(c.model.graph, c.inputs)[0]), bound);
    if (!emulates) return;
    EXPECT_GT(AmxEmulator::counts().stores, 0);
    EXPECT_EQ(AmxEmulator::counts().products, AmxEmulator::counts().stores * steps);
  }

  Val bytes(const Shape& shape) { return centered(c.input(shape, DType::U8), c.g.scalar(DType::U8, 3)); }

  Case c;

 private:
  // Swaps the names of the extensions that this processor may lack for others of their length.
  static void hideNeedForAmx(const std::string& path) {
    std::string module = readFile(path);
    for (const std::string_view name : {"amx-bf16", "amx-int8", "amx-tile", "avxvnni"}) {
      // The runtime's own table of extensions comes before the payload's list.
      const size_t listed = module.rfind(std::string(name) + '\0');
      if (listed != std::string::npos)
        module.replace(listed, name.size(), name.size() == 8 ? "avx512bw" : "avx512f");
    }
    writeFile(path, module);
  }
};

TEST_F(Amx, MultipliesBrainFloats) {
  c.output(matmul(c.input({37, 250}), c.weight({250, 40})));
  expectRight("bf16", {"bf16.amx"}, 3e-3, 8);
}

TEST_F(Amx, ConvolvesBrainFloatsOfAnyChannelCount) {
  c.output(convolve(c.input({2, 45, 7, 9}), c.weight({21, 45, 3, 3}), {.strides = {2, 1}}));
  expectRight("bf16", {"direct.bf16.amx"}, 3e-3, 18);
}

TEST_F(Amx, MultipliesAtWinogradsPoints) {
  c.output(convolve(c.input({1, 64, 5, 6, 7}), c.weight({24, 64, 3, 3, 3})));
  expectRight("bf16", {"winograd.bf16.f2x2x2"}, 6e-3, 2);
}

TEST_F(Amx, IsChosenForBytesOfAnyChannelCount) {
  c.output(convolve(bytes({1, 119, 12, 11}), cast(c.weight({70, 119, 3, 3}, DType::I8), DType::I32)));
  expectRight("fp32", {}, 0, 18);
}

}  // namespace
}  // namespace kiln::test
