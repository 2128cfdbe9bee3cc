// Where a module looks for its separate weights. Kiln's commands ask too, without running the module.
#pragma once

#include "lib/runtime/path_text.h"

namespace kiln::runtime {

/// In order: beside the name that the module was loaded by, and beside the file that the name leads to.
struct WeightsPlaces {
  explicit WeightsPlaces(const char* modulePath);

  PathText paths[2];
  int count = 1;
};

}  // namespace kiln::runtime
