// Whether a file is Kiln's, and as it was written. None of this runs a module's code.
#pragma once

#include <cstdint>
#include <string>

namespace kiln {

/// Whether Kiln wrote it, for any target.
bool isKilnLibrary(const std::string& path);

/// What `verifyChecksums` was able to compare.
enum class Checked : uint8_t { Everything, AllButMissingWeights, Nothing };

/// Reads the whole module, and any weights beside it. Fails if either differs from what was written.
Checked verifyChecksums(const std::string& path);

}  // namespace kiln
