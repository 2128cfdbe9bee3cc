/* Runs a module with nothing but its header, on inputs of zeros, and prints the shapes of its outputs.
 *
 *   kiln compile model.onnx -o model.so
 *   cc -I. tools/example/run_module.c -L. -l:model.so -Wl,-rpath,'$ORIGIN' -o run_module && ./run_module
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

/* An input of zeros. A dim that is not fixed gets its typical size. */
static DLTensor make_input(int32_t index) {
  KilnPort port;
  model_describe_input(index, &port);
  DLTensor tensor = {.device = {kDLCPU, 0}, .ndim = port.ndim, .dtype = port.dtype};
  tensor.shape = calloc(port.ndim + 1, sizeof(int64_t));
  size_t elements = 1;
  for (int32_t axis = 0; axis < port.ndim; ++axis) {
    KilnDim dim;
    model_describe_input_dim(index, axis, &dim);
    tensor.shape[axis] = dim.typical;
    elements *= dim.typical;
  }
  tensor.data = calloc(elements, port.dtype.bits / 8);
  return tensor;
}

static void print_output(int32_t index, const DLTensor* tensor) {
  KilnPort port;
  model_describe_output(index, &port);
  printf("%s:", port.name);
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) printf(" %lld", (long long)tensor->shape[axis]);
  printf("\n");
}

int main(void) {
  DLTensor inputs[model_input_count + 1];
  for (int32_t i = 0; i < model_input_count; ++i) inputs[i] = make_input(i);
  /* An output with no data becomes a view of the context's memory. */
  DLTensor outputs[model_output_count] = {{0}};

  KilnContext* context;
  KilnStatus status = model_create(NULL, &context);
  if (status == KILN_OK) status = model_run(context, inputs, outputs);
  if (status == KILN_OK) {
    for (int32_t i = 0; i < model_output_count; ++i) print_output(i, &outputs[i]);
  } else {
    fprintf(stderr, "error: %s\n", model_last_error(context));
  }

  model_destroy(context);
  for (int32_t i = 0; i < model_input_count; ++i) {
    free(inputs[i].data);
    free(inputs[i].shape);
  }
  return status == KILN_OK ? 0 : 1;
}
