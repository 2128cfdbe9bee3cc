// What an instruction works on.
#pragma once

#include <bit>
#include <cstring>
#include <type_traits>

#include "test/cuda_sim/ptx/memory.h"
#include "test/cuda_sim/ptx/program.h"
#include "test/cuda_sim/ptx/traffic.h"

namespace kiln::ptx {

/// A `cp.async` on its way.
struct PendingCopy {
  std::array<uint8_t, 16> data;
  uint32_t to, lane, group, bytes;
};

struct Warp {
  const GlobalMemory& global;
  SharedMemory& shared;
  Traffic* traffic;  ///< Null unless the launch is counted.
  uint32_t firstThread;
  std::vector<Row> rows;
  std::vector<uint8_t> local;  ///< Lane after lane.

  uint32_t active = 0;  ///< The lanes that run this instruction.
  std::vector<PendingCopy> copies;
  std::array<uint32_t, kLanes> committedGroups{};

  bool isActive(int lane) const { return (active >> lane & 1) != 0; }
  const Row* operand(const Instruction& instruction, int position) const {
    return &rows[instruction.rows[position]];
  }
  /// Leaves the inactive lanes as they are.
  void write(int row, const Row& values) {
    if (active != kAllLanes) return writeActiveLanes(row, values);
    rows[row] = values;
  }
  void writeActiveLanes(int row, const Row& values);
};

template <typename T>
constexpr int kRowsOf = sizeof(T) == 8 ? 2 : 1;

template <typename T>
T valueOf(const Row* rows, int lane) {
  const uint32_t word = rows[0][lane];
  if constexpr (std::is_same_v<T, bool>) {
    return (word & 1) != 0;
  } else if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(uint64_t{rows[1][lane]} << 32 | word);
  } else if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<T>(word);
  } else {
    return static_cast<T>(word);
  }
}

template <typename T>
void setValue(Row* rows, int lane, T value) {
  if constexpr (sizeof(T) == 8) {
    rows[0][lane] = static_cast<uint32_t>(std::bit_cast<uint64_t>(value));
    rows[1][lane] = static_cast<uint32_t>(std::bit_cast<uint64_t>(value) >> 32);
  } else if constexpr (std::is_same_v<T, float>) {
    rows[0][lane] = std::bit_cast<uint32_t>(value);
  } else {
    rows[0][lane] = static_cast<uint32_t>(value);
  }
}

}  // namespace kiln::ptx
