// Private to lib/support: file.h declares the rest of protected_files.cpp.
#pragma once

#include <string>

namespace kiln {

/// What a command has written is its own, to read and to replace.
void noteOutput(const std::string& path);

}  // namespace kiln
