// A module as a file: where its payload lies, and whether it is whole. None of this runs its code.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kiln {

bool isStaticLibrary(const std::string& path);
/// Whether the file starts as a shared or a static library does.
bool looksLikeModule(const std::string& path);
/// Whether Kiln wrote it, for any target.
bool isKilnLibrary(const std::string& path);

/// Refuses a file that is cut short or is not a module.
std::string readMetadata(const std::string& path);

/// Where a module with separate weights looks for them, in order.
std::vector<std::string> weightsFilesBeside(const std::string& modulePath);

/// What `verifyChecksums` was able to compare.
enum class Checked : uint8_t { Everything, AllButMissingWeights, Nothing };

/// Reads the whole module, and any weights beside it. Fails if either differs from what was written.
Checked verifyChecksums(const std::string& path);

}  // namespace kiln
