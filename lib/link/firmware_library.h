// Writes a model for a processor with no operating system: a static library of one function, and its header.
#pragma once

#include "lib/link/module_writer.h"

namespace kiln {

/// In bytes.
struct FirmwareNeeds {
  int64_t flash = 0, arena = 0, ports = 0, stack = 0;

  explicit FirmwareNeeds(const ModuleVariant& variant);
  int64_t ram() const { return arena + ports + stack; }
  std::string describe() const;
};

/// Fails if the model passes a budget in `options`, and names its largest tensors.
void checkBudgets(const ModuleVariant& variant, const ModuleOptions& options);

std::string firmwareHeader(const ModuleVariant& variant, const std::string& prefix);

}  // namespace kiln
