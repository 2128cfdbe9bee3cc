#include "lib/graph/winograd.h"

#include <gtest/gtest.h>

namespace kiln {
namespace {

// Output i must weigh tap j times sample n by one if n is i * stride + j, and by nothing otherwise.
TEST(WinogradMatrices, ComputeACorrelationForEverySize) {
  int checked = 0;
  for (int size = 0; size < 2 * 8 * 16; ++size) {
    const int stride = 1 + size % 2, tile = 1 + size / 2 % 8, taps = 1 + size / 16;
    if (!hasWinogradMatrices(tile, taps, stride)) continue;
    ++checked;
    const WinogradMatrices& m = winogradMatrices(tile, taps, stride);
    for (int i = 0; i < tile; ++i) {
      for (int j = 0; j < taps; ++j) {
        for (int n = 0; n < m.points(); ++n) {
          double weight = 0;
          for (int p = 0; p < m.points(); ++p) weight += m.output[i][p] * m.weight[p][j] * m.input[p][n];
          ASSERT_NEAR(weight, n == i * stride + j ? 1 : 0, 1e-12)
              << "F(" << tile << ", " << taps << ") / " << stride;
        }
      }
    }
  }
  EXPECT_EQ(checked, 21 + 42);
}

}  // namespace
}  // namespace kiln
