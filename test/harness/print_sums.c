/* Runs the modules `first` and `second` on a row of ones, and prints the sum of each one's output. The
 * argument, if there is one, is the file of the first's weights. */
#include <stdio.h>

#include "first.h"
#include "second.h"

static int print_sum(const KilnApi* api, const char* weights) {
  float ones[64];
  for (int i = 0; i < 64; ++i) ones[i] = 1;
  int64_t shape[] = {1, 64};
  DLTensor x = {ones, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape}, y = {0};
  const KilnOptions options = {.size = sizeof options, .weights_path = weights};
  KilnContext* context;
  const int failed = api->create(&options, &context) != KILN_OK || api->run(context, &x, &y, NULL) != KILN_OK;
  double sum = 0;
  for (int64_t i = 0; !failed && i < y.shape[1]; ++i) sum += ((float*)y.data)[i];
  failed ? puts(api->last_error(context)) : printf("%f\n", sum);
  api->destroy(context);
  return failed;
}

int main(int argc, char** argv) {
  return print_sum(first_api(KILN_ABI_VERSION), argc > 1 ? argv[1] : NULL) ||
         print_sum(second_api(KILN_ABI_VERSION), NULL);
}
