// A module as a file. The payload marks its own start, so finding it takes no knowledge of the library
// around it, and holds after that is stripped or signed. None of this runs the module's code.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/runtime/format.h"
#include "lib/support/mapped_file.h"

namespace kiln {

class ModuleFile {
 public:
  /// Refuses a file that is cut short or is not a module.
  explicit ModuleFile(const std::string& path);

  std::string_view bytes() const { return file_.bytes(); }
  std::string_view metadata() const { return metadata_; }
  /// The payload up to its weights.
  std::string_view tables() const { return tables_; }
  int64_t weightBytes() const { return weightBytes_; }
  /// None if they are separate.
  std::optional<std::string_view> weights() const { return weights_; }
  /// None in a module from before checksums.
  const std::optional<format::Checksums>& checksums() const { return checksums_; }

 private:
  MappedFile file_;
  std::string_view metadata_, tables_;
  int64_t weightBytes_ = 0;
  std::optional<std::string_view> weights_;
  std::optional<format::Checksums> checksums_;
};

bool isStaticLibrary(const std::string& path);
/// Whether the file starts as a shared or a static library does.
bool looksLikeModule(const std::string& path);

/// Where a module with separate weights looks for them, in order.
std::vector<std::string> weightsFilesBeside(const std::string& modulePath);

}  // namespace kiln
