#include "lib/runtime/progress.h"

namespace kiln::runtime {
namespace {

// Soon enough that Ctrl-C seems immediate, and so seldom that even a callback in Python costs nothing.
constexpr int64_t kIntervalNs = 50'000'000;

}  // namespace

Progress::Progress(const KilnRunOptions& options, Error& error)
    : callback_(options.progress),
      error_(error),
      state_{.size = sizeof(KilnProgress), .operation = -1, .user = options.user},
      dueNs_(callback_ != nullptr ? coarseNanoseconds() + kIntervalNs : 0) {}

void Progress::enter(int32_t operation, int32_t from, int32_t to) {
  state_.operation = operation;
  from_ = repeated_ + from;
  to_ = repeated_ + to;
}

bool Progress::report(double done) {
  if (isStopped_ || coarseNanoseconds() < dueNs_) return !isStopped_;
  state_.fraction = max(state_.fraction, min((from_ + (to_ - from_) * done) / total_, 1.0));
  isStopped_ = callback_(&state_) != 0;
  dueNs_ = coarseNanoseconds() + kIntervalNs;
  return !isStopped_ || error_.fail(KILN_STOPPED, "the progress callback stopped the run");
}

}  // namespace kiln::runtime
