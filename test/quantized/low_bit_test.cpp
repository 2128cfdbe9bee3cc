#include "test/harness/low_bit.h"

#include <filesystem>

#include "lib/driver/compiler.h"
#include "lib/support/temporary_folder.h"

namespace kiln::test {
namespace {

using namespace ops;

TEST(LowBitWeights, AreUnpackedByTheirProduct) {
  for (const int64_t length : {1, 7, 201}) {
    Case c;
    const int products = addLowBitProducts(c, length);
    EXPECT_TRUE(c.matches()) << length;
    EXPECT_EQ(c.kernelsUsing("matmul.low_bit"), products);
    EXPECT_EQ(c.impls.size(), products);
  }
}

TEST(LowBitWeights, NeedNoSchedule) {
  Case c;
  const int products = addLowBitProducts(c, 3);
  EXPECT_TRUE(c.matches(forcing("generic")));
  EXPECT_EQ(c.kernelsUsing("generic"), products);
}

TEST(LowBitWeights, StayPackedInTheModule) {
  constexpr int64_t kSide = 2048;
  Case c;
  c.output(timesLowBitWeight(c, c.input({1, kSide}), {kSide, 4, 32, Zeros::One}));
  const TemporaryFolder folder;
  compile(std::move(c.model), {}, folder.file("model.so"));
  constexpr int64_t kStoredBytes = kSide * kSide / 2 + kSide * kSide / 32 * sizeof(float);
  EXPECT_LT(std::filesystem::file_size(folder.file("model.so")), kStoredBytes * 1.1);
}

}  // namespace
}  // namespace kiln::test
