/* Runs a module of one fixed f32 input and one f32 output, from the standard input to the standard output. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static size_t count_elements(const DLTensor* tensor) {
  size_t count = 1;
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) count *= tensor->shape[axis];
  return count;
}

int main(void) {
  KilnPort port;
  model_describe_input(0, &port);
  int64_t shape[8];
  for (int32_t axis = 0; axis < port.ndim; ++axis) {
    KilnDim dim;
    model_describe_input_dim(0, axis, &dim);
    shape[axis] = dim.typical;
  }
  DLTensor input = {.device = {kDLCPU, 0}, .ndim = port.ndim, .dtype = port.dtype, .shape = shape};
  input.data = calloc(count_elements(&input), sizeof(float));
  if (fread(input.data, sizeof(float), count_elements(&input), stdin) != count_elements(&input)) return 1;

  DLTensor output = {0};
  KilnContext* context;
  if (model_create(NULL, &context) != KILN_OK || model_run(context, &input, &output) != KILN_OK) {
    fprintf(stderr, "error: %s\n", model_last_error(context));
    return 1;
  }
  fwrite(output.data, sizeof(float), count_elements(&output), stdout);
  return 0;
}
