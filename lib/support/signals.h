// Keeps signals out of steps that must not be left half done.
#pragma once

#include <csignal>

namespace kiln {

/// While it lives, a request to end the process, such as Ctrl-C, does not reach this thread.
class DeferredSignals {
 public:
  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();

 private:
  sigset_t previous_{};
};

}  // namespace kiln
