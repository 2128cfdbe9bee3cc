// Building the core loop from a function that builds one trip.
#pragma once

#include "lib/onnx/region.h"

namespace kiln::frontend {

/// Builds a trip in the region that it is given. From the carried values it returns the next ones, and then
/// any values to stack. It is called again, with symbols for sizes, if a carried value changes its shape.
using Trip = std::function<Vals(Region&, Expr step, const Vals& carried)>;

/// `count` trips. Returns the last carried values and then the stacks.
Vals repeat(Region& outer, Expr count, const Vals& carried, const Trip& trip);

/// At most `count` trips, while a condition holds. Each trip returns the next condition before all else.
Vals repeatWhile(Region& outer, Expr count, Val condition, const Vals& carried, const Trip& trip);

}  // namespace kiln::frontend
