// A kernel's PTX, ready to run: each instruction is a function that works on all 32 lanes of a warp.
//
// A warp's registers are rows of 32 words, one for each lane. A 64-bit register is two rows, the low words
// first, and a narrower value is extended to a word. Literals and special registers have rows too, so an
// operand is always just the number of a row.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace kiln::ptx {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = 0xffffffff;

struct alignas(64) Row : std::array<uint32_t, kLanes> {};

struct Instruction;
struct Warp;
using Handler = void (*)(Warp&, const Instruction&);

enum class Flow : uint8_t {
  Next,
  WholeWarp,  ///< Waits for all lanes of the warp, and then runs.
  Barrier,
  Branch,
  Exit,
};
enum class Space : uint8_t { Generic, Global, Shared, Local };

struct Instruction {
  static constexpr int kMostOperands = 14;  // Those of `mma.m16n8k16`.

  Handler run = nullptr;
  int64_t offset = 0;  ///< Added to an address; or a branch's target.
  std::array<uint16_t, kMostOperands> rows{};
  uint16_t guard = 0;
  bool isGuarded = false, isGuardNegated = false;
  Flow flow = Flow::Next;
  Space space = Space::Generic;
  int rounding = 0;  ///< As for `fesetround`, if it is not to nearest.
  int line = 0;
};

/// The rows that a launch fills. After them come two for each of the kernel's parameters.
enum FixedRow : uint16_t { kThreadRow, kBlockRow, kThreadCountRow, kBlockCountRow, kFirstParameterRow };

struct Program {
  struct Constant {
    uint16_t row;
    uint64_t bits;
  };

  std::vector<Instruction> code;
  std::vector<Constant> constants;
  int64_t rows = 0, localBytes = 0, mostThreads = 0, parameterCount = 0;
};

}  // namespace kiln::ptx
