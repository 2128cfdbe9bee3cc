// What `kiln compile` tells a build system: the depfile and the manifest.
#pragma once

#include <map>

#include "tools/cli/commands.h"

namespace kiln::cli {

struct ModelFiles {
  explicit ModelFiles(const std::string& path);

  std::string path;
  std::vector<std::string> externalData;
};

/// The files that a compile reads.
struct Sources {
  explicit Sources(const CompileArguments& arguments);

  ModelFiles model;
  std::vector<ModelFiles> ensemble;
  std::map<std::string, std::string> constants;  ///< By input.
  std::string records, scan;                     ///< Or empty.
};

/// One rule in Make's syntax.
std::string depfileFor(const std::string& module, const Sources& sources);

/// JSON: the sources' hashes, and the module's metadata without its kernels. It holds no path.
std::string manifestFor(const std::string& metadata, const Sources& sources);

}  // namespace kiln::cli
