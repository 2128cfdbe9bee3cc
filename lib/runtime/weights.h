// The weights on the host: at the payload's end, or in a file of their own.
#pragma once

#include "lib/runtime/error.h"

namespace kiln::runtime {

/// A separate file of weights, mapped for as long as any context holds it through `Shared`.
struct WeightsFile {
  using Key = int;

  static bool isNeeded();
  /// With a null `path`, looks beside the module.
  bool open(Key, Error& error, const char* path);
  ~WeightsFile();
};

/// For a context that holds the WeightsFile, if one is needed.
Span<const char> hostWeights();

}  // namespace kiln::runtime
