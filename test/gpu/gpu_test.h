// Fixtures for tests that run on the CUDA test driver and on the machine's first OpenCL device.
#pragma once

#include <dlfcn.h>

#include <cstdlib>

#include "lib/driver/compiler.h"
#include "lib/support/file.h"
#include "lib/support/output_file.h"
#include "lib/support/temporary_folder.h"
#include "test/harness/harness.h"

namespace kiln::test {

/// Null if it was not built. Once it is loaded, modules find it by its name.
inline void* cudaSim() { return dlopen(KILN_CUDA_SIM, RTLD_NOW); }

struct OnCuda : testing::Test {
  void SetUp() override {
    if (cudaSim() == nullptr) GTEST_SKIP() << "the CUDA test driver needs cuda.h; run tools/bootstrap";
  }
};

/// The parameter is "opencl" or a CUDA architecture.
struct OnGpu : OnCuda, testing::WithParamInterface<std::string> {
  void SetUp() override {
    if (GetParam() != "opencl") OnCuda::SetUp();
  }

  static CompileOptions options(const std::string& forced = "") {
    CompileOptions options =
        GetParam() == "opencl" ? CompileOptions{"opencl"} : CompileOptions{"cuda", GetParam()};
    if (!forced.empty()) options.selection.forced = {forced};
    return options;
  }
};

struct Lowered {
  std::string arch, precision;
  double bound;  ///< For one product.
};
inline const auto kEachTensorCore =
    testing::Values(Lowered{"sm_80", "tf32", 5e-4}, Lowered{"sm_75", "fp16", 5e-4},
                    Lowered{"sm_90", "bf16", 4e-3}, Lowered{"sm_120", "fp16", 5e-4});
inline std::string nameOfLowered(const testing::TestParamInfo<Lowered>& info) {
  return info.param.arch + "_" + info.param.precision;
}

struct OnTensorCores : OnCuda, testing::WithParamInterface<Lowered> {
  static CompileOptions options(const std::string& forced) {
    return {.target = "cuda",
            .arch = GetParam().arch,
            .precision = GetParam().precision,
            .selection = {.forced = {forced}}};
  }
};

/// A case's module, and its dumps, in a folder of its own.
struct CompiledCase {
  CompiledCase(const Case& c, CompileOptions options) {
    options.dumpDir = folder.path();
    compile({clone(c.model.graph), c.model.outputNames}, options, path);
  }

  TemporaryFolder folder;
  std::string path = folder.file("case.so");
};

/// Overwrites the last `from` in a module's file.
inline void patchModule(const std::string& path, const std::string& from, const std::string& to) {
  std::string bytes = readFile(path);
  writeFile(path, bytes.replace(bytes.rfind(from), to.size(), to));
}

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) { setenv(name, value.c_str(), 1); }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { unsetenv(name_); }

 private:
  const char* name_;
};

/// Whether two functions take and return things of the same kinds and sizes, and so are called alike.
template <typename A, typename B>
constexpr bool kPassedAlike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B> &&
                              std::is_floating_point_v<A> == std::is_floating_point_v<B>;
template <typename Ours, typename... OurParameters, typename Theirs, typename... TheirParameters>
constexpr bool calledAlike(Ours (*)(OurParameters...), Theirs (*)(TheirParameters...)) {
  return kPassedAlike<Ours, Theirs> && (kPassedAlike<OurParameters, TheirParameters> && ...);
}

inline std::string nameOfTarget(const testing::TestParamInfo<std::string>& info) { return info.param; }

}  // namespace kiln::test
