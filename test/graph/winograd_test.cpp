#include "lib/graph/winograd.h"

#include <gtest/gtest.h>

namespace kiln {
namespace {

// Output i must weigh tap j times sample n by one if n is i + j, and by nothing otherwise.
TEST(WinogradMatrices, ComputeACorrelationForEverySize) {
  for (int tile = 2; tile < kMostWinogradPoints; ++tile) {
    for (int taps = 2; tile + taps - 1 <= kMostWinogradPoints; ++taps) {
      const WinogradMatrices& m = winogradMatrices(tile, taps);
      for (int i = 0; i < tile; ++i) {
        for (int j = 0; j < taps; ++j) {
          for (int n = 0; n < m.points(); ++n) {
            double weight = 0;
            for (int p = 0; p < m.points(); ++p) weight += m.output[i][p] * m.weight[p][j] * m.input[p][n];
            ASSERT_NEAR(weight, n == i + j ? 1 : 0, 1e-12) << "F(" << tile << ", " << taps << ")";
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace kiln
