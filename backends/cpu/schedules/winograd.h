// Winograd convolution of any rank, with its three steps blocked in cache.
//
// The output is cut into tiles. A task takes a block of them and transforms their input, one axis at a time
// with channels in the lanes. Then, for each panel of output channels, it runs one small product at every
// Winograd point, and at once transforms the sums back and hands them to the epilogue.
//
// On bytes it is exact. The matrices hold whole numbers, transformed operands have 16 bits, and the sums wrap
// modulo 2^32, which does no harm to a result that is known to fit.
//
// Knobs:
//   tile0, tile1...  the outputs in a tile along each spatial axis; 1 leaves the axis untransformed
//   rows, vectors    the register tile, whose rows are Winograd tiles
//   block_tiles      register tiles in a block, at most
//   dot              for integers, the instruction: see dot_product.h
//   staged           1 transforms all the input first, and then shares the panels among threads, so that each
//                    reads only its part of the weights: for layers with few tiles and many channels
#pragma once

#include "lib/kernel/kernel.h"

namespace kiln::cpu {

void scheduleWinograd(Kernel& kernel);

}  // namespace kiln::cpu
