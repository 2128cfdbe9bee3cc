// Counts what a launch moves.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>

#include "test/cuda_sim/ptx/memory.h"
#include "test/cuda_sim/ptx/program.h"

namespace kiln::ptx {

using Addresses = std::array<uint64_t, kLanes>;

class Traffic {
 public:
  /// In bytes of global memory, which moves in sectors of 32.
  struct Direction {
    int64_t requested = 0;  ///< The sectors of each of a warp's accesses: what the caches must serve.
    int64_t distinct = 0;   ///< Each sector once: what memory must serve if no cache holds it yet.
  };
  Direction read, written;
  /// The passes that shared memory needs beyond those of conflict-free accesses.
  int64_t loadConflicts = 0, storeConflicts = 0;

  /// Each takes the accesses of one instruction.
  void countGlobal(const Addresses& addresses, uint32_t lanes, Use use);
  void countShared(const Addresses& addresses, uint32_t lanes, int bytes, Use use);

 private:
  /// For each use, a bit for each sector, by groups of 64.
  std::array<std::unordered_map<uint64_t, uint64_t>, 2> touched_;
};

}  // namespace kiln::ptx
