#include "lib/support/signals.h"

#include <initializer_list>

namespace kiln {

DeferredSignals::DeferredSignals() {
  sigset_t requests;
  sigemptyset(&requests);
  for (const int request : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) sigaddset(&requests, request);
  pthread_sigmask(SIG_BLOCK, &requests, &previous_);
}

DeferredSignals::~DeferredSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

}  // namespace kiln
