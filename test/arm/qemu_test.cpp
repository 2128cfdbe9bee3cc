// Modules cross-compiled for AArch64, run under QEMU. KILN_ARM_CASE names another ONNX test folder to run.
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "lib/driver/compiler.h"
#include "lib/module/tensor_files.h"
#include "lib/support/file.h"
#include "test/harness/harness.h"

namespace kiln::test {
namespace {

TEST(AArch64, TheDemoNetworkIsRightUnderQemu) {
  if (access("/usr/bin/qemu-aarch64", X_OK) != 0 || access("/usr/aarch64-linux-gnu/lib/libc.so", R_OK) != 0) {
    GTEST_SKIP() << "needs qemu-user and libc6-dev-arm64-cross, which tools/bootstrap test installs on x86";
  }
  const std::string source = std::getenv("KILN_SOURCE_DIR");
  const std::string model =
      std::getenv("KILN_ARM_CASE") != nullptr ? std::getenv("KILN_ARM_CASE") : source + "/models/demo3d";
  const Tensor input = readTensorFile(model + "/test_data_set_0/input_0.pb");
  const Tensor expected = readTensorFile(model + "/test_data_set_0/output_0.pb");
  const TemporaryFolder folder;
  writeFile(folder.file("input"),
            {reinterpret_cast<const char*>(input.bytes()), static_cast<size_t>(input.byteSize())});

  for (const char* impl : {"winograd", "direct"}) {
    compileFile(model + "/model.onnx", {.arch = "neoverse-n1", .selection = {.forced = {impl}}},
                folder.file("model.so"));
    const std::string command = fmt::format(
        "cd '{}' && {} --target=aarch64-linux-gnu -fuse-ld=lld -I. '{}/test/arm/filter.c' ./model.so -o "
        "filter && "
        "qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH=. ./filter <input >output",
        folder.path(), KILN_CLANG, source);
    ASSERT_EQ(std::system(command.c_str()), 0);
    const std::string bytes = readFile(folder.file("output"));
    const Tensor actual(DType::F32, expected.shape());
    ASSERT_EQ(std::ssize(bytes), actual.byteSize());
    std::memcpy(actual.bytes(), bytes.data(), bytes.size());
    EXPECT_LT(relativeError(actual, expected), kModelBound) << impl;
  }
}

}  // namespace
}  // namespace kiln::test
