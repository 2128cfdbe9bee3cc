// The instructions in which a warp's lanes trade values: `shfl` and `mma`.
#include <cmath>

#include "lib/support/error.h"
#include "test/cuda_sim/ptx/instructions.h"

namespace kiln::ptx {
namespace {

/// shfl.sync.bfly d|p, a, b, c, membermask
void butterflyShuffle(Warp& warp, const Instruction& instruction) {
  const auto source = [&](int position, int lane) {
    return (*warp.operand(instruction, 2 + position))[lane];
  };
  Row values, inRange;
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    if (source(3, lane) != kAllLanes) fail("a shuffle leaves some lanes out");
    const uint32_t clamp = source(2, lane) % kLanes, segment = (source(2, lane) >> 8) % kLanes;
    const uint32_t partner = lane ^ source(1, lane) % kLanes;
    inRange[lane] = partner <= ((lane & segment) | (clamp & ~segment)) ? 1 : 0;
    values[lane] = source(0, inRange[lane] != 0 ? partner : lane);
  }
  warp.write(instruction.rows[0], values);
  warp.write(instruction.rows[1], inRange);
}

struct Bfloat16 {
  uint16_t bits;
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};
struct Tf32 {
  uint32_t bits;
  explicit operator float() const { return std::bit_cast<float>(bits & ~0x1fffU); }
};

// The ISA's tables of fragments, with groupID = lane / 4 and threadID_in_group = lane % 4, all come to this:
// a register holds, over the warp, 8 lines of a matrix by 16 bytes along k. Lane 4 * g + t has the t-th word
// of line g. Lines are rows of A and columns of B.
constexpr int kLines = 8;

template <typename Sum, typename Element>
auto linesOf(const Row& row) {
  constexpr int kDepth = 16 / sizeof(Element);
  const auto elements = std::bit_cast<std::array<Element, kLines * kDepth>>(row);
  std::array<Sum, kLines * kDepth> lines;
  for (int i = 0; i < kLines * kDepth; ++i) lines[i] = static_cast<Sum>(elements[i]);
  return lines;
}

/// A tensor core adds its products and the sum so far in one step, and cuts off what a float cannot hold.
float truncated(double exact) {
  const auto nearest = static_cast<float>(exact);
  const bool grew = std::abs(nearest) > std::abs(exact) && std::isfinite(nearest);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - (grew ? 1 : 0));
}
int32_t truncated(int32_t exact) { return exact; }

/// D = A * B + C, of `m` rows and 8 columns. A's registers go down the rows first, and then along k. Of C and
/// D, register i of lane 4 * g + t is row g + 8 * (i / 2), column 2 * t + i % 2. An integer sum wraps.
template <int m, int k, typename Left, typename Right, typename Sum>
Operation multiplyMatrices() {
  static constexpr int kDepth = 16 / sizeof(Left), kDown = m / kLines, kAlong = k / kDepth;
  static constexpr int kFirstA = 2 * kDown, kFirstB = kFirstA + kDown * kAlong, kFirstC = kFirstB + kAlong;
  const auto run = [](Warp& warp, const Instruction& instruction) {
    using Exact = std::conditional_t<std::is_same_v<Sum, float>, double, Sum>;
    using Line = Exact __attribute__((vector_size(kLines * sizeof(Exact))));
    std::array<Line, k> b;
    for (int along = 0; along < kAlong; ++along) {
      const auto columns = linesOf<Sum, Right>(*warp.operand(instruction, kFirstB + along));
      for (int i = 0; i < kDepth; ++i) {
        for (int column = 0; column < kLines; ++column)
          b[along * kDepth + i][column] = columns[column * kDepth + i];
      }
    }
    std::array<Row, kFirstA> d;
    for (int down = 0; down < kDown; ++down) {
      std::array<Line, kLines> products{};
      for (int along = 0; along < kAlong; ++along) {
        const auto a = linesOf<Sum, Left>(*warp.operand(instruction, kFirstA + along * kDown + down));
        for (int i = 0; i < kDepth; ++i) {
          for (int row = 0; row < kLines; ++row)
            products[row] += static_cast<Exact>(a[row * kDepth + i]) * b[along * kDepth + i];
        }
      }
      const auto byLane = std::bit_cast<std::array<Exact, 2 * kLanes>>(products);
      for (const int odd : {0, 1}) {
        const Row* c = warp.operand(instruction, kFirstC + 2 * down + odd);
        for (int lane = 0; lane < kLanes; ++lane)
          setValue(&d[2 * down + odd], lane, truncated(valueOf<Sum>(c, lane) + byLane[2 * lane + odd]));
      }
    }
    for (int i = 0; i < kFirstA; ++i) warp.write(instruction.rows[i], d[i]);
  };
  return {run, kFirstA, kFirstC, Flow::WholeWarp};
}

}  // namespace

void defineWarpOperations(Operations& table) {
  table["shfl.sync.bfly.b32"] = {butterflyShuffle, 2, 4, Flow::WholeWarp};
  const std::string mma = "mma.sync.aligned.";
  table[mma + "m16n8k8.row.col.f32.f16.f16.f32"] = multiplyMatrices<16, 8, _Float16, _Float16, float>();
  table[mma + "m16n8k16.row.col.f32.f16.f16.f32"] = multiplyMatrices<16, 16, _Float16, _Float16, float>();
  table[mma + "m16n8k16.row.col.f32.bf16.bf16.f32"] = multiplyMatrices<16, 16, Bfloat16, Bfloat16, float>();
  table[mma + "m16n8k8.row.col.f32.tf32.tf32.f32"] = multiplyMatrices<16, 8, Tf32, Tf32, float>();
  table[mma + "m8n8k16.row.col.s32.u8.s8.s32"] = multiplyMatrices<8, 16, uint8_t, int8_t, int32_t>();
  table[mma + "m8n8k16.row.col.s32.s8.s8.s32"] = multiplyMatrices<8, 16, int8_t, int8_t, int32_t>();
  table[mma + "m16n8k32.row.col.s32.u8.s8.s32"] = multiplyMatrices<16, 32, uint8_t, int8_t, int32_t>();
  table[mma + "m16n8k32.row.col.s32.s8.s8.s32"] = multiplyMatrices<16, 32, int8_t, int8_t, int32_t>();
}

}  // namespace kiln::ptx
