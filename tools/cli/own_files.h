// Tells what Kiln wrote earlier from a user's files, where a command chooses the name or adds to the file.
#pragma once

#include <string>

namespace kiln::cli {

// After each of these, nothing can replace a file there that Kiln did not write.
void claimDefaultModule(const std::string& path);
void claimDumpFolder(const std::string& path);
void claimTrialFolder(const std::string& path);

/// Refuses a file that exists and holds something else.
void requireTuningRecords(const std::string& path);

}  // namespace kiln::cli
