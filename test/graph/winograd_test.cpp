#include "lib/graph/winograd.h"

#include <gtest/gtest.h>

#include "lib/graph/tensor_type.h"

namespace kiln {
namespace {

// Output i must weigh tap j times sample n by one if n is i * stride + j, and by nothing otherwise.
TEST(WinogradMatrices, ComputeACorrelationForEverySize) {
  int checked = 0;
  for (int size = 0; size < 2 * 10 * 20; ++size) {
    const int stride = 1 + size % 2, tile = 1 + size / 2 % 10, taps = 1 + size / 20;
    if (!hasWinogradMatrices(tile, taps, stride)) continue;
    ++checked;
    const WinogradMatrices& m = winogradMatrices(tile, taps, stride);
    for (const std::vector<double>& row : joined(m.input, m.output)) {
      for (const double entry : row) ASSERT_EQ(static_cast<float>(entry), entry) << tile << ", " << taps;
    }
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
  EXPECT_EQ(checked, 36 + 72);
}

}  // namespace
}  // namespace kiln
