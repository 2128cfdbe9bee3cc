// A module's OpenCL device, against the machine's first platform and cl.h.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <gmock/gmock.h>

#include <filesystem>

#include "lib/module/module.h"
#include "lib/runtime/opencl_driver.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using namespace ops;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(OpenClDriver, IsDeclaredAsInItsHeader) {
  using namespace runtime::opencl;
#define KILN_COMPARE(Result, name, ...) \
  static_assert(calledAlike(static_cast<Result (*)(__VA_ARGS__)>(nullptr), decltype(&name){}));
  KILN_OPENCL_FUNCTIONS(KILN_COMPARE)
#define KILN_COMPARE_CONSTANT(name, theirs, value) EXPECT_EQ(name, theirs);
  KILN_OPENCL_CONSTANTS(KILN_COMPARE_CONSTANT)
  EXPECT_EQ(sizeof(ImageFormat), sizeof(cl_image_format));
  EXPECT_EQ(sizeof(ImageDescription), sizeof(cl_image_desc));
  EXPECT_EQ(offsetof(ImageDescription, height), offsetof(cl_image_desc, image_height));
}

struct OpenClRuntime : testing::Test {
  static Case& build(Case& c) {
    c.output(c.input({3, 64}) * c.weight({64}));
    return c;
  }

  Case c;
  CompiledCase file{build(c), {"opencl"}};
  std::vector<Tensor> expected = c.run();
};

TEST_F(OpenClRuntime, NamesWhatIsMissing) {
  EXPECT_THAT([&] { Module(file.path, {.platform = 40}); },
              ThrowsMessage<UserError>(HasSubstr("no OpenCL platform 40")));
  EXPECT_THAT([&] { Module(file.path, {.device = 40}); },
              ThrowsMessage<UserError>(HasSubstr("has no device 40")));
}

TEST_F(OpenClRuntime, SaysWhenThereIsNoPlatform) {
  const TemporaryFolder noVendors;
  const std::string log = file.folder.file("log");
  const std::string command =
      fmt::format("OCL_ICD_VENDORS={} '{}' bench {} 2>{}", noVendors.path(), KILN_PROGRAM, file.path, log);
  EXPECT_EQ(WEXITSTATUS(std::system(command.c_str())), 1);
  EXPECT_THAT(readFile(log), HasSubstr("there is no OpenCL platform; install"));
}

// A library that is loaded first stands in for one of the device's properties.
TEST(OpenClLimits, ADeviceThatFallsShortIsRefusedByName) {
  Case c;
  c.output(softmax(matmul(convolve(c.input({1, 4, 8, 8}), c.weight({64, 4, 3, 3})), c.weight({8, 8})), {3}));
  const CompiledCase file(c, {"adreno"});
  const std::string log = file.folder.file("log");
  for (const auto& [property, message] : {std::pair(CL_DEVICE_IMAGE_SUPPORT, "has no images"),
                                          {CL_DEVICE_IMAGE2D_MAX_WIDTH, "an image needs"},
                                          {CL_DEVICE_MAX_PARAMETER_SIZE, "bytes of arguments"}}) {
    const std::string command = fmt::format("ZERO_PROPERTY={} LD_PRELOAD='{}' '{}' bench {} 2>{}", property,
                                            KILN_LESSER_DEVICE, KILN_PROGRAM, file.path, log);
    EXPECT_EQ(WEXITSTATUS(std::system(command.c_str())), 1);
    EXPECT_THAT(readFile(log), HasSubstr(message));
  }
}

TEST(OpenClLimits, ATypeThatTheDeviceLacksIsRefusedByName) {
  Case c;
  c.output(c.input({3}, DType::F64) * 2);
  const CompiledCase file(c, {"opencl"});
  std::string bytes = readFile(file.path);
  bytes.replace(bytes.find("#ifndef cl_khr_fp64"), 19, "#ifndef cl_khr_none");  // No device has this one.
  writeFile(file.path, bytes);
  EXPECT_THAT([&] { Module module(file.path, {.skip_checksums = 1}); },
              ThrowsMessage<UserError>(HasSubstr("lacks the type f64")));
}

TEST_F(OpenClRuntime, AFailedBuildCarriesItsLog) {
  std::string bytes = readFile(file.path);
  bytes.replace(bytes.find("= BLOCK;"), 8, "= BLECK;");
  writeFile(file.path, bytes);
  EXPECT_THAT([&] { Module module(file.path, {.skip_checksums = 1}); },
              ThrowsMessage<UserError>(HasSubstr("BLECK")));
}

TEST_F(OpenClRuntime, CachesItsProgramAndSurvivesADamagedEntry) {
  const TemporaryFolder cache;
  const auto run = [&] { return Module(file.path, {.cache_folder = cache.path().c_str()}).run(c.inputs); };
  EXPECT_EQ(run(), expected);
  const std::filesystem::path entry = *std::filesystem::directory_iterator(cache.path());
  const auto written = std::filesystem::last_write_time(entry);
  EXPECT_EQ(run(), expected);
  EXPECT_TRUE(std::filesystem::last_write_time(entry) == written);

  std::string bytes = readFile(entry);
  bytes[bytes.size() / 2] ^= 1;
  writeFile(entry, bytes);
  EXPECT_EQ(run(), expected);
  EXPECT_TRUE(readFile(entry) != bytes);
}

TEST_F(OpenClRuntime, TakesTheCallersQueueAndBuffers) {
  cl_platform_id platform = nullptr;
  cl_device_id device = nullptr;
  ASSERT_EQ(clGetPlatformIDs(1, &platform, nullptr), CL_SUCCESS);
  ASSERT_EQ(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr), CL_SUCCESS);
  cl_context context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, nullptr);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, nullptr);
  const Tensor actual(DType::F32, {3, 64});
  const size_t bytes = actual.byteSize();
  cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, 4096, nullptr, nullptr);
  int64_t shape[] = {3, 64};
  const DLTensor x{buffer, {kDLOpenCL, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 4};
  DLTensor y = x;
  y.byte_offset = 2048;

  Module module(file.path, {.stream = queue});
  clEnqueueWriteBuffer(queue, buffer, CL_FALSE, x.byte_offset, bytes, c.inputs[0].bytes(), 0, nullptr,
                       nullptr);
  module.check(module.api().run(module.context(), &x, &y, nullptr));
  clEnqueueReadBuffer(queue, buffer, CL_TRUE, y.byte_offset, bytes, actual.bytes(), 0, nullptr, nullptr);
  EXPECT_EQ(actual, expected[0]);
  clReleaseMemObject(buffer);
  clReleaseCommandQueue(queue);
  clReleaseContext(context);
}

}  // namespace
}  // namespace kiln::test
