// The products that each instruction for rounded floats must get right, on any processor.
#pragma once

#include "backends/cpu/dot_product.h"
#include "test/harness/harness.h"

namespace kiln::test {

/// `variant` is what the implementation's name ends in, such as "bf16.bf16x2".
inline void expectRoundedProducts(CompileOptions options, const std::string& variant) {
  Case c;
  c.output(convolve(c.input({2, 32, 7, 9}), c.weight({21, 32, 3, 3}), {.strides = {2, 1}}));
  c.output(ops::matmul(c.input({37, 1216}), c.weight({1216, 40})));
  options.selection.forced = {variant};
  options.disabledPasses = {"narrow-storage"};
  EXPECT_TRUE(c.matches(options, variant.starts_with("bf16") ? 3e-3 : 4e-4)) << variant;
  EXPECT_EQ(c.kernelsUsing(variant), 2) << variant;

  Case cube;
  cube.output(convolve(cube.input({1, 32, 5, 6, 7}), cube.weight({24, 32, 3, 3, 3})));
  // A flag cannot choose Winograd's instruction, which is always the fastest.
  const std::string operand = variant.substr(0, variant.find('.'));
  const auto dot =
      std::ranges::find(cpu::dotProducts(), variant.substr(operand.size() + 1), &cpu::DotProduct::name);
  const Choice choice{"cpu.conv.winograd." + operand,
                      {{"tile0", 2},
                       {"tile1", 2},
                       {"tile2", 2},
                       {"rows", 4},
                       {"vectors", 2},
                       {"block_tiles", 3},
                       {"staged", 0},
                       {"dot", dot->knob}}};
  options.selection = {.recorded = [&](const Node&) { return choice; },
                       .isRecorded = [](const Node&) { return true; }};
  EXPECT_TRUE(cube.matches(options, variant.starts_with("bf16") ? 6e-3 : 8e-4)) << variant;
  EXPECT_EQ(cube.kernelsUsing(choice.impl + ".f2x2x2"), 1);
}

}  // namespace kiln::test
