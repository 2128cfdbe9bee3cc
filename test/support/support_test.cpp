#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>

#include "lib/support/error.h"
#include "lib/support/file.h"
#include "lib/support/narrow_float.h"
#include "lib/support/output_file.h"
#include "lib/support/parallel.h"
#include "lib/support/temporary_folder.h"
#include "lib/support/tensor.h"
#include "lib/support/text.h"

namespace kiln {
namespace {

TEST(NarrowFloat, EveryCodeSurvivesARoundTrip) {
  for (const DType type : {DType::F16, DType::BF16, DType::F8E4M3FN, DType::F8E4M3FNUZ, DType::F8E5M2,
                           DType::F8E5M2FNUZ, DType::F8E8M0, DType::F4E2M1}) {
    for (uint32_t code = 0; code < 1U << bitsOf(type); ++code) {
      const double value = decodeNarrowFloat(type, code);
      if (!std::isnan(value)) ASSERT_EQ(encodeNarrowFloat(type, value), code) << nameOf(type);
    }
  }
}

TEST(NarrowFloat, RoundsTiesToEvenAndOverflowsAsAsked) {
  EXPECT_EQ(encodeNarrowFloat(DType::F16, 1 + 0x1p-11), 0x3c00);
  EXPECT_EQ(encodeNarrowFloat(DType::F16, 1 + 0x3p-11), 0x3c02);
  EXPECT_EQ(encodeNarrowFloat(DType::F16, 65520), 0x7c00);
  EXPECT_EQ(decodeNarrowFloat(DType::F8E4M3FN, encodeNarrowFloat(DType::F8E4M3FN, 1e6, true)), 448);
  EXPECT_TRUE(std::isnan(decodeNarrowFloat(DType::F8E4M3FN, encodeNarrowFloat(DType::F8E4M3FN, 1e6))));
}

TEST(Tensor, RelativeErrorDoesNotHideANan) {
  const Tensor expected = Tensor::ofDoubles(DType::F64, {2}, {3, 4});
  EXPECT_DOUBLE_EQ(relativeError(Tensor::ofDoubles(DType::F32, {2}, {3, 5}), expected), 0.2);
  EXPECT_EQ(relativeError(Tensor::ofDoubles(DType::F32, {2}, {3, NAN}), expected), INFINITY);
}

TEST(Text, QuotedTextCannotEndAStringACommentOrAScript) {
  EXPECT_EQ(quote("a\"b\n*/</script>"), R"("a\"b\012\052/\074/script>")");
  EXPECT_EQ(toIdentifier("/layer1.0/conv:1"), "layer1_0_conv_1");
  EXPECT_EQ(suggestion("cudda", {"cpu", "cuda", "opencl"}), "; did you mean 'cuda'?");
}

TEST(AtomicFile, LeavesTheEarlierFileUnlessCommitted) {
  const TemporaryFolder folder;
  writeFile(folder.file("a"), "earlier");
  AtomicFile(folder.file("a")).write("half");
  EXPECT_EQ(readFile(folder.file("a")), "earlier");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  EXPECT_THROW(writeFile(folder.file("missing/a"), ""), UserError);
}

TEST(ParallelFor, PassesOnAnException) {
  EXPECT_THROW(parallelFor(100, [](int64_t i) { i == 57 ? fail("stop") : void(); }), UserError);
}

}  // namespace
}  // namespace kiln
