// The meaning of each instruction, as NVIDIA's "Parallel Thread Execution ISA" gives it.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "test/cuda_sim/ptx/warp.h"

namespace kiln::ptx {

struct Operation {
  Handler run;
  int results, sources;  ///< Its operands are the results and then the sources, with vectors spelled out.
  Flow flow = Flow::Next;
};

/// By spelling, without the modifiers that the decoder applies: rounding, `.ftz`, `.sat` and the state space.
using Operations = std::map<std::string, Operation, std::less<>>;

void defineIntegerArithmetic(Operations& table);
void defineFloatArithmetic(Operations& table);
void defineConversions(Operations& table);
void defineMemoryAccesses(Operations& table);
void defineWarpOperations(Operations& table);

template <typename Function, typename Result, typename... Sources, size_t... positions>
Operation lanewise(Result (Function::*)(Sources...) const, std::index_sequence<positions...>) {
  const auto run = [](Warp& warp, const Instruction& instruction) {
    const std::array sources = {warp.operand(instruction, positions + 1)...};
    std::array<Row, kRowsOf<Result>> result;
#pragma clang loop unroll(disable) vectorize_width(8) interleave_count(kRowsOf<Result> == 1 ? 4 : 1)
    for (int lane = 0; lane < kLanes; ++lane)
      setValue(result.data(), lane, Function{}(valueOf<Sources>(sources[positions], lane)...));
    for (int i = 0; i < kRowsOf<Result>; ++i) warp.write(instruction.rows[0] + i, result[i]);
  };
  return {run, 1, sizeof...(Sources)};
}

template <typename Function, typename Result, typename... Sources>
Operation lanewise(Result (Function::*call)(Sources...) const) {
  return lanewise(call, std::index_sequence_for<Sources...>{});
}

/// An instruction that is a function of one thread's operands. Inactive lanes give it any bits at all.
template <typename Function>
Operation lanewise(Function) {
  return lanewise(&Function::operator());
}

/// Such as "s32", "u8" or "f64".
template <typename T>
std::string typeName() {
  return (std::is_floating_point_v<T> ? "f"
          : std::is_signed_v<T>       ? "s"
                                      : "u") +
         std::to_string(8 * sizeof(T));
}

}  // namespace kiln::ptx
