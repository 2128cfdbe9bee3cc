// Tells the caller how far a run has come, and lets it stop the run.
#pragma once

#include "lib/runtime/error.h"
#include "lib/runtime/format.h"

namespace kiln::runtime {

class Progress {
 public:
  Progress(const KilnRunOptions& options, Error& error);

  /// The run has this much work beyond one pass through its program, which has format::kWholeRun.
  void expect(int64_t work) { total_ += static_cast<double>(work); }
  /// The run goes back in its program over this much work.
  void repeat(int32_t work) { repeated_ += work; }
  /// The run now does the work between two places in its program.
  void enter(int32_t operation, int32_t from, int32_t to);
  /// Calls back if that is due, with this much of the current part done. False once the caller has said stop.
  bool goesOn(double done) { return callback_ == nullptr || report(done); }

 private:
  bool report(double done);

  KilnProgressCallback callback_;
  Error& error_;
  KilnProgress state_;
  double total_ = format::kWholeRun, repeated_ = 0, from_ = 0, to_ = 0;
  int64_t dueNs_;
  bool isStopped_ = false;
};

}  // namespace kiln::runtime
