// The test driver on PTX that Kiln did not write, against values from the PTX ISA.
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "lib/support/file.h"
#include "lib/support/temporary_folder.h"
#include "test/gpu/cuda_driver.h"

namespace kiln::test {
namespace {

using testing::Each;
using testing::HasSubstr;

struct PtxRunner : OnCuda {
  static constexpr int kThreads = 64, kSharedBytes = 8192;

  /// Runs one block. `body` has its thread's number in %t and its word's address in %out, and leaves that
  /// word in %r0. Returns what the driver reported.
  std::string run(const std::string& body) {
    const std::string ptx = R"(
      .version 8.0
      .target sm_80
      .address_size 64
      .extern .shared .align 16 .b8 cells[];
      .visible .entry test(.param .u64 words) {
        .reg .pred %p<9>;  .reg .b32 %r<9>;  .reg .b64 %d<9>;  .reg .b32 %t;  .reg .b64 %out;
        mov.u32 %t, %tid.x;  ld.param.u64 %out, [words];  mad.wide.u32 %out, %t, 4, %out;
      )" + body + "\n st.global.u32 [%out], %r0;  ret; }";
    CUcontext context = nullptr;
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    CUdeviceptr memory = 0;
    void* parameter = &memory;
    testing::internal::CaptureStderr();
    KILN_DRIVER(cuDevicePrimaryCtxRetain)(&context, 0);
    KILN_DRIVER(cuCtxPushCurrent)(context);
    KILN_DRIVER(cuMemAlloc)(&memory, sizeof(words));
    KILN_DRIVER(cuModuleLoadData)(&module, ptx.c_str());
    if (KILN_DRIVER(cuModuleGetFunction)(&function, module, "test") == CUDA_SUCCESS)
      KILN_DRIVER(cuLaunchKernel)(function, 1, 1, 1, kThreads, 1, 1, kSharedBytes, nullptr, &parameter,
                                  nullptr);
    KILN_DRIVER(cuMemcpyDtoHAsync)(words.data(), memory, sizeof(words), nullptr);
    KILN_DRIVER(cuStreamSynchronize)(nullptr);
    KILN_DRIVER(cuModuleUnload)(module);
    KILN_DRIVER(cuMemFree)(memory);
    KILN_DRIVER(cuCtxPopCurrent)(&context);
    KILN_DRIVER(cuDevicePrimaryCtxRelease)(0);
    return testing::internal::GetCapturedStderr();
  }

  nlohmann::json countsOf(const std::string& body) {
    const TemporaryFolder folder;
    const ScopedVariable counts("KILN_CUDA_SIM_COUNTS", folder.file("counts"));
    EXPECT_EQ(run(body), "");
    return nlohmann::json::parse(readFile(folder.file("counts")));
  }

  std::array<uint32_t, kThreads> words{};
};

TEST_F(PtxRunner, FollowsTheIsaAtItsEdges) {
  const std::vector<std::pair<std::string, uint32_t>> cases = {
      {"shl.b32 %r0, 1, 32;", 0},
      {"shr.s32 %r0, -8, 40;", 0xffffffff},
      {"mul.hi.s32 %r0, -2, 3;", 0xffffffff},
      {"bfe.s32 %r0, 0xf00, 8, 4;", 0xffffffff},
      {"bfe.u32 %r0, 0x80000000, 28, 8;", 8},
      {"bfi.b32 %r0, 0xabc, 0x11111111, 8, 8;", 0x1111bc11},
      {"prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741;", 0xff774411},
      {"shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3},
      {"dp4a.u32.s32 %r0, 0xff01, 0xff02, 1000;", 747},
      {"dp2a.hi.u32.u32 %r0, 0x01000002, 0x04030000, 1;", 1031},
      {"add.cc.u32 %r1, -1, 1;  addc.u32 %r0, 2, 3;", 6},
      {"sub.cc.u32 %r1, 0, 1;  subc.u32 %r0, 5, 3;", 1},
      {"mov.b64 %d0, {1, 2};  shr.u64 %d0, %d0, 31;  cvt.u32.u64 %r0, %d0;", 4},
      // 1 + 8 * 1.5 * 2^-27 would round up.
      {"mov.b32 %r1, 0x32400000;  mov.b32 %r2, 0x3f800000;  "
       "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
       "{%r0, %r3, %r4, %r5}, {%r1, %r1, %r1, %r1}, {%r2, %r2}, {%r2, %r2, %r2, %r2};",
       0x3f800000},
      {"fma.rm.f32 %r0, 0fBF800000, 0f30000000, 0f3F800000;", 0x3f7fffff},
      {"mul.ftz.f32 %r0, 0f00800000, 0f3F000000;", 0},
      {"min.f32 %r0, 0f7FFFFFFF, 0f40000000;", 0x40000000},
      {"copysign.f32 %r0, 0fBF800000, 0f40000000;", 0xc0000000},
      {"setp.ne.f32 %p0, 0f7FFFFFFF, 0f00000000;  selp.b32 %r0, 1, 2, %p0;", 2},
      {"cvt.rni.s32.f32 %r0, 0f40200000;", 2},
      {"cvt.rzi.s32.f32 %r0, 0f7F800000;", 0x7fffffff},
      {"cvt.sat.f32.f32 %r0, 0f7FFFFFFF;", 0},
  };
  for (const auto& [body, expected] : cases) {
    EXPECT_EQ(run(body), "") << body;
    EXPECT_THAT(words, Each(expected)) << body;
  }
}

TEST_F(PtxRunner, JoinsLanesThatLoopedApart) {
  ASSERT_EQ(run(R"(mov.u32 %r1, 0;  mov.u32 %r2, 0;
                   again: add.u32 %r1, %r1, %r2;  add.u32 %r2, %r2, 1;  setp.le.u32 %p0, %r2, %t;  @%p0 bra again;
                   shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1;)"),
            "");
  for (uint32_t t = 0; t < kThreads; ++t) EXPECT_EQ(words[t ^ 1], t * (t + 1) / 2);
}

const std::string kCopy = R"(st.global.u32 [%out], 7;  and.b64 %d0, %out, -16;  shl.b32 %r1, %t, 4;
                             cp.async.cg.shared.global [%r1], [%d0], 16, 4;  cp.async.commit_group;)";

TEST_F(PtxRunner, FinishesACopyOnlyAtItsWait) {
  ASSERT_EQ(run(kCopy + "cp.async.wait_group 1;  ld.shared.u32 %r0, [%r1];  cp.async.wait_group 0;"), "");
  EXPECT_THAT(words, Each(0xffffffff));
  ASSERT_EQ(
      run(kCopy + "cp.async.wait_group 0;  ld.shared.v2.u32 {%r2, %r3}, [%r1];  add.u32 %r0, %r2, %r3;"), "");
  EXPECT_THAT(words, Each(7));
}

TEST_F(PtxRunner, NamesEachFault) {
  const std::string neighbours = "shl.b32 %r1, %t, 2;  xor.b32 %r2, %r1, 4;";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"ld.global.u32 %r0, [%out+4];", "thread 63 reaches outside every allocation"},
      {"ld.global.v2.u32 {%r0, %r1}, [%out];", "misaligned"},
      {"ld.shared.u32 %r0, [cells+2];", "misaligned"},
      {"ld.shared.u32 %r0, [cells+8192];", "past the 8192 bytes"},
      {neighbours + "st.shared.u32 [%r1], 1;  ld.shared.u32 %r0, [%r2];", "races"},
      {neighbours + "ld.shared.u32 %r0, [%r2];  st.shared.u32 [%r1], 1;", "races"},
      {"setp.eq.u32 %p0, %t, 3;  @%p0 bra past;  bar.sync 0;  past:", "threads of a warp wait at different"},
      {"setp.lt.u32 %p0, %t, 32;  @%p0 bra past;  bar.sync 0;  past:", "warps of a block wait at different"},
      {kCopy, "ends with copies on their way"},
      {"brev.b32 %r0, %t;", "the instruction is unknown"},
  };
  for (const auto& [body, fault] : cases) EXPECT_THAT(run(body), HasSubstr(fault)) << body;
}

TEST_F(PtxRunner, CountsSectorsAndBankConflicts) {
  // Each of two warps needs 32 passes for a column of words, and one for a row or a broadcast.
  const nlohmann::json counts = countsOf(R"(
      shl.b32 %r1, %t, 7;  ld.shared.u32 %r0, [%r1];  shl.b32 %r1, %t, 4;  ld.shared.v4.u32 {%r2, %r3, %r4, %r5}, [%r1];
      ld.shared.u32 %r0, [cells];  ld.param.u64 %d0, [words];  ld.global.u32 %r0, [%d0];)");
  EXPECT_EQ(counts["load_conflicts"], 2 * 31);
  EXPECT_EQ(counts["requested_reads"], 2 * 32);
  EXPECT_EQ(counts["distinct_reads"], 32);
  EXPECT_EQ(counts["distinct_writes"], sizeof(words));
}

}  // namespace
}  // namespace kiln::test
