/* Eight threads each run a context on one shared input. Creating and destroying one takes the runtime's own
 * locks, which Helgrind does not know, so the main thread does that. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { kUsers = 8, kElements = 8 * 6 * 6 };
static float input[kElements], outputs[kUsers][kElements];

static KilnContext* contexts[kUsers];

static void* use(void* context) {
  int64_t shape[] = {1, 8, 6, 6};
  const DLTensor in = {input, {kDLCPU, 0}, 4, {kDLFloat, 32, 1}, shape};
  DLTensor out = in;
  out.data = outputs[(KilnContext**)context - contexts];
#ifdef SHARE_THE_OUTPUT
  out.data = outputs[0];
#endif
  if (model_run(*(KilnContext**)context, &in, &out) != KILN_OK) exit(1);
  return NULL;
}

int main(void) {
  pthread_t users[kUsers];
  const KilnOptions options = {.size = sizeof options, .threads = 1};
  for (int i = 0; i < kUsers; ++i) {
    if (model_create(&options, &contexts[i]) != KILN_OK) return 1;
  }
  for (int i = 0; i < kElements; ++i) input[i] = (float)(i % 7) / 7;
  for (int i = 0; i < kUsers; ++i) pthread_create(&users[i], NULL, use, &contexts[i]);
  for (int i = 0; i < kUsers; ++i) pthread_join(users[i], NULL);
  for (int i = 0; i < kUsers; ++i) model_destroy(contexts[i]);
  for (int i = 1; i < kUsers; ++i) {
    if (memcmp(outputs[i], outputs[0], sizeof outputs[0]) != 0) return 2;
  }
  return 0;
}
