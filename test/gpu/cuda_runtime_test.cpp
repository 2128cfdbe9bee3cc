// A module's CUDA device, against the test driver and cuda.h.
#include <gmock/gmock.h>

#include <set>

#include "lib/module/module.h"
#include "lib/runtime/cuda_driver.h"
#include "lib/support/error.h"
#include "lib/support/file.h"
#include "test/gpu/cuda_driver.h"

namespace kiln::test {
namespace {

using namespace ops;
using testing::HasSubstr;

TEST(CudaDriver, IsDeclaredAsInItsHeader) {
#define KILN_COMPARE(name, suffix, ...)                                                      \
  static_assert(calledAlike(static_cast<int (*)(__VA_ARGS__)>(nullptr), decltype(&name){})); \
  if (#name != std::string("cuEventElapsedTime")) EXPECT_STREQ(#name suffix, KILN_SYMBOL(name));
  using namespace runtime::cuda;
  using runtime::cuda::Address;
  KILN_CUDA_FUNCTIONS(KILN_COMPARE)
  EXPECT_EQ(kErrorOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(kErrorNoBinaryForGpu, CUDA_ERROR_NO_BINARY_FOR_GPU);
  EXPECT_EQ(kComputeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(kComputeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_EQ(kMostSharedBytesOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_EQ(kMostDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_EQ(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
  EXPECT_EQ(kDeviceMemory, CU_MEMORYTYPE_DEVICE);
}

TEST(CudaDriver, HasItsStructuresLaidOutAsInItsHeader) {
  using namespace runtime::cuda;
#define KILN_EXPECT_ALIKE(Ours, field, Theirs, theirField)  \
  EXPECT_EQ(std::pair(sizeof(Ours), offsetof(Ours, field)), \
            std::pair(sizeof(Theirs), offsetof(Theirs, theirField)))
  KILN_EXPECT_ALIKE(KernelNode, parameters, CUDA_KERNEL_NODE_PARAMS, kernelParams);
  KILN_EXPECT_ALIKE(ClearNode, width, CUDA_MEMSET_NODE_PARAMS, width);
  KILN_EXPECT_ALIKE(CopyNode, to.device, CUDA_MEMCPY3D, dstDevice);
  KILN_EXPECT_ALIKE(CopyNode, bytes, CUDA_MEMCPY3D, WidthInBytes);
}

// cudaTypedefs.h has a type for each version of a function, named after the release that brought it.
TEST(CudaDriver, HasEveryFunctionInCuda12) {
  const std::string typedefs = readFile(KILN_CUDA_INCLUDE "/cudaTypedefs.h");
  const auto firstRelease = [&](const std::string& name, const std::string& suffix) {
    std::set<int> releases;
    const std::string stem = "PFN_" + name + "_v";
    for (size_t at = 0; (at = typedefs.find(stem, at)) != std::string::npos;)
      releases.insert(std::stoi(typedefs.substr(at += stem.size(), 5)));
    return suffix.empty() ? *releases.begin() : *releases.rbegin();
  };
  EXPECT_EQ(firstRelease("cuEventElapsedTime", "_v2"), 12080);
#define KILN_EXPECT_OLD(name, suffix, ...) EXPECT_LE(firstRelease(#name, suffix), 12000) << #name;
  KILN_CUDA_FUNCTIONS(KILN_EXPECT_OLD)
}

int64_t counter(const char* name) { return reinterpret_cast<int64_t (*)()>(dlsym(cudaSim(), name))(); }

/// Two kernels with weights, for sm_86.
struct CudaRuntime : OnCuda {
  static Case& build(Case& c) {
    c.output(softmax(matmul(c.input({c.symbol("n", 3), 64}), c.weight({64, 64})), {1}));
    return c;
  }
  void TearDown() override { EXPECT_EQ(counter("kilnSimLiveObjects"), 0); }

  void expectRefusal(const std::string& part, KilnOptions options = {}) const {
    EXPECT_THAT([&] { Module(file.path, options).run(c.inputs); },
                testing::ThrowsMessage<UserError>(HasSubstr(part)));
  }

  Case c;
  CompiledCase file{build(c), {"cuda", "sm_86"}};
};

TEST_F(CudaRuntime, RunsOnLaterGpusOnly) {
  for (const char* architecture : {"86", "89", "90"}) {
    const ScopedVariable gpu("KILN_CUDA_SIM_ARCH", architecture);
    EXPECT_LT(relativeError(Module(file.path).run(c.inputs)[0], c.run()[0]), kLayerBound);
  }
  const ScopedVariable gpu("KILN_CUDA_SIM_ARCH", "80");
  expectRefusal("compile it with --arch sm_80");
}

TEST_F(CudaRuntime, FallsBackToPtxWhereTegraRefusesTheCubin) {
  for (const auto& [architecture, ptxLoads] : {std::pair("89", 0), {"87", 1}}) {
    const ScopedVariable gpu("KILN_CUDA_SIM_ARCH", architecture);
    const int64_t before = counter("kilnSimPtxLoads");
    EXPECT_LT(relativeError(Module(file.path).run(c.inputs)[0], c.run()[0]), kLayerBound);
    EXPECT_EQ(counter("kilnSimPtxLoads") - before, ptxLoads);
  }
}

TEST_F(CudaRuntime, TheDefaultHasACubinFromTuringToBlackwell) {
  const CompiledCase byDefault(c, {"cuda"});
  const ScopedVariable driver("KILN_CUDA_SIM_VERSION",
                              std::to_string(readModuleInfo(byDefault.path).cudaDriver));
  const Tensor expected = c.run()[0];
  const int64_t before = counter("kilnSimPtxLoads");
  for (const char* architecture : {"75", "80", "86", "89", "90", "100", "103", "120", "121"}) {
    const ScopedVariable gpu("KILN_CUDA_SIM_ARCH", architecture);
    EXPECT_LT(relativeError(Module(byDefault.path).run(c.inputs)[0], expected), kLayerBound) << architecture;
  }
  EXPECT_EQ(counter("kilnSimPtxLoads"), before);
  EXPECT_THAT(makeTarget("cuda", "aarch64").gpu.architectures, testing::IsSupersetOf({87, 110}));
}

TEST_F(CudaRuntime, RefusesAGpuWithTooLittleSharedMemoryAtLoad) {
  Case large;
  large.output(matmul(large.input({256, 256}), large.weight({256, 128})));
  const std::string knobs = "matmul.tiled:tile_m=128,tile_n=128,tile_k=32,part_m=8,part_n=8,stages=4";
  const CompiledCase roomy(large, {.target = "cuda", .arch = "sm_80", .selection = {.forced = {knobs}}});
  const ScopedVariable gpu("KILN_CUDA_SIM_ARCH", "89");
  EXPECT_THAT([&] { Module{roomy.path}; }, testing::ThrowsMessage<UserError>(testing::AllOf(
                                               HasSubstr("shared memory"), HasSubstr("--arch sm_89"))));
}

TEST_F(CudaRuntime, TimesAKernelWithoutTheHostsLatency) {
  constexpr int64_t kDay = 86'400;
  const ScopedVariable latency("KILN_CUDA_SIM_LATENCY", std::to_string(kDay));
  Module module(file.path);
  for (const KilnTiming& timing : Inference(module, c.inputs).profile())
    EXPECT_LT(timing.duration_ns / 1'000'000'000, kDay / 2);
}

TEST_F(CudaRuntime, NamesWhatIsMissingAndLeaksNothing) {
  expectRefusal("no CUDA device 3", {.device = 3});
  {
    const ScopedVariable driver("KILN_CUDA_SIM_VERSION", "11080");
    expectRefusal("serves CUDA 11.8");
  }
  for (const int bytes : {100, 16384, 16384 + 256, 16384 + 1024, 16384 + 2048}) {
    const ScopedVariable memory("KILN_CUDA_SIM_MEMORY", std::to_string(bytes));
    expectRefusal("out of memory");
  }
}

TEST_F(CudaRuntime, ContextsShareTheWeights) {
  const ScopedVariable roomForOneCopy("KILN_CUDA_SIM_MEMORY", "32000");
  Module first(file.path), second(file.path);
  EXPECT_EQ(first.run(c.inputs), second.run(c.inputs));
}

TEST_F(CudaRuntime, ReplaysAGraphForShapesThatItHasSeen) {
  Module module(file.path);
  const std::vector<Tensor> other = {Tensor::ofDoubles(DType::F32, {1, 64}, std::vector(64, 0.5))};
  const std::vector<Tensor> first = module.run(c.inputs), second = module.run(other);
  const int64_t before = counter("kilnSimGraphLaunches");
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(module.run(c.inputs), first);
    EXPECT_EQ(module.run(other), second);
  }
  EXPECT_EQ(counter("kilnSimGraphLaunches"), before + 4);
  // Another thread's synchronisation would break a capture.
  EXPECT_EQ(counter("kilnSimCaptures"), 0);
  for (const KilnTiming& timing : Inference(module, c.inputs).profile()) EXPECT_GT(timing.duration_ns, 0);
}

TEST_F(CudaRuntime, TakesDeviceTensorsOnTheCallersStream) {
  const Tensor expected = Module(file.path).run(c.inputs)[0];
  const size_t bytes = expected.byteSize();
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  CUdeviceptr memory = 0;
  KILN_DRIVER(cuDevicePrimaryCtxRetain)(&context, 0);
  KILN_DRIVER(cuCtxPushCurrent)(context);
  KILN_DRIVER(cuStreamCreate)(&stream, 0);
  KILN_DRIVER(cuMemAlloc)(&memory, 4096);
  for (const uint64_t misalignment : {0, 4}) {
    Module module(file.path, {.stream = stream});
    int64_t shape[] = {3, 64};
    const DLTensor x{
        reinterpret_cast<void*>(memory), {kDLCUDA, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, misalignment};
    DLTensor y = x;
    y.byte_offset += 2048;
    const Tensor actual(DType::F32, {3, 64});
    KILN_DRIVER(cuMemcpyHtoDAsync)(memory + x.byte_offset, c.inputs[0].bytes(), bytes, stream);
    module.check(module.api().run(module.context(), &x, &y, nullptr));
    KILN_DRIVER(cuMemcpyDtoHAsync)(actual.bytes(), memory + y.byte_offset, bytes, stream);
    KILN_DRIVER(cuStreamSynchronize)(stream);
    EXPECT_EQ(actual, expected);
  }
  KILN_DRIVER(cuMemFree)(memory);
  KILN_DRIVER(cuStreamDestroy)(stream);
  KILN_DRIVER(cuCtxPopCurrent)(&context);
  KILN_DRIVER(cuDevicePrimaryCtxRelease)(0);
}

}  // namespace
}  // namespace kiln::test
