// From the fused graph to a plan.
#pragma once

#include "lib/kernel/backend.h"
#include "lib/kernel/plan.h"

namespace kiln {

/// Schedules each fused group, and lists the steps that run them. Every tensor gets storage of its own.
/// Groups that come out as the same code share one kernel.
Plan lowerToPlan(const Model& model, const Backend& backend);

/// On a target with textures, moves into images the temporaries whose kernels allow it.
void assignImages(Plan& plan, const Target& target);

/// Lets temporaries that are never live together share memory, in the arena, in slots or in images.
void planMemory(Plan& plan);

}  // namespace kiln
