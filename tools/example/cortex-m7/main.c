/* Firmware for a model of one input and one output, which it keeps in input0.bin and output0.bin on the host.
 */
#include "board.h"
#include "model.h"

static _Alignas(model_arena_alignment) uint8_t arena[model_arena_bytes];
static model_input0_t input[model_input0_size];
static model_output0_t output[model_output0_size];

int main(void) {
  board_read_file("input0.bin", input, sizeof input);
  const uint32_t start = board_nanoseconds();
  const char* error = model_run(arena, input, output);
  const uint32_t elapsed = board_nanoseconds() - start;
  if (error != NULL) board_fail(error);
  board_write_file("output0.bin", output, sizeof output);
  board_print_number(elapsed);
  board_print(" instructions\n");
  return 0;
}
