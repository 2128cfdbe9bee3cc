// From the fused graph to a plan.
#pragma once

#include "lib/kernel/backend.h"

namespace kiln {

/// The fused group that an operation computes, and where it leaves each of the group's outputs.
struct KernelSite {
  const Node* group;
  std::vector<Address> outputs;
};

/// Schedules each fused group, and lists the steps that run them. Every tensor gets storage of its own.
/// Groups that come out as the same code share one kernel. `sites` gets an entry for each operation.
Plan lowerToPlan(const Model& model, const Backend& backend, std::vector<KernelSite>* sites = nullptr);

/// Lets temporaries that are never live together share memory, in the arena, in slots or in images.
void planMemory(Plan& plan, int alignment = kStorageAlignment);

}  // namespace kiln
