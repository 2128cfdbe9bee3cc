// Threads for the compiler's own work.
#pragma once

#include <cstdint>
#include <functional>

namespace kiln {

/// The number of cores that this process may run on.
int availableCores();

/// Calls `body(i)` for each i below `count`, on all cores. Rethrows the first exception.
void parallelFor(int64_t count, const std::function<void(int64_t)>& body);

}  // namespace kiln
