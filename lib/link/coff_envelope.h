#pragma once

#include "lib/link/library.h"

namespace kiln {

/// For an object whose placeholder ends the file.
Envelope envelopInCoffObject(std::string bytes, int64_t payloadBytes);
/// For a DLL in which only the base relocations follow the placeholder.
Envelope envelopInDll(std::string bytes, int64_t payloadBytes);

}  // namespace kiln
