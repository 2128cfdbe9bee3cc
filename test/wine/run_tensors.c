/* usage: run_tensors MODULE INPUTS OUTPUTS [WEIGHTS]
 * In both files, each tensor is its sizes, of 64 bits each, and then its elements. Prints the metadata. */
#include "host.h"

static size_t bytes_of(const DLTensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

static DLTensor read_input(const KilnApi* api, int index, FILE* file) {
  KilnPort port;
  api->describe_port(KILN_INPUT, index, &port);
  DLTensor tensor = {NULL, {kDLCPU, 0}, port.ndim, port.dtype, calloc(port.ndim + 1, sizeof(int64_t))};
  REQUIRE(fread(tensor.shape, sizeof(int64_t), port.ndim, file) == (size_t)port.ndim);
  tensor.data = malloc(bytes_of(&tensor) + 1);
  REQUIRE(fread(tensor.data, 1, bytes_of(&tensor), file) == bytes_of(&tensor));
  return tensor;
}

int wmain(int argc, wchar_t** argv) {
  const KilnApi* api = api_of(LoadLibraryW(argv[1]));
  const int input_count = api->port_count(KILN_INPUT), output_count = api->port_count(KILN_OUTPUT);
  DLTensor* inputs = calloc(input_count + 1, sizeof(DLTensor));
  DLTensor* outputs = calloc(output_count + 1, sizeof(DLTensor));
  FILE* file = _wfopen(argv[2], L"rb");
  for (int i = 0; i < input_count; ++i) inputs[i] = read_input(api, i, file);

  char weights[4096];
  if (argc > 4) WideCharToMultiByte(CP_UTF8, 0, argv[4], -1, weights, sizeof weights, NULL, NULL);
  const KilnOptions options = {.size = sizeof options, .weights_path = argc > 4 ? weights : NULL};
  KilnContext* context;
  check(api, &context, api->create(&options, &context));
  check(api, &context, api->run(context, inputs, outputs, NULL));

  file = _wfopen(argv[3], L"wb");
  for (int i = 0; i < output_count; ++i) {
    fwrite(outputs[i].shape, sizeof(int64_t), outputs[i].ndim, file);
    fwrite(outputs[i].data, 1, bytes_of(&outputs[i]), file);
  }
  REQUIRE(fclose(file) == 0);
  puts(api->metadata());
  api->destroy(context);
  return 0;
}
