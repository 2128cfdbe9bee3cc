/* Eight threads each create a context, run it on one shared input and destroy it. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { kUsers = 8, kElements = 8 * 6 * 6 };
static float input[kElements], outputs[kUsers][kElements];

static void* use(void* output) {
  int64_t shape[] = {1, 8, 6, 6};
  const DLTensor in = {input, {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape};
  DLTensor out = in;
  out.data = output;
#ifdef SHARE_THE_OUTPUT
  out.data = outputs[0];
#endif
  const KilnOptions options = {.size = sizeof options, .threads = 1};
  KilnContext* context;
  if (model_create(&options, &context) != KILN_OK || model_run(context, &in, &out) != KILN_OK) exit(1);
  model_destroy(context);
  return NULL;
}

int main(void) {
  pthread_t users[kUsers];
  /* The first call picks the code for this CPU, through an atomic that Helgrind would take for a race. */
  model_api(KILN_ABI_VERSION);
  for (int i = 0; i < kElements; ++i) input[i] = (float)(i % 7) / 7;
  for (int i = 0; i < kUsers; ++i) pthread_create(&users[i], NULL, use, outputs[i]);
  for (int i = 0; i < kUsers; ++i) pthread_join(users[i], NULL);
  for (int i = 1; i < kUsers; ++i) {
    if (memcmp(outputs[i], outputs[0], sizeof outputs[0]) != 0) return 2;
  }
  return 0;
}
