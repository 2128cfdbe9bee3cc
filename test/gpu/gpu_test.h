// Fixtures for tests that run on the CUDA test driver and on the machine's first OpenCL device.
#pragma once

#include <dlfcn.h>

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

inline std::string nameOfTarget(const testing::TestParamInfo<std::string>& info) { return info.param; }

}  // namespace kiln::test
