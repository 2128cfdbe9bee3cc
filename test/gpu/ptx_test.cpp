// What NVRTC makes of the default configs for layers of real size.
#include <gmock/gmock.h>

#include "lib/support/file.h"
#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::string ptxOf(const Case& c, const std::string& arch, const std::string& precision,
                  std::vector<std::string> forced) {
  const CompiledCase file(
      c,
      {.target = "cuda", .arch = arch, .precision = precision, .selection = {.forced = std::move(forced)}});
  const std::string log = readFile(file.folder.file("kernels/kernels0." + arch + ".log"));
  EXPECT_THAT(log, AllOf(HasSubstr(" 0 bytes spill"), Not(ContainsRegex("[1-9][0-9]* bytes (spill|stack)"))));
  return readFile(file.folder.file("kernels/kernels0." + arch + ".ptx"));
}

std::string ptxOfALargeConv(const std::string& arch, const std::string& precision, const std::string& impl) {
  Case c;
  c.output(ops::max(convolve(c.input({1, 64, 8, 56, 56}), c.weight({128, 64, 3, 3, 3})), 0));
  return ptxOf(c, arch, precision, {impl});
}

/// Of a conv of unsigned bytes and a matmul of signed ones.
std::string ptxOfLargeIntegerProducts(const std::string& arch, std::vector<std::string> forced = {}) {
  Case c;
  const auto wide = [](Val bytes) { return ops::cast(bytes, DType::I32); };
  const Val image = ops::transpose(c.input({1, 56, 56, 64}, DType::U8), {0, 3, 1, 2});
  c.output(convolve(wide(image), wide(c.weight({128, 64, 3, 3}, DType::I8))));
  c.output(ops::matmul(wide(c.input({1024, 768}, DType::I8)), wide(c.weight({768, 768}, DType::I8))));
  return ptxOf(c, arch, "fp32", std::move(forced));
}

TEST(Ptx, BytesGetTheirInstructionsAndMoveInWords) {
  EXPECT_THAT(
      ptxOfLargeIntegerProducts("sm_75", {"conv.direct", "matmul.tiled"}),
      AllOf(HasSubstr("dp4a.u32.s32"), HasSubstr("dp4a.s32.s32"), Not(ContainsRegex("ld.global[.a-z]*8"))));
  EXPECT_THAT(ptxOfLargeIntegerProducts("sm_75"),
              AllOf(HasSubstr("m8n8k16.row.col.s32.u8.s8.s32"), HasSubstr("m8n8k16.row.col.s32.s8.s8.s32")));
  for (const char* arch : {"sm_80", "sm_90"}) {
    EXPECT_THAT(
        ptxOfLargeIntegerProducts(arch),
        AllOf(HasSubstr("m16n8k32.row.col.s32.u8.s8.s32"), HasSubstr("m16n8k32.row.col.s32.s8.s8.s32"),
              HasSubstr("cp.async.cg"), Not(HasSubstr("st.shared"))));
  }
}

TEST(Ptx, DirectConvMovesSixteenBytesAtATime) {
  EXPECT_THAT(ptxOfALargeConv("sm_75", "fp32", "direct"),
              AllOf(HasSubstr("ld.global.nc.v4"), HasSubstr("st.shared.v4"), HasSubstr("ld.shared.v4"),
                    Not(HasSubstr("mma"))));
}

TEST(Ptx, WinogradCopiesAsynchronously) {
  EXPECT_THAT(ptxOfALargeConv("sm_120", "fp32", "conv.winograd"),
              AllOf(HasSubstr("cp.async.cg"), HasSubstr("st.global.v4")));
}

TEST(Ptx, TensorCoresGetTheirInstructions) {
  EXPECT_THAT(ptxOfALargeConv("sm_80", "tf32", "direct"),
              HasSubstr("mma.sync.aligned.m16n8k8.row.col.f32.tf32"));
  EXPECT_THAT(ptxOfALargeConv("sm_90", "fp16", "direct"),
              AllOf(HasSubstr("mma.sync.aligned.m16n8k16.row.col.f32.f16"), HasSubstr("ldmatrix"),
                    Not(HasSubstr("st.shared.v4"))));
}

}  // namespace
}  // namespace kiln::test
