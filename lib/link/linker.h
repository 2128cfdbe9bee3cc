// Links in this process, against stubs of the system's libraries, so that no toolchain or SDK is needed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/link/library.h"
#include "lib/target/target.h"

namespace kiln {

struct LinkJob {
  const CpuSpec& cpu;
  std::vector<std::string_view> objects;  ///< The runtime, and then the kernels.
  std::string alias;                      ///< A second name for the entry point.
  std::string soname;                     ///< The name by which programs look for a shared library.
};

/// What differs between the operating systems' ways to link.
struct Linker {
  Library (*linkShared)(const LinkJob& job);
  /// One object, whose only global symbol is the alias.
  Library (*linkObject)(const LinkJob& job);
  /// What a module loads: the system's libraries, and any driver.
  std::vector<std::string> (*neededLibraries)(const Target& target);
};

extern const Linker kElfLinker, kCoffLinker;

/// For a target with an operating system.
inline const Linker& linkerFor(const Target& target) {
  return target.cpu.os == Os::Windows ? kCoffLinker : kElfLinker;
}

}  // namespace kiln
