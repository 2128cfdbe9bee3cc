// Tells the caller how far a run has come, and lets it stop the run.
#pragma once

#include "lib/runtime/error.h"

namespace kiln::runtime {

class Progress {
 public:
  Progress(const KilnRunOptions& options, Error& error);

  /// The run now does the part of its work that lies between two fractions.
  void enter(int32_t operation, double from, double to);
  /// Calls back if that is due, with this much of the current part done. False once the caller has said stop.
  bool goesOn(double done) { return callback_ == nullptr || report(done); }

 private:
  bool report(double done);

  KilnProgressCallback callback_;
  Error& error_;
  KilnProgress state_;
  double from_ = 0, to_ = 0;
  int64_t dueNs_;
  bool isStopped_ = false;
};

}  // namespace kiln::runtime
