// What a Windows program links in order to call a DLL.
#pragma once

#include <string>
#include <vector>

namespace kiln {

/// For Microsoft's linker, lld and MinGW's alike.
std::string importLibrary(const std::string& dllName, const std::vector<std::string>& functions);

/// Whether the file is the import library of a module.
bool looksLikeImportLibrary(const std::string& path);

}  // namespace kiln
