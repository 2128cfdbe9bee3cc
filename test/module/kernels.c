/* Kernels for the hand-built plans in plans.cpp. */
#include <stdint.h>

/* y[row] = x[row] + bias, a row a block, by way of the thread's scratch. */
void add_bias(const int64_t* args, int64_t block, void* scratch) {
  const int64_t width = args[3];
  const float* x = (const float*)args[0] + block * width;
  const float* bias = (const float*)args[1];
  float* y = (float*)args[2] + block * width;
  volatile float* row = scratch;
  if ((uintptr_t)scratch % 64 != 0 || args[1] % 256 != 0) return;
  for (int64_t i = 0; i < width; ++i) row[i] = x[i] + bias[i];
  for (int64_t i = 0; i < width; ++i) y[i] = row[i];
}

/* Stores its scalar, or reports a fault if that is 13. */
void store_scalar(const int64_t* args, int64_t block, void* scratch) {
  (void)block, (void)scratch;
  *(int64_t*)args[0] = args[2];
  if (args[2] == 13) *(int32_t*)args[1] = 1;
}
