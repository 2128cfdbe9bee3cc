// Every schedule under Oclgrind, which checks for races, stray accesses and misuse of the API.
#include <fmt/core.h>

#include "lib/support/file.h"
#include "test/gpu/gpu_test.h"
#include "test/harness/pruned.h"
#include "test/harness/quantized.h"

namespace kiln::test {
namespace {

using namespace ops;

void expectCleanUnderOclgrind(const Case& c, const CompileOptions& options) {
  if (std::system("command -v oclgrind >/dev/null") != 0) GTEST_SKIP() << "oclgrind is not installed";
  const CompiledCase file(c, options);
  const std::string log = file.folder.file("log");
  const std::string command =
      fmt::format("OCLGRIND_LOG={0} oclgrind --data-races --check-api '{1}' bench {2} --seconds 0 >/dev/null",
                  log, KILN_PROGRAM, file.path);
  EXPECT_EQ(std::system(command.c_str()), 0);
  EXPECT_EQ(readFile(log), "");
}

TEST(Oclgrind, FindsNoFaultWithTextures) {
  Case c;
  const Val wide = convolve(c.input({1, 3, 7, 9}), c.weight({6, 3, 3, 3}));
  c.output(convolve(convolve(wide, c.weight({6, 1, 3, 3}), {.groups = 6}), c.weight({4, 6, 3, 3})));
  c.output(matmul(reshape(mean(wide, {2, 3}), {1, 6}), c.weight({6, 9})));
  expectCleanUnderOclgrind(c, {.target = "adreno", .selection = {.forced = {"strips:rows=2,columns=4"}}});
}

TEST(Oclgrind, FindsNoRaceOrStrayAccessInAnySchedule) {
  Case c;
  const Val volume = convolve(c.input({1, 4, 3, 5, 5}), c.weight({5, 4, 3, 3, 3}));
  const Val image = convolve(reshape(volume, {1, 15, 5, 5}), c.weight({12, 15, 3, 3}), {.strides = {2, 2}});
  const Val strips = convolve(image, c.weight({12, 1, 3, 3}), {.groups = 12});
  c.output(softmax(matmul(reshape(strips, {3, 36}), c.weight({36, 70})), {1}));
  c.output(matmul(softmax(matmul(c.input({5, 8}), c.input({8, 70})), {1}), c.input({70, 4})));
  c.output(normalize(transpose(c.input({9, 40}), {1, 0}), {1}, 1e-5));
  c.output(transpose(c.input({9, 40}), {1, 0}));
  expectCleanUnderOclgrind(
      c, {.target = "opencl", .selection = {.forced = {"f4x4x4", "depthwise", "direct:split_k=2"}}});
}

TEST(Oclgrind, FindsNoFaultWithPrunedWeights) {
  Case c;
  c.output(matmul(c.input({3, 40}), c.g.constant(pruned({40, 22}, 1, 4, 3))));
  c.output(convolve(c.input({1, 9, 3, 3}), c.g.constant(pruned({10, 9, 1, 1}, 4, 1, 3))));
  expectCleanUnderOclgrind(c, {.target = "opencl",
                               .selection = {.forced = {"matmul.bsr.split:block=4,rows=2,team=32",
                                                        "conv.bsr.threads:block=8,rows=4"}}});
}

TEST(Oclgrind, FindsNoFaultWithBytes) {
  Case c;
  const Val x = centered(c.input({1, 6, 4, 5}, DType::U8), c.input({}, DType::U8));
  const auto weight = [&](const Ints& shape) { return cast(c.weight(shape, DType::I8), DType::I32); };
  c.output(convolve(x, weight({7, 6, 3, 3})));
  c.output(convolve(x, weight({6, 1, 3, 3}), {.groups = 6}));
  c.output(matmul(x, weight({5, 9})));
  expectCleanUnderOclgrind(c,
                           {.target = "opencl", .selection = {.forced = {"depthwise", "direct:split_k=2"}}});
  expectCleanUnderOclgrind(c, {"adreno"});
}

}  // namespace
}  // namespace kiln::test
