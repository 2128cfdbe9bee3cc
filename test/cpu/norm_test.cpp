// Norms between convs: their statistics come from the producer, and the consumer applies them.
#include <gmock/gmock.h>

#include "lib/driver/compiler.h"
#include "lib/module/module.h"
#include "lib/support/temporary_folder.h"
#include "test/harness/harness.h"
#include "test/harness/unguarded.h"

namespace kiln::test {
namespace {

using namespace ops;

// As PyTorch exports it.
Val groupNorm(Case& c, Val x, int64_t groups) {
  const Val rows =
      reshape(x, {x.dim(0), groups, product({x.shape().begin() + 2, x.shape().end()}) * (x.dim(1) / groups)});
  const Val normal = normalize(rows, {2}, 1e-5) * c.weight({groups, 1}) + c.weight({groups, 1});
  const Ints perChannel = {x.dim(1).value(), 1, 1, 1};
  return reshape(normal, x.shape()) * c.weight(perChannel) + c.weight(perChannel);
}

Val volume(Case& c, const Ints& shape, bool symbolic) {
  if (!symbolic) return c.input(toShape(shape));
  return c.input({c.symbol("n", shape[0], 4), shape[1], c.symbol("d", shape[2]), c.symbol("h", shape[3]),
                  c.symbol("w", shape[4])});
}

TEST(CpuNorms, TakeNoPassOfTheirOwn) {
  for (const char* producer : {"winograd.f4x2x4:staged=0", "winograd.f1x1x4:staged=0", "direct"}) {
    for (const bool symbolic : {false, true}) {
      Case c;
      const Val x = convolve(volume(c, {2, 4, 9, 21, 23}, symbolic), c.weight({20, 4, 3, 3, 3})) +
                    c.weight({20, 1, 1, 1});
      c.output(convolve(max(groupNorm(c, x, 5), 0), c.weight({3, 20, 1, 1, 1})));
      EXPECT_TRUE(c.matches(forcing(producer))) << producer;
      EXPECT_EQ(c.kernelsUsing("moments.parts") + c.kernelsUsing("normalize"), 0) << producer;
    }
  }
}

TEST(CpuNorms, AreRaisedFromChannelsLastAndSplitSpellings) {
  Case c;
  const Val last = c.input({2, 6, 7, 8, 12});
  c.output(reshape(normalize(reshape(last, {2, 6 * 7 * 8, 3, 4}), {1, 3}, 1e-5), last.shape()) *
           c.weight({12}));
  const Val first = c.input({1, 12, 6, 7, 8});
  c.output(reshape(normalize(reshape(first, {1, 3, 4, 6, 7, 8}), {2, 3, 4, 5}, 1e-5), first.shape()));
  // Rows that cut across the channels are no groups.
  c.output(normalize(reshape(first, {8, 504}), {1}, 1e-5));
  EXPECT_TRUE(c.matches());
  EXPECT_EQ(c.kernelsUsing("normalize"), 1);
}

TEST(CpuNorms, OverChannelsJoinTheNextConvWithItsPadding) {
  for (const bool center : {false, true}) {
    Case c;
    const Val x = convolve(c.input({1, 2, 3, 9, 10}), c.weight({24, 2, 1, 1, 1}));
    const Val y = tanh(normalize(x, {1}, 1e-6, center) * c.weight({24, 1, 1, 1}));
    const Val padded = take(y, c.g.constant(Tensor::ofInts(DType::I64, {5}, {0, 0, 0, 1, 2})), 2);
    c.output(convolve(padded, c.weight({16, 24, 3, 3, 3}), {.padsBefore = {0, 1, 1}}));
    EXPECT_TRUE(c.matches(forcing("winograd")));
    EXPECT_TRUE(c.matches(unguarded(forcing("winograd"))));
    EXPECT_EQ(c.kernelsUsing("normalize"), 0);
    EXPECT_LE(c.impls.size(), 5);
  }
}

TEST(CpuNorms, StayAccurateAboutALargeMean) {
  // Whole numbers, so that the conv and the offset are exact and the error is the norm's own.
  Case c;
  const Val x = convolve(round(c.input({1, 1, 48, 48, 48}) * 3),
                         c.g.constant(Tensor::ofDoubles(DType::F32, {2, 1, 1, 1, 1}, {1, -2}))) +
                32;
  c.output(normalize(x, {2, 3, 4}, 1e-5));
  EXPECT_TRUE(c.matches(forcing("direct"), 2e-6));
  EXPECT_EQ(c.kernelsUsing("moments"), 0);
  CompileOptions apart = forcing("direct");
  apart.disabledPasses = {"gather-moments"};
  EXPECT_TRUE(c.matches(apart, 2e-6));
  EXPECT_EQ(c.kernelsUsing("moments.parts"), 1);
}

TEST(CpuNorms, GiveTheSameBitsOnAnyNumberOfThreads) {
  Case c;
  Val x = c.input({1, 1, 12, 20, 20});
  for (const int64_t channels : {16, 80})
    x = max(groupNorm(c, convolve(x, c.weight({channels, x.dim(1).value(), 3, 3, 3})), 4), 0);
  c.output(x);
  const TemporaryFolder folder;
  compile(std::move(c.model), {}, folder.file("m.so"));
  const Tensor expected = Module(folder.file("m.so"), {.threads = 1}).run(c.inputs)[0];
  for (const int threads : {2, 7, 64})
    EXPECT_TRUE(Module(folder.file("m.so"), {.threads = threads}).run(c.inputs)[0] == expected) << threads;
}

}  // namespace
}  // namespace kiln::test
