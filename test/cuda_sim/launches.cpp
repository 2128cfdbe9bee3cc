// The test driver's modules and launches.
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "lib/support/error.h"
#include "test/cuda_sim/images.h"
#include "test/cuda_sim/machine.h"
#include "test/cuda_sim/ptx/decoder.h"
#include "test/cuda_sim/ptx/runner.h"

using namespace kiln;
using namespace kiln::sim;

struct CUfunc_st {
  std::string name;
  ptx::Program program;
  int mostSharedBytes = 48 << 10;
  int sharedBytesOfGpu = 0;
};
struct CUmod_st {
  std::string text;
  ptx::Module parsed;
  std::map<std::string_view, uint64_t> addresses;
  std::map<std::string, CUfunc_st> functions;

  ~CUmod_st() {
    for (const auto& [name, address] : addresses) machine.memory.release(address);
  }
};

namespace {

/// The CUDA release that first had a version of PTX, by the ISA's release notes: 12040 for 8.4.
int releaseOf(int ptxVersion) {
  const int minor = ptxVersion % 10 + (ptxVersion >= 86 && ptxVersion <= 88 ? 1 : 0);
  return (ptxVersion / 10 + 4) * 1000 + minor * 10;
}

// A cubin needs a driver of its major version, and a GPU of its own family; on Tegra, exactly its own. PTX
// runs on any later GPU, but only if the driver is as new as it is.
void requireCompatible(bool isCubin, const ptx::Module& code) {
  const int gpu = architecture();
  const bool isTegra = gpu == 87 || gpu == 110;
  require(code.architecture <= gpu, CUDA_ERROR_NO_BINARY_FOR_GPU);
  if (!isCubin)
    return require(releaseOf(code.version) <= driverVersion(), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  require(isTegra ? code.architecture == gpu : code.architecture / 10 == gpu / 10,
          CUDA_ERROR_NO_BINARY_FOR_GPU);
  require(releaseOf(code.version) / 1000 <= driverVersion() / 1000, CUDA_ERROR_INVALID_IMAGE);
}

uint64_t place(const ptx::Declaration& variable) {
  if (variable.space == ".shared" && variable.bytes == 0) return 0;  // The dynamic shared memory.
  if (variable.space != ".global") fail("the variable {} is of an unknown kind", variable.name);
  const uint64_t address = machine.memory.allocate(variable.bytes);
  std::vector<uint8_t> contents = variable.contents;
  contents.resize(variable.bytes);
  std::memcpy(reinterpret_cast<void*>(address), contents.data(), contents.size());
  return address;
}

void report(const char* path, const std::string& name, const ptx::Traffic& traffic) {
  std::ofstream(path, std::ios::app) << fmt::format(
      R"({{"launch": "{}", "requested_reads": {}, "requested_writes": {}, "distinct_reads": {}, )"
      R"("distinct_writes": {}, "load_conflicts": {}, "store_conflicts": {}}})"
      "\n",
      name, traffic.read.requested, traffic.written.requested, traffic.read.distinct,
      traffic.written.distinct, traffic.loadConflicts, traffic.storeConflicts);
}

void run(const CUfunc_st& function, const std::vector<uint64_t>& parameters, ptx::Grid grid) {
  const char* counts = std::getenv("KILN_CUDA_SIM_COUNTS");
  ptx::Traffic traffic;
  try {
    ptx::runGrid(function.program, parameters, grid, machine.memory, counts != nullptr ? &traffic : nullptr);
  } catch (const UserError& error) {
    fmt::print(stderr, "CUDA test driver: in {}, {}\n", function.name, error.what());
    machine.context.stickyError = CUDA_ERROR_LAUNCH_FAILED;
  }
  if (counts != nullptr) report(counts, function.name, traffic);
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* bytes) {
  return inContext([&] {
    const Image image = identify(bytes);
    const auto loaded = std::make_shared<CUmod_st>();
    loaded->parsed = ptx::parse(loaded->text = image.ptx);
    requireCompatible(image.isCubin, loaded->parsed);
    for (const ptx::Declaration& variable : loaded->parsed.variables)
      loaded->addresses[variable.name] = place(variable);
    machine.ptxLoads += image.isCubin ? 0 : 1;
    machine.objects[*module = loaded.get()] = loaded;
  });
}

CUresult cuModuleUnload(CUmodule module) { return release(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return inContext([&] {
    const auto found = live(module).parsed.functions.find(name);
    require(found != module->parsed.functions.end(), CUDA_ERROR_NOT_FOUND);
    const auto decode = [&] { return ptx::decode(module->parsed, found->second, module->addresses); };
    *function = &module->functions.emplace(name, CUfunc_st{name, withContext(name, decode)}).first->second;
    // A machine that nobody chose has the shared memory of the one that the module was made for.
    (*function)->sharedBytesOfGpu = sharedBytesOr(module->parsed.architecture);
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return inContext([&] {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
            value <= sharedBytesOr(kRoomiestGpu));
    function->mostSharedBytes = std::min(value, function->sharedBytesOfGpu);
  });
}

Work kiln::sim::launchOf(const CUDA_KERNEL_NODE_PARAMS& launch) {
  constexpr int64_t kMostThreads = 1024, kMostParameterBytes = 4096;
  const ptx::Program& program = launch.func->program;
  require(launch.gridDimY == 1 && launch.gridDimZ == 1 && launch.blockDimY == 1 && launch.blockDimZ == 1 &&
              launch.extra == nullptr,
          CUDA_ERROR_NOT_SUPPORTED);
  require(launch.gridDimX > 0 && launch.gridDimX <= INT32_MAX && launch.blockDimX > 0 &&
          launch.blockDimX <= std::min(program.mostThreads, kMostThreads));
  require(launch.sharedMemBytes <= launch.func->mostSharedBytes &&
          program.parameterCount * sizeof(uint64_t) <= kMostParameterBytes);
  std::vector<uint64_t> values;
  for (int i = 0; i < program.parameterCount; ++i)
    values.push_back(*static_cast<const uint64_t*>(launch.kernelParams[i]));
  return [=] { run(*launch.func, values, {launch.gridDimX, launch.blockDimX, launch.sharedMemBytes}); };
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX,
                        unsigned blockY, unsigned blockZ, unsigned sharedBytes, CUstream stream,
                        void** parameters, void** extra) {
  return inContext([&] {
    const Work work =
        launchOf({function, gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes, parameters, extra});
    idle(stream);
    enqueue(stream, work);
  });
}
