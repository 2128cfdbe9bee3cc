// All that kiln-segment needs of an operating system beyond the C++ library.
#pragma once

#include <zlib.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace kiln::segment {

std::string_view systemName();

/// Takes main's, and leaves out the program's name.
std::vector<std::string> argumentsInUtf8(int count, char** arguments);

/// Loads a module for the rest of the process, and returns the address of one of its functions.
void* loadFunction(const std::filesystem::path& module, const char* name);

/// As gzopen.
gzFile openWithZlib(const std::filesystem::path& path, const char* mode);

/// Returns once the file would survive a loss of power.
void flushToDisk(const std::filesystem::path& path);

int64_t physicalMemoryBytes();

bool errorsGoToTerminal();

}  // namespace kiln::segment
