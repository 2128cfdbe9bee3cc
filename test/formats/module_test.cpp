// Modules of each released format must keep working. Never write these files again; add one for a new format.
#include "lib/module/module.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace kiln {
namespace {

// It computes y = relu(x * [[1, 2, 3], [4, -5, 6]]) for x of shape [rows, 2], on any x86-64.
TEST(Formats, AModuleOfFormatOneIsDescribedAndRuns) {
  const std::string path = std::string(std::getenv("KILN_SOURCE_DIR")) + "/test/formats/format1.module";
  const ModuleInfo info = readModuleInfo(path);
  EXPECT_EQ(info.inputs.at(0).dims.at(0).name, "rows");
  EXPECT_EQ(info.kernels.at(0).nodes, (std::vector<std::string>{"product", "relu"}));
#ifdef __x86_64__
  const std::vector<Tensor> outputs = Module(path).run({Tensor::ofDoubles(DType::F32, {2, 2}, {1, 1, 2, 0})});
  EXPECT_TRUE(outputs.at(0) == Tensor::ofDoubles(DType::F32, {2, 3}, {5, 0, 9, 2, 4, 6}));
#else
  GTEST_SKIP() << "the module holds x86-64 code";
#endif
}

}  // namespace
}  // namespace kiln
