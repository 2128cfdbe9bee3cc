// What NVRTC makes of the default configs for layers of real size.
#include <gmock/gmock.h>

#include "test/gpu/gpu_test.h"

namespace kiln::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::string ptxOfALargeConv(const std::string& arch, const std::string& precision, const std::string& impl) {
  Case c;
  c.output(ops::max(convolve(c.input({1, 64, 8, 56, 56}), c.weight({128, 64, 3, 3, 3})), 0));
  const CompiledCase file(
      c, {.target = "cuda", .arch = arch, .precision = precision, .selection = {.forced = {impl}}});
  const std::string log = readFile(file.folder.file("kernels/kernels0." + arch + ".log"));
  EXPECT_THAT(log, AllOf(HasSubstr(" 0 bytes spill"), Not(ContainsRegex("[1-9][0-9]* bytes (spill|stack)"))));
  return readFile(file.folder.file("kernels/kernels0." + arch + ".ptx"));
}

TEST(Ptx, DirectConvMovesSixteenBytesAtATime) {
  EXPECT_THAT(ptxOfALargeConv("sm_75", "fp32", "direct"),
              AllOf(HasSubstr("ld.global.nc.v4"), HasSubstr("st.shared.v4"), HasSubstr("ld.shared.v4"),
                    Not(HasSubstr("mma"))));
}

TEST(Ptx, WinogradCopiesAsynchronously) {
  EXPECT_THAT(ptxOfALargeConv("sm_120", "fp32", "winograd"),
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
